"""The CPU time that one core takes to encode an image. V4.1's encoder has its real size and random weights.

python tests/benchmarks/encoders.py
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from haloq.native import CpuBackend
from haloq.worker.files.gguf import open_gguf
from haloq.worker.files.layouts.vision import companion_path, read_vision
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.models.families import load_encoder
from haloq.worker.tools.synthetic.vision import write_synthetic_vision
from support.vision import noise_image, prompt_of, real_vision_headers, smolvlm


def measure(name, model, vision, detail):
    _, [image] = prompt_of(Frontend(model, vision=vision), noise_image(0, 640, 480), detail=detail)
    encoder, frames = load_encoder(read_vision(open_gguf(vision)), CpuBackend(1)), list(image.draw())
    began = time.process_time()
    tokens = sum(span.rows for span in encoder.encode(frames, lambda: None))
    print(f"{name}, 640 x 480, detail {detail}: {tokens} tokens, {time.process_time() - began:.1f} CPU-s")


if __name__ == "__main__":
    measure("SmolVLM-256M", smolvlm(), companion_path(smolvlm()), "low")
    model, header = real_vision_headers()
    with tempfile.TemporaryDirectory() as folder:
        layout = read_vision(open_gguf(header, header_only=True))
        measure("V4.1", model, write_synthetic_vision(Path(folder) / "vision.gguf", layout), "auto")
