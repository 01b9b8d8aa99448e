"""Parameter and multiply-accumulate counts."""

import pytest
import torch
from torch import nn

from lesionkit.models.registry import create_model, get_model_spec, list_models
from lesionkit.models.size import count_macs, count_parameters, measure_model_size


def test_invcnet_macs_match_formula():
    involution = 224**2 * (3 * 3 + 3 * 49 + 3 * 49)
    conv = 108**2 * 128 * 3 * 100
    gam = 20**2 * 2 * 128 * 32 * (1 + 49)
    primary = 6**2 * 128 * 8 * 81
    routing = 7 * 576 * 16 * (8 + 3 + 2)
    assert count_macs(create_model("invcnet"), 224) == involution + conv + gam + primary + routing


def test_capsnet_parameter_count_is_sabours_plus_two_input_channels():
    assert count_parameters(create_model("capsnet", 10, 28)) == 6_804_224 + 2 * 81 * 256


def test_resnet18_counts_match_torchvision():
    parameters, macs = measure_model_size(get_model_spec("timm/resnet18"), 1000, 224)
    assert (parameters, round(macs / 1e9, 3)) == (11_689_512, 1.814)


def test_every_model_is_counted_and_abinn_has_a_ninth_of_bcnn_parameters():
    sizes = {name: measure_model_size(get_model_spec(name), 7, 64) for name in list_models()}
    assert all(macs > parameters > 0 for parameters, macs in sizes.values())
    assert 0.10 < sizes["abinn"][0] / sizes["bcnn"][0] < 0.12


class ValueReader(nn.Module):
    def __init__(self, read_value):
        super().__init__()
        self.read_value = read_value

    def forward(self, x):
        self.read_value(x)
        return x


@pytest.mark.parametrize(
    "read_value",
    [lambda x: bool(x.max() > 1), lambda x: x.numpy(), lambda x: x.tolist(), lambda x: x[x > 0]],
    ids=["condition", "numpy", "tolist", "boolean-index"],
)
def test_macs_are_unchanged_when_forward_reads_tensor_values(read_value):
    model = create_model("invcnet", channels=16, grid=10)
    assert count_macs(nn.Sequential(model, ValueReader(read_value)), 32) == count_macs(model, 32)
    assert all(layer.training for layer in model.modules())


def test_count_macs_preserves_weights_and_training_mode():
    model = create_model("invcnet")
    expected_state = {key: value.clone() for key, value in model.state_dict().items()}
    assert count_macs(model, 64) == count_macs(model, 64)
    assert all(layer.training for layer in model.modules())
    assert all(torch.equal(value, expected_state[key]) for key, value in model.state_dict().items())
