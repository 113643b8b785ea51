"""Images as people save them give the clean image's pixels, and others an error that names the cause."""

import base64
import struct
import zlib

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image, ImageOps

from haloq.api.wire.errors import RequestError
from haloq.worker.frontend.images.files import MOST_FILE_BYTES, ImageFile
from support.vision import data_url, file_bytes, noise_image

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")

LOSSY = {"JPEG": {"quality": 95}, "HEIF": {"quality": 95}, "WEBP": {"quality": 95}}
FORMATS = {"PNG": {}, "GIF": {}, "BMP": {}, "TIFF": {}, **LOSSY}
QUARTERS = [[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (240, 240, 240)]]


def quarters():
    """No two turns or flips of it are alike."""
    return Image.fromarray(np.array(QUARTERS, np.uint8).repeat(32, axis=0).repeat(48, axis=1))


def decoded(data):
    file = ImageFile(data_url(data))
    image = file.pixels()
    assert (image.mode, image.size) == ("RGB", file.size)
    return np.asarray(image).astype(int)


def assert_close(found, expected, format="PNG"):
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    assert np.abs(found - expected).mean() <= (5 if format in LOSSY else 0)


def png_chunk(kind, content):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))


def png_of(width, height, depth=8, rows=b""):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("format", FORMATS)
def test_a_format_is_known_by_its_content(format):
    assert_close(decoded(file_bytes(quarters(), format, **FORMATS[format])), quarters(), format)


@pytest.mark.parametrize("format", ["PNG", "TIFF", *LOSSY])
def test_every_orientation_comes_out_upright(format):
    for orientation in range(1, 9):
        tagged = quarters()
        tagged.info["exif"] = exif_of(orientation)
        data = file_bytes(quarters(), format, exif=exif_of(orientation), **FORMATS[format])
        assert_close(decoded(data), ImageOps.exif_transpose(tagged), format)


def test_an_orientation_behind_the_pixels_of_a_png_counts():
    data = file_bytes(quarters())
    late = data[:-12] + png_chunk(b"eXIf", exif_of(6).removeprefix(b"Exif\0\0")) + data[-12:]
    assert_close(decoded(late), quarters().rotate(-90, expand=True))


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", exif_of(0), exif_of(9), exif_of(6)[:-9]])
def test_damaged_metadata_costs_no_image(exif):
    assert_close(decoded(file_bytes(quarters(), "JPEG", exif=exif, quality=95)), quarters(), "JPEG")


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("1", "TIFF"),
        ("L", "PNG"),
        ("L", "JPEG"),
        ("P", "PNG"),
        ("P", "BMP"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
    ],
)
def test_other_colour_modes_become_rgb(mode, format):
    stored = quarters().convert(mode)
    assert_close(decoded(file_bytes(stored, format, **FORMATS[format])), stored.convert("RGB"), format)


def test_deep_images_are_scaled_and_not_clipped():
    grey = np.arange(256).reshape(16, 16).repeat(9, axis=0)
    expected = np.stack([grey] * 3, axis=2)
    for values, format in [
        ((grey * 257).astype("<u2"), "PNG"),
        ((grey * 257).astype("<u2"), "TIFF"),
        ((grey * 257).astype(">u2"), "TIFF"),
        ((grey * 257).astype(np.int32), "TIFF"),
        ((grey / 255).astype(np.float32), "TIFF"),
        (grey.astype(np.float32), "TIFF"),
    ]:
        assert_close(decoded(file_bytes(Image.fromarray(values), format)), expected)
    colour = np.asarray(noise_image(0))
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in colour)
    assert_close(decoded(png_of(120, 90, 16, rows)), colour)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "TIFF"), ("RGBA", "WEBP"), ("RGBA", "HEIF")],
)
def test_transparency_lies_on_white(mode, format):
    alpha = np.array([[0, 64, 128, 255]], np.uint8).repeat(32, axis=0).repeat(32, axis=1)
    black = Image.new(mode, (128, 32))
    black.putalpha(Image.fromarray(alpha))
    assert_close(
        decoded(file_bytes(black, format, **FORMATS[format])), np.stack([255 - alpha] * 3, 2), format
    )


@pytest.mark.parametrize(
    ("mode", "format", "clear"),
    [("P", "GIF", 0), ("P", "PNG", 0), ("L", "PNG", 0), ("I;16", "PNG", 0), ("RGB", "PNG", (0, 0, 0))],
)
def test_a_transparent_colour_is_white(mode, format, clear):
    assert (decoded(file_bytes(Image.new(mode, (9, 7)), format, transparency=clear)) == 255).all()


@pytest.mark.parametrize("format", ["GIF", "PNG", "TIFF", "WEBP", "MPO"])
def test_of_several_frames_the_first_is_taken(format):
    more = [Image.new("RGB", quarters().size)]
    data = file_bytes(
        quarters(),
        format,
        save_all=True,
        append_images=more,
        quality=95 if format in ("WEBP", "MPO") else None,
    )
    assert_close(decoded(data), quarters(), "JPEG")


def test_base64_may_be_wrapped_unpadded_or_for_urls():
    data = file_bytes(noise_image(1))
    for header, encoded in [
        ("data:image/jpeg;base64", base64.encodebytes(data).replace(b"\n", b"\r\n")),
        ("DATA:;name=a.png;BASE64", base64.urlsafe_b64encode(data).rstrip(b"=")),
    ]:
        assert ImageFile(f"{header},{encoded.decode()}").digest == ImageFile(data_url(data)).digest


@pytest.mark.parametrize(
    ("make_url", "cause"),
    [
        (lambda: "https://example.invalid/a.png", "opens no path or URL"),
        (lambda: "photos/a.png", "opens no path or URL"),
        (lambda: "data:image/png,abc", "opens no path or URL"),
        (lambda: "data:image/png;base64,", "is empty"),
        (lambda: "data:image/png;base64,a*bc", "not valid base64"),
        (lambda: "data:image/png;base64,é", "not valid base64"),
        (lambda: data_url(b"<svg/>"), "not a PNG, JPEG, HEIC"),
        (lambda: data_url(file_bytes(quarters(), "PPM")), "not a PNG, JPEG, HEIC"),
        (lambda: data_url(png_of(8193, 8192)), "8,193 x 8,192 pixels.*67,108,864"),
        (lambda: data_url(png_of(12_000, 12_000)), "12,000 x 12,000 pixels"),
        (lambda: data_url(png_of(60_000, 60_000)), "too many pixels"),
        (lambda: data_url(png_of(1, 65_536)), "65,535 a side"),
        (lambda: data_url(bytes(MOST_FILE_BYTES + 1)), "limit of 32 MiB"),
    ],
)
def test_what_cannot_be_taken_is_refused_before_it_is_decoded(make_url, cause):
    with pytest.raises(RequestError, match=cause) as refused:
        ImageFile(make_url())
    assert refused.value.code == "invalid_image"


def test_the_error_of_a_broken_image_keeps_no_pixels():
    file = ImageFile(data_url(png_of(4000, 4000, rows=bytes(12_001 * 4000))[:-2000]))
    errors, before = [], psutil.Process().memory_info().rss
    for _ in range(8):
        with pytest.raises(RequestError, match="truncated") as refused:
            file.pixels()
        errors.append(refused.value)
    assert psutil.Process().memory_info().rss - before < 3 * 4 * 4000**2


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_gives_pixels_or_a_request_error(format):
    whole, random = file_bytes(noise_image(2, 64, 64), format), np.random.default_rng(0)
    for length in (5, 30, len(whole) // 2, len(whole) * 9 // 10):
        with pytest.raises(RequestError, match="broken"):
            decoded(whole[:length])
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[random.integers(min(len(whole), random.choice([200, 10**6])), size=3)] = random.integers(256)
        try:
            assert decoded(damaged.tobytes()).size
        except RequestError as error:
            assert error.code == "invalid_image"


@pytest.mark.parametrize(("orientation", "size"), [(1, (48, 64)), (6, (64, 48))])
def test_a_fax_with_oblong_pixels_gets_its_shape_on_paper(orientation, size):
    fax = file_bytes(quarters(), "TIFF", dpi=(196, 98), tiffinfo={ExifTags.Base.Orientation: orientation})
    assert decoded(fax).shape[1::-1] == size
