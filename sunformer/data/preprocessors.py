"""Image preprocessing by preprocessor_config.json: decode, resize, crop, patchify, normalize."""

import json
import re
import struct
import warnings
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
from PIL import ExifTags, Image

from sunformer.data.tokenizer_files import Files
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.json_settings import checked, require

SETTINGS = "preprocessor_config.json"
MAX_PIXELS = 1 << 27
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")  # none of them starts a program
VERSION = 1

_BAND_PIXELS = 1 << 20
_EXIF_TRANSPOSES = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# What each of Transformers' classes does unless it is told otherwise, where it differs from ViT's.
_DEFAULTS: dict[str, JsonObject] = {
    "ViT": {},
    "DeiT": {"resample": 3, "size": 256, "do_center_crop": True, "crop_size": 224},
}
_CLASS_KEYS = "image_processor_type", "feature_extractor_type"
_KNOWN_KEYS = {*_CLASS_KEYS, "processor_class", "do_convert_rgb", "data_format", "resample"}
_KNOWN_KEYS |= {"do_resize", "size", "default_to_square", "do_center_crop", "crop_size"}
_KNOWN_KEYS |= {"do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"}


class Preprocessor(Tokenizer):
    """An image processor, in place of a vision model's tokenizer. Its one token is [CLS]."""

    def __init__(self, settings: JsonObject, side: int, patch: int, channels: int) -> None:
        settings = _with_defaults(settings)
        self.size, self.special_ids, self.prefix, self.suffix = 1, {}, [], []
        self.side, self.patch, self.channels, self._settings = side, patch, channels, settings
        self._resizes = checked(settings, "do_resize", True)
        self._crops = checked(settings, "do_center_crop", False)
        self._size = self._sides("size")
        require("resample", settings.get("resample", 2), map(int, Image.Resampling))
        last = self._sides("crop_size") if self._crops else self._size
        if (self._crops or self._resizes) and last != (side, side):
            raise UserError(f"its pictures are not of the model's size, {side} × {side}")

        rescales, normalizes = (checked(settings, x, True) for x in ("do_rescale", "do_normalize"))
        factor = checked(settings, "rescale_factor", 1 / 255) if rescales else 1
        mean, std = map(self._by_channel, ("image_mean", "image_std")) if normalizes else (0, 1)
        if not np.all(std):
            raise UserError("image_std must not be 0")
        self._factor, self._shift = (np.asarray(x / std, np.float32) for x in (factor, -mean))

    def _sides(self, key: str) -> tuple[int, ...]:
        """Parses a size setting as (width, height), or as (shortest edge,)."""
        size = self._settings.get(key) or self.side
        if not isinstance(size, dict):
            is_square = key != "size" or checked(self._settings, "default_to_square", True)
            size = dict.fromkeys(("height", "width") if is_square else ("shortest_edge",), size)
        named = sorted((name for name, x in size.items() if x is not None), reverse=True)
        require(key, named, [["width", "height"], ["shortest_edge"]])
        return tuple(checked(size, name, 1) for name in named)

    def _by_channel(self, key: str) -> np.ndarray:
        """Expands a per-channel setting to a value for each element of a flattened patch."""
        given = self._settings.get(key, 0.5)
        values = given if isinstance(given, list) else [given]
        require(f"the length of {key}", len(values), {1, self.channels})
        numbers = [checked({key: x}, key, 0.5) for x in values]
        return np.resize(numbers, self.channels).repeat(self.patch**2)

    def read(self, path: str) -> np.ndarray:
        """Decodes, resizes and crops an image, and cuts it into patches in row-major order.

        Returns uint8 (patches, channels · patch · patch).
        """
        side, patch = self.side, self.patch
        image = _load_image(path, "RGB" if self.channels == 3 else "L")
        if self._resizes:
            size = self._size
            if len(size) == 1:
                size = tuple(int(size[0] * x / min(image.size)) for x in image.size)
            if size[0] * size[1] > MAX_PIXELS:
                raise UserError(f"{path} is too long and thin: {image.width} × {image.height}")
            image = image.resize((size[0], size[1]), self._settings.get("resample", 2))
        if self._crops:
            left, top = ((x - side) // 2 for x in image.size)
            image = image.crop((left, top, left + side, top + side))
        if image.size != (side, side):
            raise UserError(f"{path} is not {side} × {side}, and {SETTINGS} resizes nothing")
        grid = np.asarray(image).reshape(side // patch, patch, side // patch, patch, self.channels)
        return grid.transpose(0, 2, 4, 1, 3).reshape((side // patch) ** 2, -1)

    def normalized(self, images: np.ndarray) -> np.ndarray:
        """Rescales and normalizes a batch of uint8 patches from `read`.

        Returns float32 (B, 1 + patches, patch size). Position 0 is zeros, for the class token.
        """
        count, patches, size = images.shape
        out = np.zeros((count, patches + 1, size), np.float32)
        np.multiply(images, self._factor, out[:, 1:])
        out[:, 1:] += self._shift
        return out

    def encode(self, text: str) -> NoReturn:
        raise UserError("this model reads pictures, and no text")

    def decode(self, tokens: Sequence[int]) -> str:
        return ""

    def to_json(self) -> JsonObject:
        sizes = [self.side, self.patch, self.channels]
        return {"kind": "pictures", "version": VERSION, "settings": self._settings, "sizes": sizes}

    def files(self) -> Files:
        usual = {
            "size": self.side,
            **dict.fromkeys(("image_mean", "image_std"), [0.5] * self.channels),
        }
        if not self._settings:
            usual |= {"image_processor_type": "ViTImageProcessor"}
        return {SETTINGS: json.dumps(usual | self._settings, indent=2)}


def _with_defaults(settings: JsonObject) -> JsonObject:
    """Adds the image processor class's defaults, and refuses unsupported settings."""
    given = {key: x for key, x in settings.items() if x is not None and not key.startswith("_")}
    name = str(next(filter(None, map(given.get, _CLASS_KEYS)), "ViT"))
    family = re.sub("ImageProcessor.*|FeatureExtractor", "", name)
    require("the image processor", family, _DEFAULTS)
    if unknown := sorted(key for key in given.keys() - _KNOWN_KEYS if given[key] is not False):
        raise UserError(f"{unknown[0]} is not supported")
    return _DEFAULTS[family] | given


def _load_image(path: str, mode: str) -> Image.Image:
    """Reads an image as a viewer shows it: rotated by its EXIF orientation, and on white."""
    with warnings.catch_warnings(action="ignore"):
        image, transpose = _decode(path)
    if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
        raise UserError(f"{path} holds numbers of unknown range; save it in 8 or 16 unsigned bits")
    if image.mode != mode or image.has_transparency_data:
        image = _convert(image, mode)
    return image if transpose is None else image.transpose(transpose)


def _decode(path: str) -> tuple[Image.Image, Image.Transpose | None]:
    """Returns a file's pixels, and the transpose that its EXIF orientation asks for."""
    too_large = UserError(f"{path} has more than {MAX_PIXELS:,} pixels; make it smaller")
    try:
        with Image.open(path, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise too_large
            file.load()
            return file, _exif_transpose(file)
    except Image.DecompressionBombError:
        raise too_large from None
    except UserError:
        raise
    except Image.UnidentifiedImageError:
        kinds = ", ".join(FORMATS)
        raise UserError(f"{path} cannot be read as a picture: it is none of {kinds}") from None
    except (OSError, SyntaxError, ValueError) as error:  # what Pillow says of a bad file
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read as a picture: {cause}") from None


def _exif_transpose(file: Image.Image) -> Image.Transpose | None:
    """Reads the EXIF orientation. Like a viewer, it passes over a block that is damaged."""
    try:
        return _EXIF_TRANSPOSES.get(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (OSError, SyntaxError, TypeError, ValueError, struct.error):
        return None


def _convert(image: Image.Image, mode: str) -> Image.Image:
    """Converts an image to `mode` in bands of rows, since each step would copy the whole image."""
    out = Image.new(mode, image.size)
    rows = max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        out.paste(_on_white(band).convert(mode), (0, top))
    return out


def _on_white(image: Image.Image) -> Image.Image:
    """Returns an opaque image in 8 bits, which converts to RGB and to grey."""
    if image.mode.startswith("I"):  # grey in 16 bits, which `convert` would clip
        grey = np.asarray(image)
        is_clear = grey == image.info.get("transparency", -1)
        return Image.fromarray(np.where(is_clear, 255, grey >> 8).astype(np.uint8))
    if image.mode == "LAB":  # which converts to nothing else
        return image.convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
