"""Builds the gfx1151 code object with the pinned clang of the `ziglang` package. CMake runs this."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_VERSION = "-mcode-object-version=5"
_HIP = (
    *("-x", "hip", "--offload-arch=gfx1151", "--offload-device-only", "--no-gpu-bundle-output"),
    *("-nogpuinc", "-nogpulib", "-nostdinc", _VERSION, "-std=c++20", "-O3", "-Wall", "-Werror"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fuse-cuid=none", f"-I{_HERE / 'targets'}"),
)
# Clang 22 miscompiles kernels that have neither this nor `pin` (see targets/machine.h).
_WORK_AROUND = ("-mllvm", "-disable-machine-sink")


def compile_kernels(sources: Sequence[Path], output: Path, work_around: bool = True) -> None:
    """As one unit, so that the object has one list of kernels for the runtime to read."""
    guard = _WORK_AROUND if work_around else ("-DHALOQ_WITHOUT_PIN",)
    with tempfile.TemporaryDirectory() as folder:
        unit, assembly, code = (Path(folder) / f"kernels.{suffix}" for suffix in ("hip", "s", "o"))
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        # In three steps: this clang cannot start its own linker.
        _zig("clang", *_HIP, *guard, "-S", unit, "-o", assembly)
        _zig("clang", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1151", _VERSION, "-c", assembly, "-o", code)
        _zig("ld.lld", "-shared", "--no-undefined", code, "-o", output)


def _zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


if __name__ == "__main__":
    compile_kernels(sorted(_HERE.glob("kernels/*.hip")), Path(sys.argv[1]))
