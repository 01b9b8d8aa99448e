import pytest

from tests.inference.untrained import assert_export_matches, create_network, list_model_families

SMALL_OPTIONS = {
    "mcpunet": {"channels": 4, "paths": 2, "branches": 2, "decoder": "plain"},
    "unet": {"channels": 4},
    "dino-masks": {"depth": 2, "frozen": 1},
}


@pytest.mark.parametrize("name", [*list_model_families("pixel_logits"), "smp/unet/tu-test_resnet"])
def test_export_of_segmentation_model_matches_pytorch(name):
    assert_export_matches(create_network(name, **SMALL_OPTIONS.get(name, {})), name)
