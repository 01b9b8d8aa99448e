"""The four explanation methods, for one preprocessed image at a time."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lesionkit.data.class_names import resolve_class_index
from lesionkit.errors import LesionkitError
from lesionkit.explanation.heat_map import HeatMap
from lesionkit.explanation.layers import Layer, LayoutConverter, find_layers, run_with_hooks, select_default_layer
from lesionkit.models.serialization import load_run_model
from lesionkit.models.spec import convert_pixels
from lesionkit.nn.capsules import ClassCapsules, PrimaryCapsules
from lesionkit.nn.matrix_capsules import ClassMatrixCapsules, ConvCapsules, PrimaryMatrixCapsules
from lesionkit.ops import routing_coefficients
from lesionkit.runs.directory import RunDirectory
from lesionkit.utils.text import create_unknown_name_error, format_truncated_list

_FEATURE_MAP_COUNT = 16


class ModelExplainer:
    """Explains a model on the CPU. Calls from several threads are serialized.

    In every method, `pixels` is uint8 [S,S,3], as from `Predictor.prepare_image`. `layer` is a key of `layers`, or the
    comma-separated keys of several layers of equal size, or None for the default.
    """

    def __init__(self, model: nn.Module, classes: Sequence[str], input_size: int, is_dense: bool = False) -> None:
        self.model, self.classes = model.eval().requires_grad_(False), tuple(classes)
        self._converter, self._lock = LayoutConverter(model), threading.Lock()
        self.layers = find_layers(model, input_size, self._converter, is_dense)
        has_class_token = self._converter.prefix_token_count > 0
        self.default_layer = select_default_layer(model, self.layers, has_class_token, len(classes) if is_dense else 0)

    @torch.enable_grad()
    def compute_grad_cam(self, pixels: np.ndarray, class_name: str, layer: str | None = None) -> HeatMap:
        """Return the Grad-CAM (Selvaraju et al., 2017): the channels of `layer`, weighted by their mean gradients.

        A segmentation model's score is summed over the pixels that it predicts as `class_name`.
        """
        index, layers = self.get_class_index(class_name), self.resolve_layers(layer)
        scores, outputs = self._capture_outputs(pixels, layers)
        score = (scores[index] * (scores.argmax(0) == index)).sum() if scores.ndim == 3 else scores[index]
        if score.requires_grad:  # false if the layer's output is unused
            score.backward()
        grads = {name: [torch.zeros_like(x) if x.grad is None else x.grad for x in outputs[name]] for name in outputs}
        weights = self._concatenate_maps(grads).mean((1, 2), keepdim=True)
        return HeatMap.from_attribution((weights * self._concatenate_maps(outputs)).sum(0).numpy(), layers[0].extent)

    @torch.no_grad()
    def compute_feature_maps(self, pixels: np.ndarray, layer: str | None = None) -> dict[int, HeatMap]:
        """Return the 16 channels of `layer` with the highest spatial variance, by channel index."""
        layers = self.resolve_layers(layer)
        maps = self._concatenate_maps(self._capture_outputs(pixels, layers)[1]).numpy()
        channels = np.argsort(-maps.std(axis=(1, 2)), kind="stable")[:_FEATURE_MAP_COUNT].tolist()
        return {i: HeatMap.from_attribution(maps[i] - min(maps[i].min(), 0), layers[0].extent) for i in channels}

    def kernels(self, pixels: np.ndarray, layer: str | None = None) -> tuple[np.ndarray, list[HeatMap]]:
        """Return the kernels [G,K,K,h,w] of the involution `layer`, and for each group a map of their L1 norms."""
        name = self.resolve_involution(layer)
        module: Any = self.model.get_submodule(name)
        kernels = module.kernels(*self._capture_inputs(pixels, name))[0].unflatten(1, (module.kernel_size, -1)).numpy()
        norms = np.abs(kernels).sum(axis=(1, 2))
        return kernels, [HeatMap.from_attribution(group_norms, self.layers[name].extent) for group_norms in norms]

    def compute_routing_map(self, pixels: np.ndarray, class_name: str) -> HeatMap:
        """Return the contribution of the capsules at each position to the capsule of `class_name`."""
        index, (child_layer, parent_name) = self.get_class_index(class_name), self.find_routing_layers()
        module, inputs = self.model.get_submodule(parent_name), self._capture_inputs(pixels, parent_name)
        if isinstance(module, ClassMatrixCapsules):
            contributions = module.assignments(*inputs)[0, ..., index] * inputs[1][0]
        else:
            assert isinstance(module, ClassCapsules)
            # The projections of the weighted votes onto their sum add up to the length of that sum.
            coupling = routing_coefficients(inputs[0], module.weight, module.iterations)[0, :, index]
            votes = torch.einsum("i,id,idk->ik", coupling, inputs[0][0], module.weight[index])
            contributions = votes @ nn.functional.normalize(votes.sum(0), dim=0)
        attribution = contributions.reshape(child_layer.side, child_layer.side, -1).sum(2)
        return HeatMap.from_attribution(attribution.numpy(), child_layer.extent)

    def get_class_index(self, name: str) -> int:
        if (index := resolve_class_index(name, self.classes)) is None:
            remedy = f"The model's classes are: {format_truncated_list(self.classes, 30)}."
            raise create_unknown_name_error("class", name, self.classes, remedy)
        return index

    def resolve_layers(self, layer: str | None) -> list[Layer]:
        names = list(dict.fromkeys(name.strip() for name in (layer or self.default_layer).split(",")))
        if unknown := [name for name in names if name not in self.layers]:
            remedy = "`lesionkit explain MODEL --layers` lists them."
            raise create_unknown_name_error("layer with a feature map", unknown[0], self.layers, remedy)
        if len({self.layers[name].side for name in names}) > 1:
            raise LesionkitError(f"The maps of --layer {layer} have different sizes. Explain one layer at a time.")
        return [self.layers[name] for name in names]

    def resolve_involution(self, layer: str | None) -> str:
        """Return `layer` if it is an involution, or the name of the model's first involution if it is None."""
        names = [name for name in self.layers if hasattr(self.model.get_submodule(name), "kernels")]
        if not names:
            raise LesionkitError("This model has no involution, which --method kernels needs. Use --method features.")
        if layer and layer not in names:
            remedy = f"The model's involutions are: {format_truncated_list(names, 30)}."
            raise create_unknown_name_error("involution", layer, names, remedy)
        return layer or names[0]

    def find_routing_layers(self) -> tuple[Layer, str]:
        """Return the last spatial capsule layer, and the name of the class capsule layer that it routes to."""
        modules = dict(self.model.named_modules())
        parents = [name for name, module in modules.items() if isinstance(module, ClassCapsules | ClassMatrixCapsules)]
        if not parents:
            raise LesionkitError("This model has no capsules, which --method routing needs. Use --method gradcam.")
        child_types = PrimaryCapsules | PrimaryMatrixCapsules | ConvCapsules
        child_name = [name for name, module in modules.items() if isinstance(module, child_types)][-1]
        if child_name not in self.layers:
            raise LesionkitError(f"At this input size, the capsule grid of {child_name} is 1x1. Use --method gradcam.")
        return self.layers[child_name], parents[-1]

    def _capture_outputs(self, pixels: np.ndarray, layers: list[Layer]) -> tuple[Tensor, dict[str, list[Tensor]]]:
        """Return the class scores, and the output tensors of each of `layers`, which retain their gradients."""
        outputs: dict[str, list[Tensor]] = {layer.name: [] for layer in layers}

        def capture_output(name: str, _module: nn.Module, _inputs: object, output: Any) -> object:
            is_sequence = isinstance(output, list | tuple)
            outputs[name] = [tensor.clone().requires_grad_() for tensor in (output if is_sequence else [output])]
            for tensor in outputs[name]:
                tensor.retain_grad()
            clones = [tensor.clone() for tensor in outputs[name]]  # the next layer may modify its input in place
            return type(output)(clones) if is_sequence else clones[0]

        return self._run_model(pixels, {name: partial(capture_output, name) for name in outputs}), outputs

    def _capture_inputs(self, pixels: np.ndarray, name: str) -> tuple[Tensor, ...]:
        calls: list[tuple[Tensor, ...]] = []
        self._run_model(pixels, {name: lambda _module, inputs, _output: calls.append(inputs)})
        return calls[-1]

    def _run_model(self, pixels: np.ndarray, hooks: Mapping[str, Callable[..., object]]) -> Tensor:
        with self._lock:
            return run_with_hooks(self.model, convert_pixels(torch.tensor(pixels)[None]), hooks)[0]

    def _concatenate_maps(self, outputs: dict[str, list[Tensor]]) -> Tensor:
        maps = [self._converter.to_feature_map(self.model.get_submodule(name), outputs[name]) for name in outputs]
        return torch.cat([feature_map for feature_map in maps if feature_map is not None]).detach()


class Explainer(ModelExplainer):
    """Explains the model of a finished run."""

    def __init__(self, run: RunDirectory) -> None:
        manifest = run.read_finished_manifest()
        task = manifest.create_task()
        super().__init__(load_run_model(run)[0], task.output_names, manifest.preprocessing.size, task.is_dense)
