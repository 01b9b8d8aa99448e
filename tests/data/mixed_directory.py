"""A directory that mixes images under any name with files that are not images."""

import shutil

from PIL import Image

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_JPEG_NAMES = ("arm/1.jpg", "back.JPG", "IMG_0001", "arm/lesion 12.03.2024", "scan.dat", "thumbnails/2.jpg")
_IGNORED_JPEG_NAMES = (
    *("._back.JPG", ".thumbnails/1.jpg", "a_superpixels.png", "IMG_0001.THM", "IMG_0001.NEF", "__MACOSX/arm/1.jpg"),
    *("@eaDir/back.JPG/SYNOPHOTO_THUMB_M.jpg", "@eaDir/back.JPG/SYNOPHOTO_THUMB_XL.jpg", "arm/@eaDir/1.jpg/thumb"),
    *("arm/@__thumb/s1001.jpg", "#recycle/deleted.jpg", "@Recycle/deleted.jpg", "$RECYCLE.BIN/deleted.jpg"),
)
_DAMAGED_FILES = {"empty.jpg": b"", "text.png": b"text", "truncated": b"\xff\xd8\xff\xe0", "IM1": bytes(128) + b"DICM"}
_OTHER_FILES = {
    "notes.txt": b"P1 left arm",
    "arm/table.csv": b"BMI,age,sex,site\n22,40,male,arm\n",
    "empty": b"",
    "video.mp4": b"\0\0\0\x18ftypmp42",
    "audio.wav": b"RIFF\x24\0\0\0WAVEfmt ",
    "Thumbs.db": b"\xd0\xcf\x11\xe0",
    "DICOMDIR": bytes(128) + b"DICM",
}
IMAGE_NAMES = (*_JPEG_NAMES, *(f"formats/{name}" for name in FORMATS), *_DAMAGED_FILES)
SKIPPED_NAMES = (*_IGNORED_JPEG_NAMES, *_OTHER_FILES)


def write_mixed_directory(directory, jpeg_path):
    for name in (*IMAGE_NAMES, *SKIPPED_NAMES):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    for name in (*_JPEG_NAMES, *_IGNORED_JPEG_NAMES):
        shutil.copy(jpeg_path, directory / name)
    for name, content in (_DAMAGED_FILES | _OTHER_FILES).items():
        (directory / name).write_bytes(content)
    with Image.open(jpeg_path) as image:
        for name in FORMATS:
            image.save(directory / "formats" / name, name)
    return directory
