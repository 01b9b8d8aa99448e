"""Training throughput of each model against the same network in plain PyTorch, as a Markdown table.

    python -m benchmarks.models [NAME ...] [--device cuda]

A step is forward, backward and AdamW on random images, at the paper's input size and batch size. The baseline is eager
float32 with unfold and broadcast matrix products, in a process with default settings. lesionkit's step is configured
as in `lesionkit train`, which also makes glibc retain freed memory.
"""

import argparse
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch

from benchmarks import baselines
from benchmarks.em_baseline import route_em_by_matmul
from benchmarks.timing import measure_median_seconds, run_in_new_process
from lesionkit import create_model, hardware, ops
from lesionkit.data.dataset import PIXELS
from lesionkit.models.registry import get_model_spec
from lesionkit.models.spec import Batch
from lesionkit.nn import Involution2d
from lesionkit.tasks.registry import create_task

# input size, batch size, class count
CASES = {
    "invcnet": (224, 32, 7),
    "em-capsnet": (32, 8, 2),  # the baseline needs 25 GB at the recipe's batch size of 64
    "abinn": (224, 32, 7),
    "sk-capsnet": (32, 30, 10),
    "mcpunet": (224, 5, 2),
    "mcpunet-small": (96, 8, 2),
    "dino": (168, 32, 7),
}
BASELINE_OPERATORS = {
    "lesionkit.nn.involution.involution": baselines.involve_by_unfold,
    "lesionkit.nn.capsules.dynamic_routing": baselines.route_by_matmul,
    "lesionkit.nn.matrix_capsules.em_routing": route_em_by_matmul,
}


def create_step(name, device, precision, shape, options):
    """Return a function that runs one step and returns its loss. `precision=None` selects the baseline."""
    spec, (input_size, batch_size, class_count) = get_model_spec(name), shape
    task = create_task(spec.tasks[0], [str(index) for index in range(class_count)])
    torch.manual_seed(0)
    model = create_model(name, class_count, input_size, **options).to(device)
    images = torch.rand(batch_size, 3, input_size, input_size)
    if task.is_dense:
        targets = torch.randint(class_count, (batch_size, input_size, input_size))
    else:
        targets = torch.eye(class_count)[torch.randint(class_count, (batch_size,))]
    if precision:
        hardware.configure_allocator()
        hardware.convert_to_channels_last(model)
        images = images.contiguous(memory_format=torch.channels_last)
    else:
        for layer in model.modules():
            if isinstance(layer, Involution2d):
                layer.uses_basis = False
    batch = Batch(task, {PIXELS: images.to(device)}, targets.to(device), 0.5)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True if precision else None)

    def run_step():
        with nullcontext() if precision else use_baseline_operators():
            with hardware.autocast(device, precision or "float32"):
                loss = spec.loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
        optimizer.step()
        return loss

    return run_step


@contextmanager
def use_baseline_operators():
    with ExitStack() as stack:
        stack.enter_context(ops.use_definitions())
        for target, implementation in BASELINE_OPERATORS.items():
            stack.enter_context(patch(target, implementation))
        yield


def measure_throughput(name, device, precision, seconds):
    """Return the images per second, and the first step's loss."""
    options = {"pretrained": False} if hasattr(get_model_spec(name).config, "pretrained") else {}
    run_step = create_step(name, device, precision, CASES[name], options)
    loss = run_step().item()
    return CASES[name][1] / measure_median_seconds(lambda: run_step().item(), seconds), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="minimum measurement time per implementation")
    options = parser.parse_args()
    device = hardware.select_device(options.device)
    names = options.names or CASES
    mixed_precisions = [hardware.select_precision("auto", device, is_linear) for is_linear in (False, "dino" in names)]
    precisions = dict.fromkeys(["float32", *mixed_precisions])
    print(f"| Model | Size, batch | Plain | {' | '.join(f'Ours, {name}' for name in precisions)} |")
    print("|---|---|--:|" + "--:|" * len(precisions))
    for name in names:
        baseline_throughput, expected_loss = run_in_new_process(measure_throughput, name, device, None, options.seconds)
        cells = [name, f"{CASES[name][0]} px, {CASES[name][1]}", f"{baseline_throughput:,.2f}"]
        for precision in precisions:
            if precision == "int8" and not get_model_spec(name).is_mostly_linear:
                cells.append("")
                continue
            throughput, loss = run_in_new_process(measure_throughput, name, device, precision, options.seconds)
            tolerance = 1e-3 if precision == "float32" else 0.1
            assert abs(loss / expected_loss - 1) < tolerance, f"{name}: loss {loss}, expected {expected_loss}"
            cells.append(f"{throughput:,.1f} ({throughput / baseline_throughput:.1f}×)")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
