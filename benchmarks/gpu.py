"""Operators and training steps on a CUDA GPU against the fastest alternatives, as Markdown tables.

    python -m benchmarks.gpu [NAME ...] [--peer FILE] [--profile N]

An operator is timed forward and backward in float32. "Kernels" is the profiler's sum of GPU time, and "wall" includes
Python. FILE is a Python file with a function `involution(x, kernel, stride, dilation)`, such as a wrapper around the
involution authors' CuPy kernels.

Our training step is the one that `lesionkit train` runs: it loads and augments a batch of random images, and replays
as a CUDA graph. The baseline step is that of `benchmarks.models`, which neither loads nor augments.

The cases compile in parallel processes, and are then timed one at a time.
"""

import argparse
import multiprocessing
import runpy
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from benchmarks import models, operators
from benchmarks.timing import measure_median_seconds
from lesionkit.data.dataset import PIXELS
from lesionkit.hardware import select_precision
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.tasks.registry import create_task
from lesionkit.training.augmentation import RANDOM_VALUE_COUNT
from lesionkit.training.batch_loader import BatchLoader
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.graphs import create_step_runner
from lesionkit.training.step import TrainingStep

DEVICE = torch.device("cuda:0")
OPERATORS = [
    "involution-224",
    "involution-56",
    "involution-14",
    "other-involution-7",
    "routing-32",
    "routing-128",
    "em",
]
# input size, batch size, class count, and `--set` values
MODELS = {
    "dino": (224, 32, 7, {"frozen": 2, "drop": 0.0, "pretrained": False}),
    "invcnet": (224, 32, 7, {}),
    "sk-capsnet": (32, 30, 10, {}),
    "em-capsnet": (32, 64, 2, {}),
    "abinn": (224, 32, 7, {"pretrained": False}),
    "mcpunet": (224, 5, 2, {}),
    "timm/resnet18": (224, 32, 7, {"pretrained": False}),
}
CALLS_PER_SAMPLE = 10
WARMUP_CALLS = 4


def prepare_operator(case, implementation, is_compiled=False):
    """Return a function that runs `implementation` forward and backward, and returns the gradients."""
    torch.manual_seed(0)
    with DEVICE:
        forward, inputs = case.create_inputs(implementation)
    for tensor in inputs:
        tensor.requires_grad_()
    forward = torch.compile(forward) if is_compiled else forward
    output_grads = [torch.randn(output.shape, device=DEVICE).to(output.dtype) for output in forward()]
    return lambda: torch.autograd.grad(forward(), inputs, output_grads)


def prepare_operator_calls(name, peer_path):
    case = operators.CASES[name]
    implementations = case.get_implementations()
    if peer_path and isinstance(case, operators.Involution):
        implementations["peer"] = runpy.run_path(peer_path)["involution"]
    calls = {label: prepare_operator(case, implementation) for label, implementation in implementations.items()}
    baseline = "einsum" if "einsum" in implementations else "unfold"
    calls[f"{baseline}, compiled"] = prepare_operator(case, implementations[baseline], is_compiled=True)
    expected_gradients = calls[operators.LESIONKIT]()
    for label, call in calls.items():
        pairs = zip(call(), expected_gradients, strict=True)
        error = max(((actual - expected).norm() / expected.norm()).item() for actual, expected in pairs)
        assert error < 0.02, f"the gradients of {label} differ by {error:.1e}"
    return str(case), calls


def prepare_training_step(name, is_compiled=True):
    """Return a function that runs one step as a long run of `lesionkit train` does."""
    spec, (input_size, batch_size, class_count, options) = get_model_spec(name), MODELS[name]
    sizes = {"input_size": input_size, "start_size": 0, "batch_size": batch_size}
    config, recipe = resolve_model_options(spec, "default", options | sizes)
    task = create_task(spec.tasks[0], [str(index) for index in range(class_count)])
    generator, indices = np.random.default_rng(0), np.arange(batch_size)
    pixels = generator.integers(256, size=(batch_size, input_size, input_size, 3), dtype=np.uint8)
    masks = generator.integers(class_count, size=pixels.shape[:3], dtype=np.uint8)
    loader = BatchLoader(
        task=task,
        modality="skin",
        inputs={PIXELS: pixels},
        targets=masks if task.is_dense else np.eye(class_count, dtype=bool)[indices % class_count],
        training_indices=indices,
        sampling_weights=np.ones(batch_size),
        validation_indices=indices,
        recipe=recipe,
        context=DistributedContext(),
        device=DEVICE,
    )
    step = TrainingStep(spec.build(config, class_count, input_size), spec, loader, select_precision("auto", DEVICE))
    run_step = create_step_runner(step)
    random_values = generator.uniform(-1, 1, (batch_size, RANDOM_VALUE_COUNT)).astype(np.float32)
    if is_compiled:
        run_step.compile_model()
    return lambda: run_step(step.load_inputs(indices, random_values, 0.5, 1e-4), False)


def prepare_model_calls(name):
    input_size, batch_size, class_count, options = MODELS[name]
    baseline_step = models.create_step(name, DEVICE, None, (input_size, batch_size, class_count), options)
    calls = {operators.LESIONKIT: prepare_training_step(name), "plain": baseline_step}
    return f"{name}, {input_size} px, batch {batch_size}", calls


def measure_wall_milliseconds(call, seconds=0.2):
    def run_sample():
        for _ in range(CALLS_PER_SAMPLE):
            call()
        torch.cuda.synchronize()

    return 1e3 * measure_median_seconds(run_sample, seconds) / CALLS_PER_SAMPLE


def profile_kernels(call, call_count=5):
    """Return (milliseconds, launches, name) per call for each kernel, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(call_count):
            call()
        torch.cuda.synchronize()
    rows = [row for row in profile.key_averages() if row.device_time_total]
    return sorted((row.device_time_total / call_count / 1e3, row.count // call_count, row.key) for row in rows)[::-1]


def measure_case(name, options, barrier, lock):
    """Return the case's table rows, and the slowest kernels of lesionkit's implementation."""
    warnings.filterwarnings("error", "lesionkit runs")  # a fallback must not be timed as the kernel
    torch.set_num_threads(1)
    try:
        title, calls = prepare_model_calls(name) if name in MODELS else prepare_operator_calls(name, options.peer)
        for _ in range(WARMUP_CALLS):
            calls[operators.LESIONKIT]()
        torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock:
        wall_times = {label: measure_wall_milliseconds(call) for label, call in calls.items()}
        profiles = {label: profile_kernels(call) for label, call in calls.items()}
        torch.cuda.empty_cache()
    kernel_times = {label: sum(row[0] for row in profile) for label, profile in profiles.items()}
    rows = [
        f"| {title * (label == operators.LESIONKIT)} | {label} | {sum(row[1] for row in profiles[label])} "
        f"| {kernel_times[label]:.3f} | {kernel_times[label] / kernel_times[operators.LESIONKIT]:.2f}× "
        f"| {wall_time:.3f} "
        f"| {wall_time / wall_times[operators.LESIONKIT]:.2f}× |"
        for label, wall_time in wall_times.items()
    ]
    slowest = profiles[operators.LESIONKIT][: options.profile]
    return rows, [f"{name}: {time:.4f} ms, {count} × {kernel[:150]}" for time, count, kernel in slowest]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join([*operators.CASES, *MODELS]))
    parser.add_argument("--peer", metavar="FILE", help="another implementation of involution")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="also list lesionkit's N slowest kernels")
    options = parser.parse_args()
    names, context, kernels = options.names or [*OPERATORS, *MODELS], multiprocessing.get_context("spawn"), []
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name()}\n")
    print("| Work | Form | Launches | Kernels, ms | Over ours | Wall, ms | Over ours |\n|---|---|--:|--:|--:|--:|--:|")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        barrier, lock = manager.Barrier(len(names)), manager.Lock()
        futures = [pool.submit(measure_case, name, options, barrier, lock) for name in names]
        for name, future in zip(names, futures, strict=True):
            rows, slowest = ([f"| {name} | {future.exception()!r} |"], []) if future.exception() else future.result()
            print(*rows, sep="\n", flush=True)
            kernels += slowest
    print("", *kernels, sep="\n")
    raise SystemExit(any(future.exception() for future in futures))


if __name__ == "__main__":
    main()
