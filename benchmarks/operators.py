"""Forward + backward time and peak memory of each operator against plain PyTorch, as a Markdown table.

    python -m benchmarks.operators                     the main cases, in about two minutes
    python -m benchmarks.operators routing em          the cases whose names have these prefixes
    python -m benchmarks.operators other               shapes that the kernels were not tuned on

    python -m benchmarks.operators --compile --chart docs/operators.svg
    python -m benchmarks.operators --device cuda

Every implementation runs in a new process with default settings, and must give the same results as lesionkit's. The
roofline time is the longer of two: the formula's multiply-adds at the machine's peak rate, and its memory traffic at
the machine's copy bandwidth.
"""

import argparse
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import baselines
from benchmarks.chart import render_bar_chart
from benchmarks.em_baseline import route_em_by_einsum, route_em_by_matmul
from benchmarks.measurement import measure_pass, measure_peak_rates
from benchmarks.timing import run_in_new_process
from lesionkit import ops
from lesionkit.nn import ConvCapsules

LESIONKIT = "lesionkit"


@dataclass(frozen=True)
class Involution:
    shape: tuple[int, int, int, int]
    size: int
    groups: int
    stride: int = 1
    dilation: int = 1
    channels_last: bool = False
    bfloat16: bool = False

    def get_implementations(self):
        return {
            LESIONKIT: ops.involution,
            "unfold": baselines.involve_by_unfold,
            "shifted products": baselines.involve_by_shifts,
        }

    def create_inputs(self, implementation):
        batch_size, _, height, width = self.shape
        planes = batch_size, self.groups * self.size**2, -(-height // self.stride), -(-width // self.stride)
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        dtype = torch.bfloat16 if self.bfloat16 else torch.float32
        x, kernel = (torch.randn(shape).to(dtype).contiguous(memory_format=layout) for shape in (self.shape, planes))
        inputs = x, kernel.unflatten(1, (self.groups, -1))
        return lambda: (implementation(*inputs, self.stride, self.dilation),), inputs

    def count_macs(self):
        return 3 * math.prod(self.shape) * self.size**2 / self.stride**2

    def __str__(self):
        steps = [f"{name} {getattr(self, name)}" for name in ("stride", "dilation") if getattr(self, name) > 1]
        storage = ["channels-last"] * self.channels_last + ["bfloat16"] * self.bfloat16
        shape = "×".join(map(str, self.shape))
        return ", ".join(["Involution", shape, f"K {self.size}", f"G {self.groups}", *steps, *storage])


@dataclass(frozen=True)
class DynamicRouting:
    batch_size: int
    children: int
    parents: int

    def get_implementations(self):
        return {
            LESIONKIT: ops.dynamic_routing,
            "einsum": baselines.route_by_einsum,
            "broadcast matmul": baselines.route_by_matmul,
        }

    def create_inputs(self, implementation):
        u = ops.squash(torch.randn(self.batch_size, self.children, 8))
        weight = torch.randn(self.parents, self.children, 8, 16) * 0.1
        return lambda: (implementation(u, weight),), (u, weight)

    def count_macs(self):
        return 3 * self.batch_size * self.children * self.parents * 16 * (8 + 5)

    def __str__(self):
        return f"Dynamic routing, {self.batch_size}×{self.children}×8 → {self.parents}×16"


@dataclass(frozen=True)
class EmRouting:
    batch_size: int
    size: int
    types: int

    def get_implementations(self):
        return {LESIONKIT: ops.em_routing, "broadcast matmul": route_em_by_matmul, "einsum": route_em_by_einsum}

    def create_inputs(self, implementation):
        layer, shape = ConvCapsules(self.types, self.types, 3, 2), (self.batch_size, self.size, self.size, self.types)
        pose, activation = torch.randn(*shape, 4, 4), torch.rand(shape)
        return lambda: implementation(pose, activation, *layer.get_routing_arguments(pose)), (
            pose,
            activation,
            *layer.parameters(),
        )

    def count_macs(self):
        return 3 * self.batch_size * ((self.size - 1) // 2) ** 2 * 9 * self.types**2 * 16 * (4 + 8)

    def __str__(self):
        return (
            f"EM conv capsules, {self.batch_size}×{self.size}×{self.size}, {self.types} → {self.types}, 3×3, stride 2"
        )


CASES = {
    "involution-224": Involution((32, 3, 224, 224), 7, 1),
    "involution-56": Involution((32, 64, 56, 56), 7, 4),
    "involution-14": Involution((32, 256, 14, 14), 3, 4),
    "routing-32": DynamicRouting(32, 1152, 10),
    "routing-128": DynamicRouting(128, 1152, 10),
    "em": EmRouting(8, 14, 32),
    "other-involution-single": Involution((1, 64, 7, 7), 3, 4),
    "other-involution-7": Involution((32, 512, 7, 7), 7, 32),
    "other-involution-stride": Involution((8, 64, 45, 61), 3, 4, stride=2),
    "other-involution-dilation": Involution((8, 32, 45, 61), 5, 2, dilation=3),
    "other-involution-channels-last": Involution((32, 128, 28, 28), 3, 4, channels_last=True),
    "other-involution-bfloat16": Involution((32, 128, 28, 28), 3, 4, channels_last=True, bfloat16=True),
    "other-routing-single": DynamicRouting(1, 576, 7),
    "other-routing-2": DynamicRouting(32, 576, 2),
    "other-routing-7": DynamicRouting(32, 576, 7),
    "other-routing-100": DynamicRouting(8, 576, 100),
    "other-em-8": EmRouting(8, 14, 8),
    "other-em-20": EmRouting(1, 14, 20),
}


def measure_implementation(case, name, options, is_compiled=False):
    warnings.filterwarnings("error", "lesionkit runs")  # a fallback must not be timed as the kernel
    torch.manual_seed(0)
    torch.set_default_device(options.device)
    forward, inputs = case.create_inputs(case.get_implementations()[name])
    torch.set_default_device(None)
    for tensor in inputs:
        tensor.requires_grad_()
    return measure_pass(torch.compile(forward) if is_compiled else forward, inputs, options.seconds)


def report_case(case, options, rates):
    """Print the table rows of `case`, and return each baseline's time divided by lesionkit's."""
    results = {
        name: run_in_new_process(measure_implementation, case, name, options) for name in case.get_implementations()
    }
    lesionkit_result = results.pop(LESIONKIT)
    if options.compile:
        best = min(results, key=lambda name: results[name].seconds)
        results[f"{best}, compiled"] = run_in_new_process(measure_implementation, case, best, options, True)
    roofline_seconds = max(case.count_macs() / rates[0], lesionkit_result.moved_bytes / rates[1])
    for name, result in {LESIONKIT: lesionkit_result, **results}.items():
        np.testing.assert_allclose(
            result.sample, lesionkit_result.sample, atol=0.02, err_msg=f"{name} gives other results"
        )
        # Resident memory has a resolution of about one megabyte.
        memory = max(result.extra_bytes, 1e6) / max(lesionkit_result.extra_bytes, 1e6)
        cells = [
            str(case) if result is lesionkit_result else "",
            name,
            f"{result.seconds * 1e3:,.1f}",
            "" if result is lesionkit_result else f"{result.seconds / lesionkit_result.seconds:.1f}×",
            f"{roofline_seconds / result.seconds:.0%}" if result is lesionkit_result else "",
            f"{max(result.extra_bytes, 0) / 1e6:,.0f}",
            "" if result is lesionkit_result else f"{memory:,.0f}×",
            f"{result.first_seconds:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    return {name: result.seconds / lesionkit_result.seconds for name, result in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"prefixes of: {', '.join(CASES)}")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile of the fastest baseline")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--seconds", type=float, default=1.0, help="minimum time for each implementation")
    options = parser.parse_args()
    prefixes = tuple(options.names) or ("involution", "routing", "em")
    cases = [case for name, case in CASES.items() if name.startswith(prefixes)]
    if not cases:
        parser.error(f"no case starts with {' or '.join(prefixes)}")
    rates = run_in_new_process(measure_peak_rates, options.device)
    print(
        f"torch {torch.__version__} on {options.device}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads. Peak: {2 * rates[0] / 1e9:,.0f} GFLOP/s, {rates[1] / 1e9:,.0f} GB/s.\n"
    )
    print(
        "| Case | Implementation | ms | Time ratio | Fraction of roofline | Extra MB | Memory ratio | First call, s |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    ratios = {str(case): report_case(case, options, rates) for case in cases}
    if options.chart:
        options.chart.write_text(
            render_bar_chart("Forward + backward time, as a multiple of lesionkit's", ratios), "utf-8"
        )


if __name__ == "__main__":
    main()
