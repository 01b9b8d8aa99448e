import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.fft import dctn

from lesionkit.data.io.listing import list_images
from lesionkit.data.io.masks import read_mask
from lesionkit.data.scan import scan_dataset
from lesionkit.data.splitting.duplicates import find_duplicates, match_duplicates
from lesionkit.data.splitting.perceptual_hash import HASH_BYTES, compute_perceptual_hash, create_thumbnail
from lesionkit.data.synthetic import CLASSES, write_synthetic_lesions
from lesionkit.errors import LesionkitError
from tests.data.helpers import create_dataset

STORED_HASH = (
    "390c353e319334c74bc0cf76033724cbc4a5e8c8d2b61e50c7bc89b93d091e49966e91f2"
    "94b253646a6761916d98e59ee64f61c9c69c1b703e363369344c8cccd8efc1f93a4bc697"
)


def scan_files(paths, masks=()):
    return scan_dataset(create_dataset(paths, masks))


def create_disc(ring_color, center_color, width=200):
    radius = np.hypot(*(np.mgrid[:150, :width] - np.array([74.5, width / 2 - 0.5])[:, None, None]))
    return Image.fromarray(np.array([center_color, ring_color, (0, 0, 0)], np.uint8)[np.digitize(radius, [25, 72])])


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    return list_images(write_synthetic_lesions(tmp_path_factory.mktemp("lesions"), images_per_class=100))


def test_synthetic_lesions_are_distinct_and_learnable(image_paths):
    assert find_duplicates(scan_files(image_paths).perceptual_hashes).shape == (0, 2)
    labels = np.array([CLASSES.index(path.parent.name) for path in image_paths])
    colors = np.array([np.asarray(Image.open(path))[44:52, 44:52].mean(axis=(0, 1)) for path in image_paths])
    centroids = np.array([colors[::2][labels[::2] == label].mean(axis=0) for label in range(3)])
    assert (np.linalg.norm(colors[1::2, None] - centroids, axis=2).argmin(axis=1) == labels[1::2]).mean() > 0.9
    assert all("synthetic" in path.name and "synthetic" in path.parent.name for path in image_paths)


def test_synthetic_masks_cover_the_lesions(tmp_path):
    write_synthetic_lesions(tmp_path, images_per_class=3, size=80, with_masks=True)
    for image, mask in zip(list_images(tmp_path / "images"), list_images(tmp_path / "masks"), strict=True):
        green, is_lesion = np.asarray(Image.open(image))[..., 1], read_mask(mask, (0, 255)) == 1
        assert image.stem == mask.stem
        assert green[is_lesion].mean() < green[~is_lesion].mean() - 20


def test_resized_duplicates_are_found_under_every_transform(image_paths, tmp_path):
    duplicates = []
    for index, transform in enumerate([None, *Image.Transpose] * 3):
        image = Image.open(image_paths[index * 12]).resize([(60, 60), (400, 300), (96, 96)][index // 8])
        duplicates.append(tmp_path / f"{index}.jpg")
        (image if transform is None else image.transpose(transform)).save(duplicates[-1], quality=50)
    hashes = scan_files(image_paths + duplicates).perceptual_hashes
    assert find_duplicates(hashes).tolist() == [[index * 12, 300 + index] for index in range(24)]
    assert np.flatnonzero(match_duplicates(hashes[:300], hashes[300:])).tolist() == list(range(0, 288, 12))


@given(st.integers(0, 1000))
def test_search_finds_only_noisy_rotated_duplicates(seed):
    rng = np.random.default_rng(seed)
    images = rng.normal(size=(40, 24, 24))
    duplicates = [np.rot90(image[:: rng.choice([1, -1])], rng.integers(4)) for image in images[:10]]
    images = np.concatenate([images, duplicates + rng.normal(0, 0.5, (10, 24, 24))])
    hashes = np.packbits(dctn(images, axes=(1, 2)).reshape(50, -1) > 0, axis=1)
    assert find_duplicates(hashes).tolist() == [[index, 40 + index] for index in range(10)]


def test_large_cluster_is_connected_by_linear_number_of_pairs():
    rng = np.random.default_rng(0)
    original = rng.integers(256, size=HASH_BYTES, dtype=np.uint8)
    noisy = original ^ np.packbits(rng.random((2000, 8 * HASH_BYTES)) < 0.03, axis=1)
    pairs = find_duplicates(np.concatenate([noisy, np.tile(original, (2000, 1))]))
    reached = np.arange(4000) == 0
    for _ in range(20):
        reached[pairs[reached[pairs].any(axis=1)]] = True
    assert reached.all()
    assert len(pairs) < 10 * 4000


def test_textureless_images_are_duplicates_only_if_identical():
    images = [Image.new("RGB", (80, 80), color) for color in ("black", "white", "red", "black")]
    images += [create_disc((200, 150, 120), (60, 40, 30)), create_disc((200, 150, 120), (200, 150, 120))]
    assert find_duplicates(
        np.array([compute_perceptual_hash(create_thumbnail(image)) for image in images])
    ).tolist() == [[0, 3]]


def test_empty_or_single_input_has_no_duplicates():
    empty, single = np.zeros((0, HASH_BYTES), np.uint8), np.ones((1, HASH_BYTES), np.uint8)
    assert find_duplicates(empty).shape == find_duplicates(single).shape == (0, 2)
    assert match_duplicates(single, empty).tolist() == [False]
    assert match_duplicates(empty, single).tolist() == []


def test_perceptual_hash_equals_stored_value():
    pixels = np.random.RandomState(0).randint(256, size=(90, 120, 3), dtype=np.uint8)
    assert compute_perceptual_hash(create_thumbnail(Image.fromarray(pixels))).tobytes().hex() == STORED_HASH


def test_scan_reports_unreadable_files_and_does_not_link_them(image_paths, tmp_path):
    normalize_integer = image_paths[0].read_bytes()
    contents = {
        "short.jpg": normalize_integer[:-300],
        "empty.jpg": b"",
        "text.jpg": b"hello",
        "a.jpg": normalize_integer,
        "b.jpg": normalize_integer,
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    paths = [*(tmp_path / name for name in contents), image_paths[1]]
    for result in (scan_files(paths), scan_files(paths)):  # the second result is cached
        assert list(result.unreadable) == [0, 1, 2]
        assert "truncated" in result.unreadable[0]
        assert result.digests[3] == result.digests[4] != result.digests[5]
        assert find_duplicates(result.perceptual_hashes).tolist() == [[3, 4]]
        assert match_duplicates(result.perceptual_hashes, result.perceptual_hashes).tolist() == [False] * 3 + [True] * 3
    paths[0].write_bytes(normalize_integer)
    assert list(scan_files(paths).unreadable) == [1, 2]


def test_scan_validates_and_hashes_masks(image_paths, tmp_path):
    mask = tmp_path / "mask.png"
    mask.touch()
    assert "mask.png: the file is empty" in scan_files(image_paths[:1], [mask]).unreadable[0]
    for value in (0, 255):
        Image.new("L", (96, 96), value).save(tmp_path / f"{value}.png")
    assert len(set(scan_files(image_paths[:1] * 2, [tmp_path / "0.png", tmp_path / "255.png"]).digests)) == 2
    Image.new("L", (50, 100)).save(mask)
    with pytest.raises(LesionkitError, match=rf"mask\.png.*{image_paths[0].name}"):
        scan_files(image_paths[:1], [mask])


@pytest.mark.parametrize(
    ("image", "modality"),
    [
        (create_disc((170, 80, 40), (190, 100, 50)), "fundus"),
        (create_disc((170, 80, 40), (170, 80, 40), width=150), "fundus"),
        (create_disc((220, 180, 170), (220, 170, 170)), "skin"),  # a dermoscope's vignette around pale skin
        (create_disc((150, 95, 60), (70, 40, 30)), "skin"),  # and around a nevus on brown skin
        (Image.new("RGB", (200, 150), (170, 80, 40)), "skin"),
        (Image.new("L", (28, 28)), "upright"),
    ],
)
def test_scan_detects_modality(tmp_path, image, modality):
    image.save(tmp_path / "a.jpg")
    assert scan_files([tmp_path / "a.jpg"]).modality == modality


def test_known_duplicates_in_public_data_are_found(real_data):
    eyes = [f"{patient}_{eye}" for patient in (352, 973, 2487, 3185) for eye in ("left", "right")]
    result = scan_files([real_data / "odir" / "preprocessed_images" / f"{eye}.jpg" for eye in eyes])
    assert find_duplicates(result.perceptual_hashes).tolist() == [[0, 2], [1, 3], [4, 6], [5, 7]]
    image_ids = ("0012127", "0012970", "0012290", "0013594")
    result = scan_files([next((real_data / "isic2017").rglob(f"ISIC_{image_id}.jpg")) for image_id in image_ids])
    assert find_duplicates(result.perceptual_hashes).tolist() == [[0, 1], [2, 3]]


def test_scan_detects_modality_of_public_data(real_data):
    assert scan_files(list_images(real_data / "odir")[::100]).modality == "fundus"
    assert scan_files(list_images(real_data / "ham10000")[::200]).modality == "skin"
