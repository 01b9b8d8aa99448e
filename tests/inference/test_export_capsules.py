import pytest

from tests.inference.untrained import (
    INPUT_SIZE,
    assert_export_matches,
    compute_max_activation_size,
    create_network,
    list_model_families,
)

SMALL_OPTIONS = {
    "capsnet": {"channels": 16, "capsule_types": 2, "routing_iterations": 2},
    "sk-capsnet": {"channels": 16, "capsule_types": 2, "routing_iterations": 2},
    "em-capsnet": {"primary_types": 3, "first_types": 4, "second_types": 5, "routing_iterations": 2},
}


@pytest.mark.parametrize("name", list_model_families("activations"))
def test_export_of_capsule_network_matches_pytorch(name):
    assert_export_matches(create_network(name, **SMALL_OPTIONS.get(name, {})), name)


def test_export_does_not_unfold_a_wide_involution():
    options = {"involution_place": "after-conv", "involution_size": 3, "attention": "none", "routing_iterations": 1}
    network = create_network("invcnet", channels=64, grid=11, **options)
    area = ((INPUT_SIZE - 10) // 2 + 1) ** 2
    # The padded map of the image and of its flip. Unfolding would make the last factor 9.
    assert compute_max_activation_size(assert_export_matches(network, "invcnet")) <= 2 * 64 * area * 3
