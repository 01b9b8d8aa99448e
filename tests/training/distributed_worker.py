"""The DDP processes of `test_distributed.py`. One job serves several tests, because each job imports PyTorch 3 times.

The arguments are the output directory, and a JSON object of the commands to run by name.
"""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch

from lesionkit.models.registry import create_model, get_model_spec
from lesionkit.models.spec import Batch, Recipe
from lesionkit.tasks.registry import create_task
from lesionkit.training.distributed import DistributedContext
from lesionkit.training.step import TrainingStep
from tests.training.instrumentation import invoke_cli

CPU = torch.device("cpu")
BATCH_SIZE = 5  # the shards have unequal sizes
MODELS = {
    "classify": ("invcnet", {"grid": 10, "channels": 16}),
    "multilabel": ("timm/resnet10t", {"pretrained": False}),
    "segment": ("mcpunet-small", {"channels": 4, "paths": 2, "branches": 2}),
}


def compute_gradients_and_buffers(context):
    """Return the gradients and buffers after one backward pass, for each task."""
    results = {}
    for task_name, (model_name, options) in MODELS.items():
        torch.manual_seed(0)
        task, model = create_task(task_name, ("a", "b")), create_model(model_name, 2, 64, **options).double()
        images = torch.rand(BATCH_SIZE, 3, 64, 64).double()
        targets = (
            torch.randint(2, (BATCH_SIZE, 64, 64)) if task.is_dense else torch.randint(2, (BATCH_SIZE, 2)).double()
        )
        loader = SimpleNamespace(device=CPU, recipe=Recipe(), context=context, batch_size=BATCH_SIZE)
        step = TrainingStep(model, get_model_spec(model_name), loader, "float32")
        step.compute_gradients(Batch(task, {"pixels": images[context.shard]}, targets[context.shard], 0.5))
        results[f"{task_name} gradients"] = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        results[f"{task_name} buffers"] = torch.cat([buffer.flatten().double() for buffer in model.buffers()])
    return results


def main(output_directory, commands):
    context = DistributedContext.from_environment()
    with context.join_process_group(CPU):
        results = compute_gradients_and_buffers(context)
        if context.is_main_process:
            safetensors.torch.save_file(results, output_directory / "gradients.safetensors")
        for name, arguments in commands.items():
            with (
                (output_directory / f"{name}.stdout").open("a") as output,
                (output_directory / f"{name}.stderr").open("a") as errors,
                redirect_stdout(output),
                redirect_stderr(errors),
            ):
                invoke_cli(*arguments, "--out", output_directory / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
