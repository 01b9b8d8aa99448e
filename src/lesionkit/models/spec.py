"""The description of a model, and the convention by which every model is called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Protocol

from pydantic import Field
from torch import Tensor, nn

from lesionkit.data.dataset import PIXELS
from lesionkit.errors import LesionkitError
from lesionkit.tasks.base import Task
from lesionkit.tasks.registry import TASKS, get_task_class
from lesionkit.tasks.types import ModelOutput

LATE_PHASE_START = 0.6  # from this fraction of the schedule on, `start_size` no longer applies

Inputs = Mapping[str, Tensor]
# Upper bounds far exceed trainable values. Larger ones overflow a tensor's size or float32, or take hours to build.
Count = Annotated[int, Field(ge=1, le=100)]
ChannelCount = Annotated[int, Field(ge=1, le=16384)]


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


@dataclass(frozen=True)
class Recipe:
    """The training hyperparameters of a model. Each field is a `--set` key.

    Attributes:
        input_size: The side length of the square input, in pixels.
        start_size: A smaller size for the first 60% of training. 0 keeps `input_size` throughout.
        epochs: The budget, unless minutes or steps are given.
        batch_size: Images per step, summed over all DDP processes.
        optimizer: AdamW or Adam.
        learning_rate: The peak learning rate.
        weight_decay: Applies to parameters with two or more axes.
        warmup: The fraction of the schedule in which the learning rate rises linearly.
        schedule: The learning rate after the warmup.
        clip_norm: The maximum gradient norm. 0 disables clipping.
        augment: Whether training images are augmented.
        balance: An image is sampled in proportion to its class's count to the power of `-balance`.
        patience: Stop after this many epochs without a better validation score. 0 disables early stopping.
        precision: The numeric precision of training. "auto" depends on the hardware.
        average_views: Whether predictions use test-time augmentation, where the modality allows it.
        compact: Whether the large weights are stored, and tested, as int8.
    """

    input_size: Annotated[int, Field(ge=1, le=8192)] = 224
    start_size: Annotated[int, Field(ge=0)] = 0
    epochs: Annotated[int, Field(ge=1, le=10**12)] = 20
    batch_size: Annotated[int, Field(ge=1)] = 32
    optimizer: Literal["adamw", "adam"] = "adamw"
    learning_rate: Annotated[float, Field(gt=0, le=1000)] = 1e-3
    weight_decay: Annotated[float, Field(ge=0, le=1000)] = 0.01
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.05
    schedule: Literal["cosine", "constant"] = "cosine"
    clip_norm: Annotated[float, Field(ge=0)] = 0.0
    augment: bool = True
    balance: Annotated[float, Field(ge=0, le=1)] = 1.0
    patience: Annotated[int, Field(ge=0)] = 0
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    average_views: bool = True
    compact: bool = False

    def get_batch_size(self, image_count: int, process_count: int) -> int:
        """Return `batch_size`, limited to `image_count`, and with at least one image for each DDP process."""
        return max(process_count, min(self.batch_size, image_count))

    @property
    def uses_test_time_augmentation(self) -> bool:
        """A model that was trained without flips can be inaccurate on a flipped image."""
        return self.average_views and self.augment


# The papers' recipes override this one, which turns off the additions that the papers do not use.
PAPER_RECIPE = Recipe(epochs=50, optimizer="adam", weight_decay=0.0, warmup=0.0, balance=0.0, average_views=False)


@dataclass(frozen=True)
class Batch:
    """The argument of a model's loss function.

    Attributes:
        task: Its `compute_loss(logits, targets)` is the default loss.
        inputs: The model's inputs by name. "pixels" is float32 RGB [B,3,H,W] in [0, 1].
        targets: Float32 [B,outputs], or for masks class indices [B,H,W]. With a teacher, probabilities in the shape
            of the model's output.
        progress: The completed fraction of the schedule. Reading the tensor on the host prevents CUDA graphs.
        is_late: Whether `progress` has reached 0.6.
    """

    task: Task
    inputs: Inputs
    targets: Tensor
    progress: Tensor | float
    is_late: bool = False

    @property
    def images(self) -> Tensor:
        return self.inputs[PIXELS]


def call_model(model: Callable[..., Tensor], inputs: Inputs, **keywords: object) -> Tensor:
    """Call `model` with the images as its first argument, and every other input as a keyword."""
    return model(inputs[PIXELS], **{name: value for name, value in inputs.items() if name != PIXELS}, **keywords)


def convert_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 [B,H,W,3] to float32 [B,3,H,W] in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def compute_task_loss(model: nn.Module, batch: Batch, **keywords: object) -> Tensor:
    logits, (batch_size, _, *image_shape) = call_model(model, batch.inputs, **keywords), batch.images.shape
    expected_shape = [batch_size, len(batch.task.output_names), *(image_shape if batch.task.is_dense else ())]
    if (actual := list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__) != expected_shape:
        raise LesionkitError(f"The model must return a tensor {expected_shape}, got {actual}. Check its `build`.")
    return batch.task.compute_loss(logits, batch.targets)


@dataclass(frozen=True)
class EmptyConfig:
    """The config of a model without `--set` keys of its own."""


@dataclass(frozen=True)
class ModelSpec[Config: Dataclass]:
    """A model for `register_model`. The network takes RGB [B,3,H,W] in [0, 1], and normalizes it by itself.

    A network whose layers learn at different rates has a method `get_learning_rate_factor(parameter_name)`. One that
    gains from `torch.compile` has a method `compile_training()`, which long runs on a GPU call once.

    Attributes:
        name: The value of `--model`.
        build: Returns the network, given `(config, output_count, input_size)`.
        summary: One line for `lesionkit models`.
        output: "logits" [B,outputs], "activations" [B,outputs] in [0, 1], or "pixel_logits" [B,outputs,H,W].
        config: A frozen dataclass instance with bool, int, float, str and Literal fields: the model's `--set` keys.
            `Annotated[int, pydantic.Field(ge=1)]` constrains a field. An attribute `min_input_size` is a lower bound
            for the recipe's image sizes.
        loss: Returns the mean loss, given `(network, batch)`. By default the task's loss of the network's output.
        recipes: The recipes by name. "default" is required.
        has_fixed_size: Whether the network takes only images of `input_size`.
        is_mostly_linear: Whether large linear layers dominate its cost, so that int8 speeds it up.
    """

    name: str
    build: Callable[[Config, int, int], nn.Module]
    summary: str = ""
    output: ModelOutput = "logits"
    config: Config = field(default_factory=EmptyConfig)  # type: ignore[assignment]
    loss: Callable[[Any, Batch], Tensor] = compute_task_loss
    recipes: Mapping[str, Recipe] = field(default_factory=lambda: {"default": Recipe()})
    has_fixed_size: bool = False
    is_mostly_linear: bool = False

    @property
    def tasks(self) -> tuple[str, ...]:
        """The names of the tasks that can use `output`."""
        return tuple(name for name in TASKS if self.output in get_task_class(name).model_outputs)
