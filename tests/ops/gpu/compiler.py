"""Compilation of the Triton kernels without a GPU, by running an operator's launches on meta tensors."""

import re
import subprocess
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget


def compile_kernels(operator, inputs, options, capability):
    """Return every kernel of a forward and a backward pass, specialized as a real launch would."""
    kernels, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **keywords):
        kernel = launch(function, *arguments, warmup=True, **keywords)
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(type(triton.runtime.driver), "active", driver),
        patch.object(triton.JITFunction, "run", compile_only),
    ):
        results = operator.allocate_results(inputs, options)
        operator.forward(inputs, options, results)
        output_grads = [torch.empty_like(output) for output in results[: operator.output_count]]
        operator.backward(inputs, options, results[operator.output_count :], output_grads, [True] * len(inputs))
    return list(kernels.values())


def count_spilled_bytes(kernel):
    """Return the stack size of `kernel`. These kernels use the stack only for register spills."""
    command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
