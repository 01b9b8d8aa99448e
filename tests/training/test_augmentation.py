import pytest
import torch

from lesionkit.training.augmentation import AUGMENTATION_BY_MODALITY, RANDOM_VALUE_COUNT, Augmentation, augment_batch


def create_random_values(image_count):
    return torch.rand(image_count, RANDOM_VALUE_COUNT, generator=torch.Generator().manual_seed(0)) * 2 - 1


def test_default_augmentation_leaves_pixels_unchanged():
    pixels = torch.randint(0, 256, (3, 20, 20, 3), dtype=torch.uint8)
    images, _ = augment_batch(pixels, None, create_random_values(3), Augmentation(), 20)
    torch.testing.assert_close(images, pixels.permute(0, 3, 1, 2) / 255, atol=1e-4, rtol=0)


@pytest.mark.parametrize("modality", AUGMENTATION_BY_MODALITY)
@pytest.mark.parametrize("size", [64, 48])
def test_image_and_mask_get_the_same_transformation(modality, size):
    masks = torch.zeros(16, 64, 64, dtype=torch.uint8)
    masks[:, 14:30, 22:50] = 1
    pixels = (masks * 255)[..., None].repeat(1, 1, 1, 3)
    images, masks = augment_batch(pixels, masks, create_random_values(16), AUGMENTATION_BY_MODALITY[modality], size)
    is_bright, is_foreground = images.mean(1) > 0.5, masks == 1
    assert images.shape == (16, 3, size, size)
    assert ((is_bright & is_foreground).sum((1, 2)) / (is_bright | is_foreground).sum((1, 2))).min() > 0.85
    assert not torch.equal(masks[0], masks[1])


@pytest.mark.parametrize(
    ("modality", "is_mirrored", "is_inverted"),
    [("digits", False, False), ("upright", True, False), ("fundus", True, False), ("skin", True, True)],
)
def test_modality_determines_mirroring_and_rotation(modality, is_mirrored, is_inverted):
    pixels = torch.zeros(200, 32, 32, 3, dtype=torch.uint8)
    pixels[:, 6:10, 6:10] = 255
    images, _ = augment_batch(pixels, None, create_random_values(200), AUGMENTATION_BY_MODALITY[modality], 32)
    brightest_indices = images.mean(1).flatten(1).argmax(1)
    assert bool((brightest_indices % 32 > 16).any()) == is_mirrored
    assert bool((brightest_indices // 32 > 16).any()) == is_inverted
