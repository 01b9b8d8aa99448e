from dataclasses import asdict, replace

import pytest
import safetensors.torch
import torch

from lesionkit import LesionkitError
from lesionkit.models.configuration import resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.runs.directory import MANIFEST_FILE, WEIGHTS_FILE, RunDirectory
from lesionkit.tasks.registry import create_task
from lesionkit.training.fine_tuning import load_initial_weights

NOT_PRETRAINED = {"pretrained": False}
SMALL_DINO = NOT_PRETRAINED | {"depth": 2, "frozen": 0}
EM_CAPSULES = {"channels": 8, "primary_types": 2, "first_types": 2, "second_types": 2, "reconstruction": True}
# The score of a class does not depend on which other classes there are.
INDEPENDENT_HEADS = {
    "dino": SMALL_DINO,
    "dino-masks": SMALL_DINO,
    "unet": {"channels": 2},
    "mcpunet": {"channels": 2},
    "timm/test_resnet": NOT_PRETRAINED,
    "timm/levit_128s": NOT_PRETRAINED,  # two heads
    "smp/linknet/tu-test_resnet": NOT_PRETRAINED,
    "smp/segformer/mit_b0": NOT_PRETRAINED,  # cannot be built on the meta device
}
COUPLED_HEADS = {
    "invcnet": {"grid": 10, "channels": 16},
    "capsnet": {"channels": 8, "capsule_types": 2, "reconstruction": True},
    "em-capsnet": EM_CAPSULES,
    "abinn": NOT_PRETRAINED | {"first": "rednet", "second": "rednet"},
}
PARENT_CLASSES = ("a", "b", "c")
CLASS_CHANGES = {"subset": "ca", "superset": "axbc", "overlap": "cxa"}


@pytest.fixture
def model_factory(trained_run, tmp_path):
    """Return a function that builds a parent and a child model, and initializes the child from the parent."""

    def build_models(name, classes, parent_classes=PARENT_CLASSES, child_options=None):
        spec = get_model_spec(name)
        options = (INDEPENDENT_HEADS | COUPLED_HEADS)[name] | {"input_size": 32}
        config, recipe = resolve_model_options(spec, "default", options)
        torch.manual_seed(0)
        parent = spec.build(config, len(parent_classes), 32).eval()
        for tensor in parent.state_dict().values():  # constant initial values would hide a wrong order
            if tensor.is_floating_point():
                tensor.add_(0.02 * torch.rand_like(tensor))
        manifest = trained_run.record()
        manifest = replace(
            manifest,
            settings=replace(manifest.settings, model=name, options=asdict(config) | asdict(recipe)),
            data=manifest.data | {"task": spec.tasks[0], "classes": list(parent_classes)},
            classes=tuple(parent_classes),
            rule=None,
            training=None,
        )
        run = RunDirectory(tmp_path)
        run.write_json(MANIFEST_FILE, manifest.to_json())
        weights = {key: tensor.contiguous() for key, tensor in parent.state_dict().items()}
        run.write_bytes(WEIGHTS_FILE, safetensors.torch.save(weights))
        child = spec.build(replace(config, **child_options or {}), len(classes), 32).eval()
        initial = {key: tensor.clone() for key, tensor in child.state_dict().items()}
        load_initial_weights(run, child, create_task(spec.tasks[0], classes))
        return parent, child, initial

    with torch.no_grad():
        yield build_models


@pytest.fixture
def images():
    return torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(1))


def get_shared_indices(classes):
    shared = [name for name in classes if name in PARENT_CLASSES]
    return [classes.index(name) for name in shared], [PARENT_CLASSES.index(name) for name in shared]


@pytest.mark.parametrize("name", INDEPENDENT_HEADS | COUPLED_HEADS)
def test_reordered_classes_give_the_parents_scores_in_the_new_order(name, model_factory, images):
    parent, child, _ = model_factory(name, "cab")
    assert not torch.allclose(parent(images), parent(images)[:, [2, 0, 1]], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(child(images), parent(images)[:, [2, 0, 1]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", INDEPENDENT_HEADS)
def test_shared_classes_keep_their_scores_when_classes_are_removed_and_added(name, model_factory, images):
    parent, child, _ = model_factory(name, "cxya")
    torch.testing.assert_close(child(images)[:, [0, 3]], parent(images)[:, [2, 0]], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("classes", CLASS_CHANGES.values(), ids=CLASS_CHANGES)
@pytest.mark.parametrize("name", ["capsnet", "em-capsnet"])
def test_shared_classes_keep_their_capsule_weights_and_reconstructions(name, classes, model_factory):
    parent, child, initial = model_factory(name, classes)
    child_indices, parent_indices = get_shared_indices(classes)
    axis = {"capsnet": 0, "em-capsnet": 3}[name]
    child_weight, parent_weight = (model.classes.weight.movedim(axis, 0) for model in (child, parent))
    assert torch.equal(child_weight[child_indices], parent_weight[parent_indices])
    if "x" in classes:
        assert torch.equal(child_weight[1], initial["classes.weight"].movedim(axis, 0)[1])
    capsule = torch.rand(16)
    child_images, parent_images = (
        model.decoder(capsule.expand(len(indices), class_count, 16), torch.eye(class_count)[indices])
        for model, indices, class_count in [(child, child_indices, len(classes)), (parent, parent_indices, 3)]
    )
    torch.testing.assert_close(child_images, parent_images)


@pytest.mark.parametrize("classes", CLASS_CHANGES.values(), ids=CLASS_CHANGES)
def test_abinn_keeps_the_weight_of_each_product_of_two_shared_classes(classes, model_factory):
    parent, child, _ = model_factory("abinn", classes)
    child_indices, parent_indices = get_shared_indices(classes)
    for branch in ("first", "second"):
        child_weight, parent_weight = (getattr(model, branch).project.weight for model in (child, parent))
        assert torch.equal(child_weight[child_indices], parent_weight[parent_indices])
    parent_weight = parent.classifier.linear.weight.view(3, 3, 3)
    child_weight = child.classifier.linear.weight.view([len(classes)] * 3)
    expected = torch.zeros_like(child_weight)
    pairs = list(zip(child_indices, parent_indices, strict=True))
    for row, parent_row in pairs:
        for first, parent_first in pairs:
            for second, parent_second in pairs:
                expected[row, first, second] = parent_weight[parent_row, parent_first, parent_second]
    assert torch.equal(child_weight[child_indices], expected[child_indices])


@pytest.mark.parametrize(("parent_classes", "classes"), [("abc", "b"), ("b", "abc")])
def test_abinn_keeps_the_weights_of_a_single_label(parent_classes, classes, model_factory):
    parent, child, _ = model_factory("abinn", classes, parent_classes)
    expected = parent.first.project.weight[parent_classes.index("b")]
    assert torch.equal(child.first.project.weight[classes.index("b")], expected)


@pytest.mark.parametrize(
    ("parent_classes", "classes", "expected_sources"),
    [
        (("mel", "nv"), ("Nevus", "Melanoma"), [1, 0]),
        (("a", "A"), ("A", "a"), [1, 0]),
        (("mel", "rest"), ("Melanoma", "rest"), [0, 1]),
        (("mel", "rest"), ("nv", "rest"), [None, None]),
    ],
)
def test_classes_are_matched_by_name_or_synonym(parent_classes, classes, expected_sources, model_factory):
    parent, child, initial = model_factory("invcnet", classes, parent_classes)
    for index, source in enumerate(expected_sources):
        expected = initial["classes.weight"][index] if source is None else parent.classes.weight[source]
        assert torch.equal(child.classes.weight[index], expected)


def test_masks_with_other_pixel_values_keep_the_whole_head(model_factory, images):
    parent, child, _ = model_factory(
        "unet", ("background", "value 128", "value 255"), ("background", "value 1", "value 2")
    )
    assert torch.equal(child(images), parent(images))


def test_init_raises_for_another_architecture_with_other_classes(model_factory):
    with pytest.raises(LesionkitError, match=r"do not match this model's shapes: .*classes\.weight"):
        model_factory("invcnet", "ca", child_options={"grid": 11})
