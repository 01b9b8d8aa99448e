import re
import struct
import subprocess
import sys
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lesionkit.data.io.images import Geometry, Preprocessing, UnreadableImageError, preprocess_image, read_image
from lesionkit.data.io.listing import list_images
from lesionkit.errors import LesionkitError
from lesionkit.utils.threads import map_in_threads

# The stored pixels of an upright image, from the EXIF standard's definition of row 0 and column 0.
STORED_PIXELS = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a[:, ::-1].swapaxes(0, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: a[::-1].swapaxes(0, 1),
}


def create_gradient(width=96, height=64):
    y, x = np.mgrid[:height, :width] / np.array([height, width])[:, None, None]
    return np.stack([60 + 180 * x, 40 + 150 * y, 30 + 90 * x * y], axis=2).astype(np.uint8)


def create_fundus(width, height, radius, border=0):
    y, x = np.mgrid[:height, :width]
    x, y = (x - width / 2 + 0.5) / radius, (y - height / 2 + 0.5) / radius
    disc = np.stack([170 + 50 * x, 90 + 40 * y, 40 + 0 * x], axis=2)
    return np.where((np.hypot(x, y) < 1)[..., None], disc, border).astype(np.uint8)


def compute_mean_error(image, expected):
    return np.abs(np.asarray(image, float) - expected).mean()


def write_dicom(path, pixels, interpretation, bits=8, **elements):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels, interpretation, bits)
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_every_exif_orientation_is_applied(tmp_path, orientation, suffix):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(STORED_PIXELS[orientation](create_gradient())).save(path, exif=exif.tobytes())
    assert compute_mean_error(read_image(path), create_gradient()) < 3
    pixels, geometry = preprocess_image(path, Preprocessing(16))
    assert (geometry.size, geometry.box) == ((96, 64), (0, 0, 96, 64))
    assert compute_mean_error(pixels, create_gradient(16, 16)) < 5


def test_corrupt_exif_block_is_ignored(tmp_path):
    Image.fromarray(create_gradient()).save(tmp_path / "a.jpg", exif=b"Exif\0\0not a TIFF header")
    assert compute_mean_error(read_image(tmp_path / "a.jpg"), create_gradient()) < 3


@pytest.mark.parametrize("name", ["a.JPG", "a.bmp", "a.tiff", "a.webp", "a.gif", "a.ppm", "照片 1.png"])
def test_formats_decode_identically_from_paths_and_streams(tmp_path, name):
    Image.fromarray(create_gradient()).save(tmp_path / name)
    assert compute_mean_error(read_image(tmp_path / name), create_gradient()) < 3
    assert read_image(BytesIO((tmp_path / name).read_bytes())) == read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tif")]
)
def test_color_modes_are_converted_to_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(create_gradient())
    (image.quantize() if mode == "P" else image.convert(mode)).save(tmp_path / f"a.{suffix}")
    expected = (create_gradient() @ [0.299, 0.587, 0.114])[..., None] if mode.startswith("L") else create_gradient()
    result = read_image(tmp_path / f"a.{suffix}")
    assert result.mode == "RGB"
    assert compute_mean_error(result, expected) < 3


def test_transparency_is_composited_on_white(tmp_path):
    Image.fromarray(np.array([[[200, 0, 0, 255], [0, 200, 0, 0], [0, 0, 0, 51]]], np.uint8)).save(tmp_path / "a.png")
    assert np.asarray(read_image(tmp_path / "a.png")).tolist() == [[[200, 0, 0], [255, 255, 255], [204, 204, 204]]]


@pytest.mark.parametrize(
    ("suffix", "dtype", "scale"),
    [("png", "<u2", 257), ("tif", "<u2", 257), ("tif", ">u2", 257), ("tif", "f4", 1 / 255)],
)
def test_high_bit_depth_is_scaled_without_clipping(tmp_path, suffix, dtype, scale):
    gray = create_gradient()[..., 0]
    Image.fromarray((gray * float(scale)).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert compute_mean_error(read_image(tmp_path / f"a.{suffix}"), gray[..., None]) == 0


def test_rgb_and_ybr_dicom_decode_to_rgb(tmp_path):
    ybr = np.asarray(Image.fromarray(create_gradient()).convert("YCbCr"))
    assert (
        compute_mean_error(read_image(write_dicom(tmp_path / "rgb.dcm", create_gradient(), "RGB")), create_gradient())
        == 0
    )
    assert compute_mean_error(read_image(write_dicom(tmp_path / "ybr.dcm", ybr, "YBR_FULL")), create_gradient()) < 2


def test_encapsulated_jpeg_dicom_is_converted_to_rgb_once(tmp_path):
    jpeg = BytesIO()
    Image.fromarray(create_gradient()).save(jpeg, "JPEG", subsampling="4:2:2")
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", create_gradient(), "RGB"))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.PixelData = pydicom.encaps.encapsulate([jpeg.getvalue()])
    dataset.save_as(tmp_path / "a.dcm")
    assert compute_mean_error(read_image(tmp_path / "a.dcm"), np.asarray(Image.open(jpeg))) < 1


def test_dicom_palette_is_applied(tmp_path):
    image = Image.fromarray(create_gradient()).quantize()
    palette = np.resize(image.getpalette(), (256, 3)).astype("<u2") * 257
    tables = {}
    for color, table in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        tables[f"{color}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tables[f"{color}PaletteColorLookupTableData"] = table.tobytes()
    path = write_dicom(tmp_path / "a.dcm", np.asarray(image), "PALETTE COLOR", **tables)
    assert read_image(path) == image.convert("RGB")


def test_grayscale_dicom_is_windowed_and_inverted(tmp_path):
    gray = create_gradient()[..., 0]
    twelve_bits = (gray / 255 * 4095).round().astype(np.uint16)
    window = {"WindowCenter": [128, 40], "WindowWidth": [256, 80], "RescaleIntercept": -1000, "RescaleSlope": 1}
    for path in (
        write_dicom(tmp_path / "inverted.dcm", 255 - gray, "MONOCHROME1"),
        write_dicom(tmp_path / "deep.dcm", 4095 - twelve_bits, "MONOCHROME1", 12),
        write_dicom(tmp_path / "window.dcm", gray.astype(np.uint16) + 1000, "MONOCHROME2", 16, **window),
    ):
        assert compute_mean_error(read_image(path), gray[..., None]) == 0


def test_missing_decoder_error_names_install_command(tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "a.dcm", create_gradient(), "RGB")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UnreadableImageError, match=r"pip install pydicom"):
        read_image(path)


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"hello", "not a JPEG"), (None, "no such file")])
def test_non_image_error_names_file_and_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(UnreadableImageError, match=rf"a\.jpg.*{cause}"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.parametrize(
    ("file_format", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("BMP", {})]
)
@given(fraction=st.floats(0.3, 0.95))
def test_truncated_file_raises_at_reduced_scale(file_format, options, fraction):
    normalize_integer = BytesIO()
    Image.fromarray(create_gradient(256, 192)).save(normalize_integer, file_format, **options)
    with pytest.raises(UnreadableImageError, match="truncated"):
        preprocess_image(
            BytesIO(normalize_integer.getvalue()[: int(fraction * normalize_integer.tell())]), Preprocessing(16)
        )


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [9_000, 11_000, 60_000])
def test_oversized_image_is_rejected_from_header(size):
    small = BytesIO()
    Image.new("L", (1, 1)).save(small, "PNG")
    data = bytearray(small.getvalue())
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableImageError, match="limit of 80,000,000 pixels"):
        read_image(BytesIO(data))


def test_oversized_dicom_is_rejected_from_header(tmp_path):
    with pytest.raises(UnreadableImageError, match="limit of"):
        read_image(write_dicom(tmp_path / "a.dcm", create_gradient(), "RGB", Rows=60_000, Columns=60_000))


def test_large_jpeg_is_decoded_at_reduced_scale(tmp_path):
    Image.fromarray(create_gradient()).resize((6748, 4499), Image.Resampling.NEAREST).save(tmp_path / "a.jpg")
    assert read_image(tmp_path / "a.jpg", min_size=224).size == (844, 563)
    pixels, geometry = preprocess_image(tmp_path / "a.jpg", Preprocessing(224))
    assert geometry == Geometry((6748, 4499), (0, 0, 6748, 4499))
    assert compute_mean_error(pixels, create_gradient(224, 224)) < 2


@pytest.mark.parametrize("border", [0, 20])
def test_fundus_is_cropped_to_disc(tmp_path, border):
    uncropped = create_fundus(1600, 900, 400, border)
    uncropped[20:40, 20:50] = 255  # a burned-in annotation
    Image.fromarray(uncropped).save(tmp_path / "a.jpg")
    pixels, geometry = preprocess_image(tmp_path / "a.jpg", Preprocessing(64, crop_borders=True))
    assert geometry.size == (1600, 900)
    assert np.abs(np.subtract(geometry.box, (400, 50, 1200, 850))).max() <= 6
    assert compute_mean_error(pixels, create_fundus(64, 64, 32, border)) < 4


@pytest.mark.parametrize("pixels", [create_gradient(), np.zeros((64, 96, 3), np.uint8), create_fundus(96, 64, 4)])
def test_image_without_disc_is_not_cropped(pixels):
    assert preprocess_image(pixels, Preprocessing(16, crop_borders=True))[1].box == (0, 0, 96, 64)


def test_uncropped_odir_images_match_cropped_ones(real_data):
    paths = [path for path in list_images(real_data / "full-size") if not path.name.startswith("ISIC")]
    assert paths
    for path in paths:
        pair = (path, real_data / "odir" / "preprocessed_images" / path.name)
        assert (
            compute_mean_error(*(preprocess_image(source, Preprocessing(128, crop_borders=True))[0] for source in pair))
            < 3
        )


@pytest.mark.parametrize("size", [28, 40])
def test_packed_images_equal_their_files(tmp_path, size):
    gray = create_gradient(28, 28)[..., :1]
    Image.fromarray(gray[..., 0]).save(tmp_path / "a.png")
    from_array, from_file = (
        preprocess_image(gray, Preprocessing(size)),
        preprocess_image(tmp_path / "a.png", Preprocessing(size)),
    )
    np.testing.assert_array_equal(from_array[0], from_file[0])
    assert from_array[1] == from_file[1]


@pytest.mark.parametrize("crop_borders", [False, True])
@pytest.mark.parametrize("pixels", [create_gradient(901, 603), create_fundus(1001, 703, 330)])
def test_documented_script_gives_identical_pixels(tmp_path, pixels, crop_borders):
    page = (Path(__file__).parents[2] / "docs" / "images.md").read_text(encoding="utf-8")
    script = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], script)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    expected, _ = preprocess_image(tmp_path / "a.jpg", Preprocessing(96, crop_borders))
    np.testing.assert_array_equal(script["preprocess_image"](tmp_path / "a.jpg", 96, crop_borders), expected)


def test_decoding_imports_no_heavy_library():
    code = "import sys, lesionkit.data.io.masks, lesionkit.data.splitting.duplicates; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "scipy", "pydicom", "pillow_heif", "filelock"} & set(loaded)


def test_map_in_threads_preserves_order_with_bounded_prefetch():
    items = iter(range(1000))
    results = map_in_threads(lambda item: 2 * item, items)
    assert [next(results) for _ in range(100)] == list(range(0, 200, 2))
    assert next(items) < 150


def test_list_images_skips_ignored_names_and_is_case_insensitive(tmp_path):
    expected = ["a/b.JPG", "a/z/1.png", "a b/c.Tiff", "d.dcm"]
    ignored = [
        "a/._b.jpg",
        ".DS_Store",
        "Thumbs.db",
        "__MACOSX/a/b.jpg",
        "a/.ipynb_checkpoints/b.jpg",
        "b_superpixels.png",
    ]
    for name in [*ignored, *expected, "notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / name for name in expected]
    with pytest.raises(LesionkitError, match="absent"):
        list_images(tmp_path / "absent")


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need elevated privileges")
def test_list_images_follows_symlinks_without_cycles(tmp_path):
    for name in ("data/real/a.jpg", "external/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    data = tmp_path / "data"
    for link, target in {"alias": data / "real", "linked": tmp_path / "external", "real/up": tmp_path}.items():
        (data / link).symlink_to(target)
    (data / "self").symlink_to(data / "self")
    assert list_images(data) == [data / "linked/b.jpg", data / "real/a.jpg"]
