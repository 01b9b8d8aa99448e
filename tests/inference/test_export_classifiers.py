import logging

import pytest
from torch import nn

from lesionkit.errors import LesionkitError
from lesionkit.inference.export import export_to_onnx
from tests.inference.untrained import (
    CLASSES,
    assert_export_matches,
    create_network,
    create_standardized_pipeline,
    list_model_families,
)

SMALL_OPTIONS = {"dino": {"depth": 2, "frozen": 1, "constancy": True}}


def remove_repeated_blocks(network, name):
    """Export time grows with the number of operators. One block of each type remains."""
    if name == "abinn":
        resnet, attention = network.first.features, network.second.features
        del resnet.layer1[1], resnet.layer2[1], resnet.layer3
        del attention.stem[1], attention.layer1[1], attention.layer2[1], attention.layer3
        network.first.project, network.second.project = (nn.Conv2d(width, len(CLASSES), 1) for width in (128, 256))
    elif name == "bcnn":
        for branch in (network.first, network.second):
            branch.features = nn.Sequential(*branch.features[:5], nn.Conv2d(64, 512, 1), nn.ReLU())
    elif name == "timm/test_vit":
        (transformer,) = (module for module in network.modules() if hasattr(module, "blocks"))
        del transformer.blocks[1:]
    return network


@pytest.mark.parametrize("name", [*list_model_families("logits"), "timm/test_resnet", "timm/test_vit"])
def test_export_of_classifier_matches_pytorch(name):
    assert_export_matches(remove_repeated_blocks(create_network(name, **SMALL_OPTIONS.get(name, {})), name), name)


def test_export_raises_without_output_for_data_dependent_control_flow(capfd):
    class BranchingNetwork(nn.Module):
        def forward(self, images):
            means = images.mean((2, 3))
            return means if means.sum() > 0 else -means

    with pytest.raises(LesionkitError, match=r"cannot export .* run directory still works"):
        export_to_onnx(*create_standardized_pipeline(BranchingNetwork(), "timm/test_resnet"))
    assert capfd.readouterr() == ("", "")
    assert logging.root.manager.disable == logging.NOTSET
