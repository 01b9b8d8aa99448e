"""The training step replays as a CUDA graph with the results of eager execution. Without a GPU, its logic is tested."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lesionkit
from lesionkit import ops
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.models.registry import get_model_spec
from lesionkit.runs.directory import RunDirectory
from lesionkit.training import trainer, transfer
from lesionkit.training.graphs import GraphedStep
from lesionkit.training.step import TrainingStep
from tests.tiny import TINY
from tests.training.instrumentation import NARROW_SEGMENTER, interrupt_after_epoch, register_spy_model
from tests.training.simulated_graph import simulate_cuda_graphs

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
pytestmark = pytest.mark.filterwarnings("error:lesionkit runs")

DINO = {"pretrained": False, "depth": 2, "frozen": 1, "input_size": 42}
CAPSULES = {"channels": 8, "input_size": 20}
OPTIONS = {
    "invcnet": TINY["options"] | {"start_size": 30},
    "sk-capsnet": CAPSULES | {"capsule_types": 2, "reconstruction": True},
    "em-capsnet-small": CAPSULES | {"primary_types": 2, "first_types": 2, "second_types": 2},
    "abinn": {"pretrained": False, "input_size": 32},
    "dino": DINO | {"constancy": True},
    "dino-masks": DINO | {"start_size": 28},
    "mcpunet-small": NARROW_SEGMENTER["options"] | {"start_size": 16},
}
FALLBACK_MESSAGE = "without a CUDA graph"


@pytest.fixture(autouse=True)
def deterministic_algorithms():
    """Without these, two eager runs on a GPU already differ."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_synthetic_lesions(tmp_path_factory.mktemp("small-dataset"), images_per_class=12, size=72)


@pytest.fixture
def run_factory(request, tmp_path):
    def train_model(name, model="invcnet", options=None, **arguments):
        data = request.getfixturevalue("mask_dataset" if "segment" in get_model_spec(model).tasks else "small_dataset")
        options = OPTIONS.get(model, {}) | {"batch_size": 4} | (options or {})
        return lesionkit.train(data, tmp_path / name, model=model, options=options, photographs=False, **arguments)

    return train_model


class HostTransferRecorder(TorchDispatchMode):
    """Records the operations that read a tensor's value on the host, or create a tensor from host values."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "lift_fresh"):
            self.names.append(str(function))
        return function(*arguments, **(keywords or {}))


class StepFinished(Exception):
    pass


# The reference implementation of EM routing copies its index tables from the host. Its kernels do not.
@pytest.mark.parametrize("model", [model for model in OPTIONS if model != "em-capsnet-small"])
def test_forward_and_backward_pass_transfer_no_values_from_or_to_the_host(model, run_factory, monkeypatch):
    recorder, compute_gradients = HostTransferRecorder(), TrainingStep.compute_gradients

    def record_transfers(step, batch):
        with recorder, ops.use_definitions():
            compute_gradients(step, batch)
        raise StepFinished

    monkeypatch.setattr(TrainingStep, "compute_gradients", record_transfers)
    with pytest.raises(StepFinished):
        run_factory("run", model, {"precision": "float32"}, steps=1, device="cpu")
    assert recorder.names == []


def test_skipped_checkpoints_do_not_change_the_finished_run(run_factory, monkeypatch):
    expected, saved_epochs, write_history = run_factory("every", epochs=3, device="cpu"), [], RunDirectory.write_history

    def record_epoch(run, history):
        saved_epochs.append(len(history))
        write_history(run, history)

    monkeypatch.setattr(RunDirectory, "write_history", record_epoch)
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_FACTORS", {"cpu": math.inf})
    assert_same_training(run_factory("first", epochs=3, device="cpu"), expected, 0)
    assert saved_epochs == [1, 3]  # the only checkpoint, and the finished run


def flatten_weights(run):
    weights = safetensors.torch.load(run.read_weights())
    return torch.cat([weights[name].flatten().float() for name in sorted(weights)])


def assert_same_training(run, expected_run, tolerance):
    for actual, expected in zip(run.history(), expected_run.history(), strict=True):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=tolerance)
    actual, expected = flatten_weights(run), flatten_weights(expected_run)
    assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("model", "has_teacher"),
    [("invcnet", True), ("em-capsnet-small", False), ("dino", False), ("mcpunet-small", True)],
)
def test_simulated_replay_gives_the_weights_of_eager_steps(model, has_teacher, run_factory, monkeypatch):
    arguments = {"options": {"precision": "float32"}, "steps": 12, "device": "cpu"}
    # The CPU kernels write through raw pointers, which the simulation cannot record.
    with ops.use_definitions():
        if has_teacher:
            arguments["teacher"] = run_factory("teacher", model, steps=1, device="cpu")
        expected = run_factory("eager", model, **arguments)
        graphs = simulate_cuda_graphs(monkeypatch)
        monkeypatch.setattr(trainer, "create_step_runner", GraphedStep)
        assert_same_training(run_factory("graphed", model, **arguments), expected, 0)
    assert [graph.replay_count for graph in graphs] == [5, 3]  # each phase has two warm-up steps


def test_failed_capture_continues_eagerly_with_a_logged_reason(run_factory, monkeypatch, capsys):
    expected = run_factory("eager", steps=6, device="cpu")
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("operation not permitted")))
    monkeypatch.setattr(trainer, "create_step_runner", GraphedStep)
    assert_same_training(run_factory("failed", steps=6, device="cpu"), expected, 0)
    assert capsys.readouterr().err.count("the capture failed: operation not permitted") == 1


@requires_gpu
@pytest.mark.parametrize(
    ("model", "precision"), [*((model, "auto") for model in OPTIONS), ("dino", "float16"), ("invcnet", "float32")]
)
def test_graph_replay_gives_the_weights_of_eager_steps(model, precision, run_factory, monkeypatch, capsys):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (replays.append(graph), replay(graph)))
    graphed = run_factory("graphed", model, {"precision": precision}, steps=20)
    assert FALLBACK_MESSAGE not in capsys.readouterr().err
    assert (len(replays), len(set(replays))) == (16, 2)  # each phase has two warm-up steps
    monkeypatch.setattr(trainer, "create_step_runner", lambda step: step)
    assert_same_training(graphed, run_factory("eager", model, {"precision": precision}, steps=20), 0)


@requires_gpu
@pytest.mark.parametrize("model", ["invcnet", "mcpunet-small"])
def test_distillation_replays_and_streamed_images_give_the_same_weights(model, run_factory, monkeypatch, capsys):
    teacher = run_factory("teacher", model, steps=4)
    resident = run_factory("resident", model, steps=12, teacher=teacher)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    assert transfer.RowSource(np.ones(1), torch.device("cuda")).resident is None
    assert_same_training(run_factory("streamed", model, steps=12, teacher=teacher), resident, 0)
    assert FALLBACK_MESSAGE not in capsys.readouterr().err


@requires_gpu
def test_resumed_run_gives_the_weights_of_an_uninterrupted_one(run_factory, monkeypatch):
    monkeypatch.setattr(trainer, "SAVE_INTERVAL_FACTORS", {})
    expected = run_factory("uninterrupted", epochs=4)
    with interrupt_after_epoch(2), pytest.raises(KeyboardInterrupt):
        run_factory("resumed", epochs=4)
    assert_same_training(run_factory("resumed", epochs=4, resume=True), expected, 0)


@requires_gpu
def test_compiled_blocks_train_as_uncompiled_ones(run_factory, monkeypatch, capsys):
    expected = run_factory("uncompiled", "dino", {"precision": "float32", "drop": 0.0}, epochs=3)
    monkeypatch.setattr(trainer, "MIN_SECONDS_TO_COMPILE", -1)
    assert_same_training(
        run_factory("compiled", "dino", {"precision": "float32", "drop": 0.0}, epochs=3), expected, 1e-2
    )
    log = capsys.readouterr().err
    assert log.count("Compiling the model") == 1 and FALLBACK_MESSAGE not in log


@requires_gpu
def test_loss_that_reads_the_device_runs_eagerly_with_a_logged_reason(run_factory, capsys):
    with register_spy_model(modify_loss=lambda loss, batch: loss * (1 if batch.targets.sum() > 0 else 2)):
        run = run_factory("run", "spy", steps=8)
    assert f"{FALLBACK_MESSAGE}, which is slower, because the host waits for the GPU at " in capsys.readouterr().err
    assert run.record().training.steps == 8


@requires_gpu
def test_invalidated_capture_continues_eagerly_with_the_same_random_numbers(run_factory, monkeypatch, capsys):
    expected, compute_gradients = run_factory("graphed", "dino", steps=8), TrainingStep.compute_gradients

    def read_loss_during_capture(step, batch):
        loss = compute_gradients(step, batch)
        return loss + loss.item() if torch.cuda.is_current_stream_capturing() else loss

    monkeypatch.setattr(TrainingStep, "compute_gradients", read_loss_during_capture)
    assert_same_training(run_factory("failed", "dino", steps=8), expected, 0)
    assert "the capture failed" in capsys.readouterr().err
