import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from scipy.ndimage import zoom

from lesionkit.data.io.images import Geometry
from lesionkit.data.io.listing import list_images
from lesionkit.data.io.masks import detect_mask_values, read_mask, restore_mask, write_mask
from lesionkit.errors import LesionkitError

RADIUS = np.hypot(*(np.mgrid[:120, :160] - np.array([55, 70])[:, None, None]))
DISC = (RADIUS < 40).astype(np.uint8)
DISC_AND_CUP = DISC + (RADIUS < 20)


def create_mask(indices, values):
    return Image.fromarray(np.array(values, np.uint8)[indices])


def create_palette_mask(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def save_image(path, image, **options):
    image.save(path, **options)
    return path


BINARY_ENCODINGS = {
    "0/255": create_mask(DISC, [0, 255]),
    "0/1": create_mask(DISC, [0, 1]),
    "1-bit": Image.fromarray(DISC > 0),
    "RGB": create_mask(DISC, [[0, 0, 0], [255, 255, 255]]),
    "red": create_mask(DISC, [[0, 0, 0], [128, 0, 0]]),
    "RGBA": create_mask(DISC, [[0, 0, 0, 255], [255, 255, 255, 255]]),
    "black on transparent": create_mask(DISC, [[0, 0, 0, 0], [0, 0, 0, 255]]),
    "white on transparent": create_mask(DISC, [[255, 255, 255, 0], [255, 255, 255, 255]]),
    "palette": create_palette_mask(DISC, [[0, 0, 0], [128, 0, 0]]),
    "optimised palette": create_palette_mask(1 - DISC, [[255, 255, 255], [0, 0, 0]]),
    "16-bit 0/1": Image.fromarray(DISC.astype(np.uint16)),
    "16-bit 0/65535": Image.fromarray(DISC.astype(np.uint16) * 65535),
}


@pytest.mark.parametrize("encoding", BINARY_ENCODINGS)
def test_binary_encodings_give_same_target(tmp_path, encoding):
    path = save_image(tmp_path / "a.png", BINARY_ENCODINGS[encoding])
    assert detect_mask_values([path]) == (0, 255)
    np.testing.assert_array_equal(read_mask(path, (0, 255)), DISC)


def test_mixed_encodings_and_empty_masks_are_binary(tmp_path):
    images = [create_mask(DISC, [0, 255]), create_mask(DISC, [0, 1]), create_mask(DISC, [0, 0])]
    paths = [save_image(tmp_path / f"{index}.png", image) for index, image in enumerate(images)]
    assert detect_mask_values(paths) == (0, 255)
    assert not read_mask(paths[2], (0, 255)).any()


def generate_degraded_masks(directory, image):
    yield from (save_image(directory / f"{quality}.jpg", image, quality=quality) for quality in (20, 50, 75, 95))
    yield save_image(directory / "from-jpeg.png", Image.open(directory / "75.jpg"))
    yield save_image(directory / "blurred.png", image.filter(ImageFilter.GaussianBlur(2)))
    for method in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS):
        for scale in (0.5, 2, 7.3):
            yield save_image(
                directory / f"{method}-{scale}.png", image.resize((int(160 * scale), int(120 * scale)), method)
            )


def test_jpeg_and_smoothed_masks_are_thresholded_at_mid_range(tmp_path):
    paths = list(generate_degraded_masks(tmp_path, create_mask(DISC, [0, 255])))
    assert detect_mask_values(paths) == (0, 255)
    for path in paths:
        assert detect_mask_values([path]) == (0, 255)
        assert read_mask(path, (0, 255)).mean() == pytest.approx(DISC.mean(), rel=0.01)


def test_jpeg_and_smoothed_masks_keep_several_classes(tmp_path):
    for path in generate_degraded_masks(tmp_path, create_mask(DISC_AND_CUP, [0, 128, 255])):
        values = detect_mask_values([path])
        assert values == pytest.approx((0, 128, 255), abs=4)
        assert (read_mask(path, values) == 2).mean() == pytest.approx((DISC_AND_CUP == 2).mean(), rel=0.03)


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 128, 255), (0, 1, 255), (1, 2, 3)])
def test_multiclass_values_are_detected_and_read(tmp_path, values):
    path = save_image(tmp_path / "a.png", create_mask(DISC_AND_CUP, values))
    assert detect_mask_values([path]) == values
    np.testing.assert_array_equal(read_mask(path, values), DISC_AND_CUP)


def test_palette_mask_is_read_as_indices(tmp_path):
    path = save_image(tmp_path / "a.png", create_palette_mask(DISC_AND_CUP, [[0, 0, 0], [0, 128, 0], [128, 0, 0]]))
    assert detect_mask_values([path]) == (0, 1, 2)
    np.testing.assert_array_equal(read_mask(path, (0, 1, 2)), DISC_AND_CUP)


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 128, 255)])
def test_class_with_one_pixel_in_one_mask_is_detected(tmp_path, values):
    paths = [save_image(tmp_path / f"{index}.png", create_mask(DISC, values)) for index in range(300)]
    rare = DISC.copy()
    rare[7, 9] = 2
    save_image(paths[171], create_mask(rare, values))
    assert detect_mask_values(paths) == values


def test_mask_with_different_aspect_ratio_raises(tmp_path):
    path = save_image(tmp_path / "mask.png", create_mask(DISC, [0, 255]))
    assert read_mask(path, (0, 255), Geometry((1022, 767), (0, 0, 1022, 767))).shape == (120, 160)
    with pytest.raises(LesionkitError, match=r"mask\.png is 160×120.*photo\.jpg is 120×160"):
        read_mask(path, (0, 255), Geometry((120, 160), (0, 0, 120, 160)), image="photo.jpg")


def test_mask_in_stored_orientation_is_rotated_with_image(tmp_path):
    geometry = Geometry((160, 120), (0, 0, 160, 120), orientation=6)
    for indices in (DISC, np.rot90(DISC)):
        path = save_image(tmp_path / "a.png", create_mask(indices, [0, 255]))
        np.testing.assert_array_equal(read_mask(path, (0, 255), geometry), DISC)


@given(st.integers(2, 5), st.integers(2, 12), st.integers(1, 70), st.integers(1, 70), st.integers(0, 1000))
def test_restore_equals_bilinear_interpolation_inside_the_box(classes, size, width, height, seed):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(classes), (size, size)).transpose(2, 0, 1)
    expected = np.zeros((height + 5, width + 4), np.uint8)
    scales = (1, height / size, width / size)
    expected[2:-3, 1:-3] = zoom(probabilities, scales, order=1, mode="nearest", grid_mode=True).argmax(axis=0)
    geometry = Geometry((width + 4, height + 5), (1, 2, width + 1, height + 2))
    np.testing.assert_array_equal(restore_mask(probabilities, geometry), expected)


def test_write_mask_saves_grayscale_png_of_class_values(tmp_path):
    write_mask(DISC_AND_CUP, (0, 128, 255), tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert (image.format, image.mode) == ("PNG", "L")
        np.testing.assert_array_equal(image, np.array([0, 128, 255])[DISC_AND_CUP])


def test_isic_masks_are_binary(real_data):
    assert detect_mask_values(list_images(real_data / "isic2017" / "ISIC-2017_Training_Part1_GroundTruth")) == (0, 255)
