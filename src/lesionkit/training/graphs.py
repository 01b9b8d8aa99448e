"""Replay of the training step as a CUDA graph, which avoids launching each kernel from Python."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lesionkit.training.step import StepInputs, TrainingStep
from lesionkit.utils.progress import logger

_WARMUP_STEPS = 2  # the first compiles kernels and creates the optimizer's state; the second tests for host reads
_MAX_QUEUED_STEPS = 2  # keeps the GPU busy, and the host's clock close to the GPU's progress
_SYNC_WARNING = "called a synchronizing CUDA operation"


def create_step_runner(step: TrainingStep) -> Callable[[StepInputs, bool], Tensor]:
    """Return a function that runs `step`, as a CUDA graph where that is possible."""
    if step.loader.device.type == "cuda":
        if step.loader.context.world_size == 1:
            return GraphedStep(step)
        _log_fallback("it synchronizes several DDP processes")
    return step


class GraphedStep:
    """Captures one graph for each schedule phase. The warm-up steps before a capture are ordinary training steps."""

    def __init__(self, step: TrainingStep) -> None:
        self.step, self.stream = step, torch.cuda.Stream(step.loader.device)
        self.is_capturable = True
        self.can_compile = hasattr(step.model, "compile_training")
        self.is_late: bool | None = None
        self.warmup_count = 0
        self.captured: tuple[torch.cuda.CUDAGraph, StepInputs, Tensor] | None = None
        self.pending_events: deque[torch.cuda.Event] = deque()

    def __call__(self, inputs: StepInputs, is_late: bool) -> Tensor:
        """Run the step. The next call may overwrite the loss that this one returns."""
        if is_late != self.is_late:
            self.is_late, self.warmup_count, self.captured = is_late, 0, None
        with torch.cuda.device(self.stream.device):
            if self.is_capturable and self.warmup_count < _WARMUP_STEPS:
                return self._run_warmup_step(inputs, is_late)
            if self.is_capturable and self.captured is None:
                self._capture_graph(inputs, is_late)
            if self.captured is None:
                return self.step(inputs, is_late)
            graph, static_inputs, loss = self.captured
            for static, current in zip(static_inputs.list_tensors(), inputs.list_tensors(), strict=True):
                static.copy_(current)
            graph.replay()
            self.pending_events.append(torch.cuda.current_stream().record_event())
            if len(self.pending_events) > _MAX_QUEUED_STEPS:
                self.pending_events.popleft().synchronize()
            return loss

    def compile_model(self) -> None:
        """Compile the model, once, if it supports that. The next steps warm up and capture again."""
        if not self.can_compile:
            return
        self.can_compile = False
        try:
            torch.compile(lambda x: x + 1)(torch.zeros(1, device=self.stream.device))
        except RuntimeError as error:
            logger.info(f"The model is not compiled, because torch.compile failed: {str(error).splitlines()[0]}")
            return
        logger.info("Compiling the model, which makes the remaining steps faster.")
        self.step.model.compile_training()  # type: ignore[operator]
        self.is_late = None

    def _run_warmup_step(self, inputs: StepInputs, is_late: bool) -> Tensor:
        self.warmup_count += 1
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), _record_synchronizations() as locations:
            loss = self.step(inputs, is_late)
        torch.cuda.current_stream().wait_stream(self.stream)
        if locations and self.warmup_count == _WARMUP_STEPS:
            self.is_capturable = False
            _log_fallback(f"the host waits for the GPU at {locations[0]}")
        return loss

    def _capture_graph(self, inputs: StepInputs, is_late: bool) -> None:
        """Record the step without running it. `inputs` become the graph's static input buffers."""
        graph, optimizer = torch.cuda.CUDAGraph(), self.step.optimizer
        generator = torch.cuda.default_generators[self.stream.device.index]
        random_state = generator.clone_state()
        optimizer.zero_grad()
        gc.collect()  # destroying an earlier graph during the capture would invalidate it
        for group in optimizer.param_groups:
            group["capturable"] = True
        try:
            # A failed capture restores neither the current stream nor the generator's state.
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                loss = self.step(inputs, is_late)
            self.captured = graph, inputs, loss
        except RuntimeError as error:
            generator.graphsafe_set_state(random_state)
            self.is_capturable = False
            _log_fallback(f"the capture failed: {str(error).splitlines()[0]}")
        finally:
            for group in optimizer.param_groups:
                group["capturable"] = False


@contextmanager
def _record_synchronizations() -> Iterator[list[str]]:
    """Yield a list that afterwards holds the source locations where the block made the host wait for the GPU."""
    locations: list[str] = []
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    for warning in recorded_warnings:
        if str(warning.message).startswith(_SYNC_WARNING):
            locations.append(f"{warning.filename}:{warning.lineno}")
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)


def _log_fallback(reason: str) -> None:
    logger.info(f"The training step runs without a CUDA graph, which is slower, because {reason}.")
