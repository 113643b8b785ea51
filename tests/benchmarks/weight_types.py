"""Each weight type's product beside llama.cpp's, on one core: `python tests/benchmarks/weight_types.py`.

A step of 32 sequences gives a dense matrix 32 rows, and an expert about two. Times are the best of several,
in processor time, and include the rounding of the inputs. Needs $HALOQ_PEER.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from versus.programs import peer_program

from haloq.native import CpuBackend, Type
from haloq.worker.files.random_blocks import generator_for, random_values
from haloq.worker.files.tensor_types import FLOAT_TYPES, TENSOR_TYPES, WEIGHT_TYPES

WIDTH, OUTPUTS, ROWS = 4096, 2048, (32, 2)


def build_peer(folder):
    program, libraries = Path(folder) / "products", peer_program("llama-batched-bench").parent
    source, includes = (
        Path(__file__).parent / "versus/products.cpp",
        libraries.parents[1] / "src/ggml/include",
    )
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lggml-cpu", "-lggml-base"]
    subprocess.run(["c++", "-O1", f"-I{includes}", source, *linking, "-o", program], check=True)
    return program


def peer_seconds(program, name, data, rounds):
    command = [program, *map(str, (TENSOR_TYPES[name].id, WIDTH, OUTPUTS, rounds, *ROWS))]
    output = subprocess.run(command, input=data.tobytes(), capture_output=True, check=True).stdout
    return [float(line) for line in output.split()]


def own_seconds(backend, name, data, rows, rounds):
    weight = backend.allocate_arena(data.nbytes).view(Type[name], OUTPUTS, WIDTH)
    x, out = (backend.allocate(4 * rows * width).view(Type.F32, rows, width) for width in (WIDTH, OUTPUTS))
    backend.upload(weight, data)
    backend.upload(x, np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32))
    times = []
    for _ in range(rounds):
        started = time.process_time()
        backend.matmul(out, x, weight)
        times.append(time.process_time() - started)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "types", nargs="*", default=[name for name in WEIGHT_TYPES if name not in FLOAT_TYPES]
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--instruction-set", default=CpuBackend.instruction_sets()[0])
    options = parser.parse_args()
    backend = CpuBackend(1, False, options.instruction_set)
    print(f"{'ms':8}" + "".join(f"{f'{rows} rows':>10}{'llama.cpp':>10}{'ratio':>7}" for rows in ROWS))
    with tempfile.TemporaryDirectory() as folder:
        program = build_peer(folder)
        for name in options.types:
            data = np.concatenate(
                [*random_values(generator_for(0, name), name, WIDTH * OUTPUTS, WIDTH**-0.5)]
            )
            ours = [own_seconds(backend, name, data, rows, options.rounds) for rows in ROWS]
            pairs = zip(ours, peer_seconds(program, name, data, options.rounds), strict=True)
            print(f"{name:8}" + "".join(f"{1e3 * a:10.2f}{1e3 * b:10.2f}{b / a:7.2f}" for a, b in pairs))


if __name__ == "__main__":
    main()
