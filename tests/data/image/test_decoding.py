"""Every sound file gives the picture that a viewer shows; every other gives a reason."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from paceline.data.image.decoding import BadPicture, Crop, check_picture, crop_picture
from tests.data.image.samples import saved, scene

SCENE = scene()
GREY = SCENE.convert("L")
CROP = Crop(short_side=24, size=16, across=0.25, down=0.75)


def shown(data, crop=CROP):
    check_picture(data)
    return np.asarray(crop_picture(data, crop, "RGB"), int)


def plainly(image):
    """`CROP` in two steps, with nothing left out."""
    return np.asarray(image.convert("RGB").resize((24, 32), Image.Resampling.BILINEAR), int)[12:28, 2:18]


def deep(dtype, white):
    return Image.fromarray((np.asarray(GREY) * (white / 255)).astype(dtype))


def png_chunk(name, body, damage=0):
    return struct.pack(">I4s", len(body), name) + body + (zlib.crc32(name + body) ^ damage).to_bytes(4)


def with_chunk(chunk):
    png = saved(SCENE)
    return png[:33] + chunk + png[33:]


def with_segment(marker, body):
    jpeg = saved(SCENE, "JPEG", quality=95)
    return jpeg[:2] + bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body + jpeg[2:]


SOUND = {
    "jpeg": (saved(SCENE, "JPEG", quality=95), SCENE),
    "progressive": (saved(SCENE, "JPEG", quality=95, progressive=True), SCENE),
    "jpeg with a trailer": (saved(SCENE, "JPEG", quality=95) + b"video" * 100, SCENE),
    "jpeg in rgb": (saved(SCENE, "JPEG", quality=95, keep_rgb=True), SCENE),
    "cmyk": (saved(SCENE.convert("CMYK"), "JPEG", quality=95), SCENE),
    "cmyk, broken profile": (saved(SCENE.convert("CMYK"), "JPEG", quality=95, icc_profile=b"x" * 200), SCENE),
    "grey jpeg": (saved(GREY, "JPEG", quality=95), GREY),
    "grey png": (saved(GREY), GREY),
    "palette": (saved(SCENE.quantize(256)), SCENE),
    "1 bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "16 bits": (saved(deep(np.uint16, 65535)), GREY),
    "32 bits": (saved(deep(np.int32, 2**31 - 1), "TIFF"), GREY),
    "floats": (saved(deep(np.float32, 1), "TIFF"), GREY),
    "opaque alpha": (saved(SCENE.convert("RGBA")), SCENE),
    **{name: (saved(SCENE, name, quality=95), SCENE) for name in ("WEBP", "BMP", "GIF", "PPM")},
    "broken exif": (with_segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7fjunk"), SCENE),
    "broken profile": (with_segment(0xE2, b"ICC_PROFILE\0"), SCENE),
    "broken jfif": (with_segment(0xE0, b"JFIF\0"), SCENE),
    "png text with a wrong checksum": (with_chunk(png_chunk(b"tEXt", b"a\0b", damage=1)), SCENE),
    "png text that unpacks hugely": (
        with_chunk(png_chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(1 << 22)))),
        SCENE,
    ),
}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_file_gives_its_picture(name):
    data, expected = SOUND[name]
    assert np.abs(shown(data) - plainly(expected)).mean() < 2


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    assert (shown(saved(Image.new(mode, (30, 30)), **options)) == 255).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(SCENE if orientation < 5 else scene(160, 120), format, exif=exif)
    assert np.abs(shown(data) - plainly(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))).mean() < 3


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("short_side", [12, 25, 50, 101, 300])
def test_stopping_below_the_crop_changes_only_rounding(options, short_side):
    noise = np.random.default_rng(0).integers(0, 256, (333, 101, 3), np.uint8)
    data = saved(Image.fromarray(noise), "JPEG", **options)
    whole = Image.open(io.BytesIO(data))
    _, (_, _, width, height) = whole.draft("RGB", (short_side, short_side))
    for down in np.linspace(0, 1, 23):
        crop = Crop(short_side, 10, 1, down)
        expected = whole.resize((10, 10), Image.Resampling.BILINEAR, crop.box(width, height))
        assert np.abs(shown(data, crop) - np.asarray(expected)).max() <= 1


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (3000, 2)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_any_shape_fills_the_square(size, format):
    assert np.abs(shown(saved(Image.new("RGB", size, (90, 90, 90)), format)) - 90).max() <= 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"])
def test_a_file_that_is_cut_anywhere_is_found_before_decoding(format):
    data = saved(SCENE, format)
    for length in (0, 3, 20, 170, len(data) // 2, len(data) - 20):
        with pytest.raises(BadPicture, match=r"cut short|damaged"):
            check_picture(data[:length])


def test_a_thumbnail_does_not_hide_that_a_jpeg_is_cut():
    data = with_segment(0xE1, b"Exif\0\0" + saved(scene(8, 8), "JPEG"))
    with pytest.raises(BadPicture, match="cut short"):
        check_picture(data[:-200])


def test_a_flipped_bit_in_a_png_is_found_before_decoding():
    data = bytearray(saved(SCENE))
    data[len(data) // 2] ^= 1
    with pytest.raises(BadPicture, match="checksum"):
        check_picture(bytes(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    png, jpeg = saved(SCENE), saved(SCENE, "JPEG")
    frame = jpeg.index(b"\xff\xc0") + 5
    for data in (
        png[:8] + png_chunk(b"IHDR", struct.pack(">II", side, side) + png[24:29]) + png[33:],
        jpeg[:frame] + struct.pack(">HH", side, side) + jpeg[frame + 4 :],
    ):
        with pytest.raises(BadPicture, match="over 120,000,000 pixels"):
            check_picture(data)


def test_a_16_bit_grey_that_is_marked_transparent_is_white():
    grey = Image.fromarray(np.full((8, 8), 128 * 257, np.uint16))
    for clear, shown in ((128 * 257, 255), (0, 128)):
        assert crop_picture(saved(grey, transparency=clear), Crop(8, 8, 0, 0), "L").getextrema() == (
            shown,
            shown,
        )


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = saved(first, format, save_all=True, append_images=[second])
    assert crop_picture(data, Crop(8, 8, 0, 0), "RGB").tobytes() == first.tobytes()
