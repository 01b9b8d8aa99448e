"""Properties that every built-in model has, and one model each of timm and smp."""

import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from lesionkit.data.dataset import PIXELS, TargetType
from lesionkit.models.registry import create_model, get_model_spec, list_models
from lesionkit.models.spec import Batch
from lesionkit.nn import AST, ASX, Contrast
from lesionkit.tasks.registry import create_task

CLASS_COUNT = 3
MODEL_NAMES = [*list_models(), "timm/test_resnet", "timm/test_vit", "smp/pspnet/resnet18"]
# Narrow networks keep the suite fast. The other models run with their default config, at 32 px.
SMALL_OPTIONS = {
    "invcnet": {"channels": 16, "grid": 11},
    "capsnet": {"channels": 16, "capsule_types": 2},
    "sk-capsnet": {"channels": 16, "capsule_types": 2},
    "em-capsnet": {"primary_types": 3, "first_types": 4, "second_types": 5},
    "mcpunet": {"channels": 4},
    "hynet": {"channels": 4},
    "unet": {"channels": 4},
    "dino": {"depth": 3, "frozen": 1, "constancy": True},
    "dino-masks": {"depth": 3, "frozen": 1},
}
ABLATIONS = [
    *[("invcnet", {"involution_size": size}) for size in (3, 5, 9)],
    *[("invcnet", {"involution_layers": count}) for count in (0, 2, 3)],
    ("invcnet", {"involution_place": "after-conv"}),
    *[("invcnet", {"conv_size": size}) for size in (5, 7, 9, 13, 15, 18, 21)],
    # At 16 channels, these gates have a single hidden unit, which can be inactive.
    *[("invcnet", {"attention": attention, "channels": 128}) for attention in ("se", "cbam")],
    *[
        ("invcnet", {"attention": attention})
        for attention in ("none", "bam", "triplet", "gam-parallel", "gam-spatial-first")
    ],
    ("invcnet", {"pool_norm": False, "routing_iterations": 1}),
    ("capsnet", {"reconstruction": True}),
    ("em-capsnet", {"reconstruction": False, "add_coordinates": False, "norm": False, "routing_iterations": 1}),
    ("abinn", {"second": "resnet", "treatment": "none"}),
    ("abinn", {"second": "rednet", "treatment": "contrast"}),
    ("abinn", {"second": "asx", "treatment": "gamma"}),
    ("abinn", {"first": "rednet", "second": "asx"}),
    ("abinn", {"first": "rednet", "second": "ast"}),
    *[("mcpunet", {"paths": paths, "branches": branches}) for paths in (2, 3, 4) for branches in (1, 2, 3)],
    ("mcpunet", {"decoder": "plain"}),
    ("hynet", {"decoder": "dsc"}),
    *[("unet", {"skip": skip}) for skip in ("dsc", "channel", "position", "both")],
]


def create_small_model(name, input_size=32, seed=0, **options):
    torch.manual_seed(seed)
    offline_options = {"pretrained": False} if hasattr(get_model_spec(name).config, "pretrained") else {}
    model = create_model(name, CLASS_COUNT, input_size, **SMALL_OPTIONS.get(name, {}) | offline_options | options)
    return model.to(memory_format=torch.channels_last)


def create_batch(task_name, batch_size, input_size=32):
    task, generator = create_task(task_name, "abc"), torch.Generator().manual_seed(batch_size)
    images = torch.rand(batch_size, 3, input_size, input_size, generator=generator)
    targets = {
        TargetType.SINGLE_LABEL: torch.eye(CLASS_COUNT)[torch.arange(batch_size) % CLASS_COUNT],
        TargetType.MULTI_LABEL: 1 - torch.eye(CLASS_COUNT)[torch.arange(batch_size) % CLASS_COUNT],
        TargetType.MASK: images.argmax(1),
    }
    return Batch(task, {PIXELS: images.contiguous(memory_format=torch.channels_last)}, targets[task.target_type], 0.5)


def find_zero_gradients(spec, model, batch, use_bfloat16=False):
    """Return the trainable parameters whose gradient is zero both before and after one update."""
    if zero_keys := backpropagate_loss(spec, model, batch, use_bfloat16):
        # A zero-initialized residual scale, as in timm's ResNets and position attention, blocks the first gradient.
        torch.optim.Adam(model.parameters(), 1e-3).step()
        zero_keys = [key for key in backpropagate_loss(spec, model, batch, use_bfloat16) if key in zero_keys]
    return zero_keys


def backpropagate_loss(spec, model, batch, use_bfloat16):
    """Check that the loss and its gradients are finite, and return the parameters whose gradient is all zero."""
    model.train().zero_grad()
    torch.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bfloat16):
        loss = spec.loss(model, batch)
    assert loss.shape == () and loss.dtype == torch.float32 and loss > 0
    loss.backward()
    gradients = {key: parameter.grad for key, parameter in model.named_parameters() if parameter.requires_grad}
    assert gradients
    assert [key for key, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    assert all(layer.training for layer in model.modules())
    return [key for key, gradient in gradients.items() if not gradient.any()]


def compute_loss_ratio(spec, model, batch, step_count, learning_rate):
    """Return the loss after `step_count` Adam steps on `batch`, divided by the initial loss."""
    optimizer, losses = torch.optim.Adam(model.train().parameters(), learning_rate, fused=True), []
    for step in range(step_count + 1):
        if step:
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        torch.manual_seed(0)  # the same dropout in every step, so that only the weights change the loss
        losses.append(spec.loss(model, batch))
    return losses[-1].item() / losses[0].item()


@pytest.fixture(scope="module", params=MODEL_NAMES)
def spec(request):
    return get_model_spec(request.param)


@pytest.fixture(scope="module")
def model(spec):
    return create_small_model(spec.name)


def test_every_trainable_parameter_has_nonzero_gradient_on_each_task(spec, model):
    for task_name in spec.tasks:
        assert find_zero_gradients(spec, model, create_batch(task_name, 3)) == []


def test_gradients_are_nonzero_for_one_image_in_bfloat16(spec, model):
    assert find_zero_gradients(spec, model, create_batch(spec.tasks[0], 1), use_bfloat16=True) == []


def test_loss_decreases(spec):
    batch, learning_rate = create_batch(spec.tasks[0], 3), spec.recipes["default"].learning_rate / 10
    assert compute_loss_ratio(spec, create_small_model(spec.name), batch, 2, learning_rate) < 0.999


def test_zeroed_gradients_fail_both_training_checks():
    spec, model, batch = get_model_spec("dino"), create_small_model("dino"), create_batch("classify", 3)
    zeroed_spec = replace(spec, loss=lambda *arguments: (loss := spec.loss(*arguments)).detach() + 0 * loss)
    trainable_keys = [key for key, parameter in model.named_parameters() if parameter.requires_grad]
    assert find_zero_gradients(zeroed_spec, model, batch) == trainable_keys
    assert compute_loss_ratio(zeroed_spec, model, batch, 2, 1e-3) == 1


@torch.no_grad()
def test_outputs_are_deterministic_and_independent_of_other_images(spec, model):
    images = create_batch("classify", 3).images
    scores = model.eval()(images)
    assert scores.shape == ((3, CLASS_COUNT, 32, 32) if spec.output == "pixel_logits" else (3, CLASS_COUNT))
    assert torch.equal(model(images), scores)
    assert not torch.equal(scores[0], scores[1])
    torch.testing.assert_close(model(images[1:2]), scores[1:2], rtol=1e-3, atol=1e-4 * scores.abs().max().item())
    if spec.output == "activations":
        with torch.autocast("cpu", torch.bfloat16):
            scores = model(images)
        assert scores.dtype == torch.float32 and scores.min() >= 0 and scores.max() <= 1


@torch.no_grad()
def test_safetensors_round_trip_preserves_outputs(spec, model, tmp_path):
    save_file({key: value.contiguous() for key, value in model.state_dict().items()}, tmp_path / "model.safetensors")
    loaded = create_small_model(spec.name, seed=1)
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    images = create_batch("classify", 2).images
    assert torch.equal(loaded.eval()(images), model.eval()(images))


@torch.no_grad()
def test_output_shape_is_correct_at_other_input_sizes(spec, model):
    if spec.has_fixed_size:
        assert create_small_model(spec.name, 48).eval()(torch.rand(1, 3, 48, 48)).shape == (1, CLASS_COUNT)
    elif spec.output == "pixel_logits":
        assert model.eval()(torch.rand(1, 3, 5, 43)).shape == (1, CLASS_COUNT, 5, 43)
    else:
        assert model.eval()(torch.rand(1, 3, 37, 51)).shape == (1, CLASS_COUNT)


@pytest.mark.parametrize(("name", "options"), ABLATIONS, ids=str)
def test_ablation_has_nonzero_gradients(name, options):
    spec, input_size = get_model_spec(name), 41 if name == "invcnet" else 20
    model, batch = create_small_model(name, input_size, **options), create_batch(spec.tasks[0], 1, input_size)
    zero_keys = find_zero_gradients(spec, model, batch, use_bfloat16=True)
    if options.get("branches") == 1:  # a softmax over one branch is constant, so the layers that feed it cannot learn
        zero_keys = [key for key in zero_keys if not re.search(r"\.select\..*\.(merge|squeeze|score)\.", key)]
    assert zero_keys == []


@pytest.mark.parametrize("name", ["invcnet", "sk-capsnet", "unet"])
def test_model_overfits_small_batch(name):
    spec, model = get_model_spec(name), create_small_model(name)
    task, colors = create_task(spec.tasks[0], "rgb"), torch.eye(CLASS_COUNT)  # a red, a green and a blue image
    images = (colors[..., None, None] + torch.rand(3, 3, 32, 32)) / 2
    batch = Batch(task, {PIXELS: images}, images.argmax(1) if task.is_dense else colors, 0.5)
    assert compute_loss_ratio(spec, model, batch, 24, 1e-2 if name == "unet" else 2e-3) < 0.6


def create_abinn_layers():
    return torch.nn.Sequential(Contrast("equalise"), torch.nn.Conv2d(3, 4, 1), AST(4, stride=2), ASX(4, stride=2))


@pytest.mark.parametrize(
    "factory", [lambda: create_small_model("invcnet"), create_abinn_layers], ids=["invcnet", "abinn"]
)
def test_onnx_export_matches_at_any_batch_size(factory):
    import onnxruntime

    model = factory()
    images = torch.rand(3, 3, 37, 37)
    program = torch.onnx.export(
        model.eval(), (images[:2],), dynamic_shapes=({0: "batch"},), dynamo=True, optimize=False
    )
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for batch in (images[:1], images):
        (scores,) = session.run(None, {session.get_inputs()[0].name: batch.numpy()})
        expected = model.eval()(batch).detach()
        torch.testing.assert_close(
            torch.from_numpy(scores), expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
        )
