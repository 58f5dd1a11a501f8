"""From a file's bytes to a square of the picture that a viewer shows. The bytes decide the format.

Little is decoded that the square does not need: a JPEG is scaled down while it is decoded, decoding stops
below the square, and only the square is resampled.
"""

import contextlib
import io
import math
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from paceline.data.image.jpeg_png_segments import PNG_SIGNATURE, Jpeg, scan_jpeg, strip_png

MAX_PIXELS = 120_000_000

_TOO_LARGE = f"the picture has over {MAX_PIXELS:,} pixels; scale it down"
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_CHECKED_BY_OPENING = ("PNG", "WEBP")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""What each EXIF orientation asks of a viewer."""

_Box = tuple[float, float, float, float]


class BadPicture(Exception):
    """Its message is the reason that a bad record gives."""


class Crop(NamedTuple):
    """A square of `size`, out of the picture with its short side resized to `short_side`."""

    short_side: int
    size: int
    across: float
    down: float
    """Where it lies, each from 0 to 1."""
    is_whole: bool = False
    """Whether the whole picture is squeezed into it instead."""

    def box(self, width: float, height: float) -> _Box:
        if self.is_whole:
            return 0, 0, width, height
        side = min(width, height) * self.size / self.short_side
        left, top = max(width - side, 0) * self.across, max(height - side, 0) * self.down
        return left, top, min(left + side, width), min(top + side, height)


def check_picture(data: bytes) -> None:
    """Raise BadPicture for all the damage that can be found cheaply. Rare formats are decoded to find it."""
    if jpeg := scan_jpeg(data):
        _check_size(jpeg.width, jpeg.height)
        return
    try:
        image = _open(data)
        if image.format not in _CHECKED_BY_OPENING:
            image.draft(None, (1, 1))
            image.load()
    except Exception as error:  # Pillow's parsers raise errors of every class.
        raise _explain(error) from None


def crop_picture(data: bytes, crop: Crop, mode: str) -> Image.Image:
    """`mode` is "RGB" or "L"."""
    try:
        jpeg = scan_jpeg(data)
        image, box = _decode_jpeg(data, jpeg, crop) if jpeg else _decode_any(data, crop)
        square = image.resize((crop.size, crop.size), Image.Resampling.BILINEAR, box)
    except Exception as error:
        raise _explain(error) from None
    return square if square.mode == mode else square.convert(mode)


def whole_picture(data: bytes, mode: str) -> Image.Image:
    try:
        return _decode_any(data, Crop(MAX_PIXELS, 1, 0, 0))[0].convert(mode)
    except Exception as error:
        raise _explain(error) from None


def crop_decoded(image: Image.Image, crop: Crop, mode: str) -> Image.Image:
    return image.convert(mode).resize(
        (crop.size, crop.size), Image.Resampling.BILINEAR, crop.box(*image.size)
    )


def _explain(error: Exception) -> BadPicture:
    if isinstance(error, BadPicture):
        return error
    if isinstance(error, Image.DecompressionBombError):
        return BadPicture(_TOO_LARGE)
    if isinstance(error, UnidentifiedImageError):
        return BadPicture("it is not a picture in a known format, or its header is damaged")
    return BadPicture(f"the picture is cut short or damaged ({error})")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadPicture(_TOO_LARGE)


def _decode_jpeg(data: bytes, jpeg: Jpeg, crop: Crop) -> tuple[Image.Image, _Box]:
    _check_size(jpeg.width, jpeg.height)
    scale = next((s for s in (8, 4, 2) if min(jpeg.width, jpeg.height) >= s * crop.short_side), 1)
    width, height = jpeg.width / scale, jpeg.height / scale
    turn = _turn_of(jpeg.exif)
    rows = jpeg.height
    if turn is None:
        _, top, _, bottom = box = crop.box(width, height)
        # The decoder is told that the picture ends just past the last row that resampling looks at.
        rows = min(math.ceil(bottom + (bottom - top) / crop.size + 2) * scale, rows)
        data = b"".join((data[: jpeg.height_at], rows.to_bytes(2), data[jpeg.height_at + 2 :]))
    size = math.ceil(width), math.ceil(rows / scale)
    image = Image.frombytes(jpeg.mode, size, data, "jpeg", jpeg.mode, "", scale, 0)
    if turn is None:
        return image, box
    image = image.transpose(turn)
    return image, crop.box(*image.size)


def _decode_any(data: bytes, crop: Crop) -> tuple[Image.Image, _Box]:
    opened = _open(data)
    opened.draft(None, (crop.short_side, crop.short_side))
    opened.load()  # This turns a TIFF by itself.
    image = _as_shown(opened)
    if (turn := _turn_of(opened.info.get("exif", b""))) is not None:
        image = image.transpose(turn)
    return image, crop.box(*image.size)


def _open(data: bytes) -> Image.Image:
    if data[4:11] in (b"ftyphei", b"ftyphev"):
        raise BadPicture("HEIC cannot be read; convert it to JPEG")
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    image = Image.open(io.BytesIO(strip_png(data) if data.startswith(PNG_SIGNATURE) else data), "r", formats)
    _check_size(*image.size)
    return image


def _turn_of(exif: bytes) -> Image.Transpose | None:
    if exif:
        with contextlib.suppress(Exception):  # Broken metadata leaves the picture as it lies.
            tags = Image.Exif()
            tags.load(exif)
            return _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
    return None


def _as_shown(image: Image.Image) -> Image.Image:
    """In 8 bits, grey or RGB, on white wherever it is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        return _narrow(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _narrow(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep greys, which turns nearly all of them white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    brightest = float(values.max())
    if image.mode == "F":
        white = 1.0 if brightest <= 1 else max(brightest, 255.0)
    else:
        white = 65535.0 if brightest <= 65535 else 2.0**31
    if (clear := image.info.get("transparency")) is not None:
        values = np.where(values == clear, white, values)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
