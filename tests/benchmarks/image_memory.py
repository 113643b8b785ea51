"""The time and peak memory of decoding the largest image of each kind, beside what the plan allows.

python tests/benchmarks/image_memory.py [KIND...]
"""

import base64
import io
import multiprocessing
import re
import sys
import time
from pathlib import Path

from PIL import Image

from haloq.worker.frontend.images.files import MOST_COSTLY_PIXELS, MOST_PIXELS, ImageFile
from haloq.worker.layers.vision.decoder import DRAWING_BYTES

_QUICK_HEIC = {"enc_params": {"preset": "ultrafast"}, "tile_size": 512}
KINDS = {
    "jpeg": (MOST_PIXELS, "RGB", "JPEG", {}),
    "jpeg-progressive": (MOST_PIXELS, "RGB", "JPEG", {"progressive": True, "subsampling": 0}),
    "jpeg-progressive-cmyk": (MOST_COSTLY_PIXELS, "CMYK", "JPEG", {"progressive": True}),
    "png-alpha": (MOST_PIXELS, "RGBA", "PNG", {"compress_level": 1}),
    "png-16-bit": (MOST_PIXELS, "I;16", "PNG", {"compress_level": 1}),
    "tiff-one-strip": (
        MOST_COSTLY_PIXELS,
        "RGBA",
        "TIFF",
        {"compression": "tiff_deflate", "strip_size": 2**30},
    ),
    "webp-alpha": (MOST_COSTLY_PIXELS, "RGBA", "WEBP", {"method": 0}),
    "heic": (MOST_PIXELS, "RGB", "HEIF", _QUICK_HEIC),
}


def largest_file(kind):
    """Stored on its side, so that it must be turned too."""
    pixels, mode, format, options = KINDS[kind]
    size = (8192, pixels // 8192)
    exif = Image.Exif()
    exif[0x112] = 6
    Image.new(mode, size, 100).save(file := io.BytesIO(), format, exif=exif.tobytes(), **options)
    return "data:;base64," + base64.b64encode(file.getvalue()).decode()


def measure(url):
    def status_bytes(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    file = ImageFile(url)
    before, began = status_bytes("VmRSS"), time.process_time()
    file.pixels()
    return time.process_time() - began, status_bytes("VmHWM") - before


if __name__ == "__main__":
    print(f"The plan allows {DRAWING_BYTES >> 20} MiB.")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in sys.argv[1:] or KINDS:
            seconds, nbytes = pool.apply(measure, [pool.apply(largest_file, [kind])])
            print(f"{kind:<24}{seconds:6.1f} CPU-s{nbytes >> 20:6} MiB", flush=True)
