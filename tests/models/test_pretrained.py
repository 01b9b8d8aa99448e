"""Loading of pretrained weights from local files."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from lesionkit.errors import LesionkitError
from lesionkit.models.registry import create_model


def write_timm_weights(directory, name):
    torch.manual_seed(5)
    state = timm.create_model(name).state_dict()
    save_file(state, directory / f"{name}.safetensors")
    return directory / f"{name}.safetensors", state


@pytest.fixture(scope="module")
def resnet_weights(tmp_path_factory):
    return write_timm_weights(tmp_path_factory.mktemp("weights"), "resnet18")


@pytest.fixture(autouse=True)
def offline_hub(hub_environment):
    hub_environment(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("timm/resnet18", "network"),
        ("abinn", "first.features"),
        ("smp/linknet/resnet18", "network.encoder"),
        ("smp/linknet/tu-resnet18", "network.encoder.model"),
    ],
)
def test_local_weights_load_and_state_dict_reloads_without_the_file(name, prefix, resnet_weights):
    path, state = resnet_weights
    model = create_model(name, 3, 32, weights=path).eval()
    for key in ("conv1.weight", "layer3.1.conv2.weight"):
        assert torch.equal(model.get_parameter(f"{prefix}.{key}"), state[key])
    reloaded = create_model(name, 3, 32, pretrained=False).eval()
    reloaded.load_state_dict(model.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(reloaded(images), model(images))


def test_transformer_weights_are_resampled_to_input_size(tmp_path):
    path, state = write_timm_weights(tmp_path, "test_vit")
    model = create_model("timm/test_vit", 3, 48, weights=path)
    assert torch.equal(model.network.patch_embed.proj.weight, state["patch_embed.proj.weight"])
    assert model(torch.rand(1, 3, 48, 48)).shape == (1, 3)


@pytest.mark.parametrize("name", ["timm/test_resnet", "abinn", "bcnn", "smp/linknet/resnet18"])
def test_offline_mode_with_empty_cache_raises_error_with_remedy(name):
    with pytest.raises(LesionkitError, match=r"Could not download.*HF_HUB_OFFLINE.*weights=FILE.*pretrained=false"):
        create_model(name, 3, 32)


@pytest.mark.parametrize("name", ["timm/test_resnet", "abinn", "smp/linknet/resnet18", "smp/linknet/tu-resnet18"])
def test_weights_of_another_architecture_raise(name, tmp_path):
    save_file({"other.weight": torch.ones(2)}, tmp_path / "w.safetensors")
    with pytest.raises(LesionkitError, match="do not match"):
        create_model(name, 3, 32, weights=tmp_path / "w.safetensors")


def test_missing_and_pickled_files_raise(tmp_path):
    with pytest.raises(LesionkitError, match="There is no file"):
        create_model("timm/test_resnet", weights=tmp_path / "w.pth")
    torch.save({"a": torch.ones(1)}, tmp_path / "w.pth")
    with pytest.raises(LesionkitError, match="never opened"):
        create_model("timm/test_resnet", weights=tmp_path / "w.pth")
