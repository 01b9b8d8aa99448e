"""The Triton kernels compile for A100 (sm_80) and H100 (sm_90) GPUs without register spills."""

import re

import pytest
import torch

from lesionkit.ops._runtime.triton_operator import TRITON_OPERATORS

for_each_gpu = pytest.mark.parametrize("capability", [80, 90], ids="sm_{}".format)
# The 16-bit dtypes differ only in their conversions, so each is compiled for one GPU.
for_each_dtype = pytest.mark.parametrize(
    ("dtype", "capability"), [(torch.float32, 90), (torch.float16, 80), (torch.bfloat16, 90)], ids=str
)


def create_meta_tensor(*shape, dtype=torch.float32, layout=torch.contiguous_format):
    return torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)


def assert_compiles(operator_name, inputs, options, capability, kernel_count):
    from tests.ops.gpu.compiler import compile_kernels, count_spilled_bytes

    kernels = compile_kernels(TRITON_OPERATORS[operator_name], inputs, options, capability)
    assert len(kernels) == kernel_count
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert count_spilled_bytes(kernel) == 0, kernel.name
        # The compiler may turn a sum of products into a TF32 product, which the interpreter would not show.
        assert "tt.dot" not in kernel.asm["ttir"], kernel.name
        assert "tt.atomic" not in kernel.asm["ttir"], kernel.name
    return kernels


@for_each_gpu
@pytest.mark.parametrize(
    ("shape", "size", "groups", "dtype", "layout"),
    [
        ((32, 3, 224, 224), 7, 1, torch.float32, torch.contiguous_format),
        ((32, 64, 56, 56), 7, 4, torch.float32, torch.contiguous_format),
        ((32, 256, 14, 14), 3, 4, torch.float16, torch.contiguous_format),
        ((32, 128, 28, 28), 3, 4, torch.bfloat16, torch.channels_last),
    ],
)
def test_involution_compiles_without_spills(shape, size, groups, dtype, layout, capability):
    x, planes = (
        create_meta_tensor(shape[0], n, *shape[2:], dtype=dtype, layout=layout) for n in (shape[1], groups * size**2)
    )
    kernels = assert_compiles("involution", [x, planes.unflatten(1, (groups, -1))], (1, 1), capability, 2)
    # A warp whose threads differ in their channel plane would make uncoalesced loads.
    assert set(re.findall(r"threadsPerWarp = (\[.*?\])", kernels[0].asm["ttgir"])) == {"[32, 1]"}


@for_each_dtype
def test_blended_involution_compiles_without_spills(dtype, capability):
    x = create_meta_tensor(32, 3, 224, 224, dtype=dtype, layout=torch.channels_last)
    assert_compiles(
        "blended_involution",
        [x, create_meta_tensor(32, 1, 3, 224, 224, dtype=dtype), create_meta_tensor(49, 4)],
        (1, 1),
        capability,
        3,
    )


@for_each_dtype
def test_dynamic_routing_compiles_without_spills(dtype, capability):
    inputs = create_meta_tensor(32, 1152, 8, dtype=dtype), create_meta_tensor(10, 1152, 8, 16, dtype=dtype)
    assert_compiles("dynamic_routing", inputs, (3,), capability, 5)


@for_each_gpu
def test_em_routing_compiles_without_spills(capability):
    """All dtypes use these binaries, because the inputs are upcast before the first launch."""
    shapes = (8, 14, 14, 32, 4, 4), (8, 14, 14, 32), (3, 3, 32, 32, 4, 4), (32,), (32,), (3,)
    assert_compiles("em_routing", [create_meta_tensor(*shape) for shape in shapes], (2, 0), capability, 10)


@for_each_gpu
def test_grid_max_pool_compiles_without_spills(capability):
    assert_compiles("pooled_conv", [create_meta_tensor(32, 108, 108, 128, dtype=torch.bfloat16)], (20,), capability, 2)
