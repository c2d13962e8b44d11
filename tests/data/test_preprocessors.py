"""Pictures with odd metadata, and large ones."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from sunformer import UserError
from sunformer.data.preprocessors import Preprocessor

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)


def read(path, side=8):
    return Preprocessor({}, side, side, 3).read(str(path)).reshape(3, side, side).transpose(1, 2, 0)


def encoded(kind, **options):
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("block", [b"not a TIFF header", b"II*\0\x08"])
def test_a_picture_with_unreadable_exif_is_taken_unturned(kind, block, tmp_path):
    # With a density in its header, Pillow does not try a JPEG's block while it opens the file.
    (tmp_path / "a").write_bytes(encoded(kind, exif=b"Exif\0\0" + block, dpi=(72, 72)))
    np.testing.assert_array_equal(read(tmp_path / "a"), Image.open(io.BytesIO(encoded(kind))))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damaged_pixels_still_stop_the_command(kind, tmp_path):
    (tmp_path / "a").write_bytes(encoded(kind, exif=b"Exif\0\0junk", dpi=(72, 72))[:-60])
    with pytest.raises(UserError, match="cannot be read as a picture"):
        read(tmp_path / "a")


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_is_turned_as_pillow_turns_it(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    (tmp_path / "a").write_bytes(file := encoded(kind, exif=exif))
    want = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    np.testing.assert_array_equal(read(tmp_path / "a"), want)


@pytest.mark.parametrize("mode", ["RGBA", "P"])
def test_a_picture_of_several_bands_is_on_white_throughout(mode, tmp_path):
    side, rng = 1100, np.random.default_rng(0)
    colours = rng.integers(0, 256, (256, 4), np.uint8)
    numbers = rng.integers(0, 256, (side, side), np.uint8)
    image = Image.fromarray(numbers)
    image.putpalette(colours.tobytes(), "RGBA")
    image.convert(mode).save(tmp_path / "a.png", compress_level=0)
    opacity = colours[:, 3:] / 255
    on_white = colours[:, :3] * opacity + 255 * (1 - opacity)
    np.testing.assert_allclose(read(tmp_path / "a.png", side), on_white[numbers], atol=1)


GROWTH = """
import re, sys
from pathlib import Path
from sunformer.data.preprocessors import Preprocessor

def kibibytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

before = kibibytes("VmRSS")
Preprocessor({}, 8, 8, 3).read(sys.argv[1])
print(1024 * (kibibytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_transparent_picture_is_held_only_twice(tmp_path):
    side = 4000
    Image.new("RGBA", (side, side), (9, 9, 9, 99)).save(tmp_path / "a.png", compress_level=1)
    growth = int(subprocess.check_output([sys.executable, "-c", GROWTH, tmp_path / "a.png"]))
    assert growth < 3 * 4 * side**2
