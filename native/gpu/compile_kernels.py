"""Builds the kernels for one target with the pinned clang of the `ziglang` package. CMake runs this."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).resolve().parent
_COMMON = (
    *("-nogpuinc", "-nogpulib", "-nostdinc", "-std=c++20", "-O3", "-Wall", "-Werror"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fuse-cuid=none"),
)
_VERSION = "-mcode-object-version=5"
_HIP = (
    *("-x", "hip", "--offload-arch=gfx1151", "--offload-device-only", "--no-gpu-bundle-output"),
    *(_VERSION, f"-I{_HERE / 'targets/gfx1151'}"),
)
# PTX 8.0 is what NVIDIA's drivers have compiled since release 525. No toolkit is looked for.
_CUDA = (
    *("-x", "cuda", "--cuda-device-only", "--cuda-feature=+ptx80", "--cuda-path=/nonexistent"),
    *("-fcuda-short-ptr", f"-I{_HERE / 'targets/nvidia'}"),
)
# Clang 22 miscompiles kernels that have neither this nor `pin` (see targets/gfx1151/machine.h).
_WORK_AROUND = ("-mllvm", "-disable-machine-sink")


def compile_kernels(sources: Sequence[Path], output: Path, work_around: bool = True) -> None:
    """As one unit, so that the runtime finds one list of kernels. `sm_80.ptx` is for that NVIDIA target."""
    with tempfile.TemporaryDirectory() as folder:
        unit, assembly, code = (Path(folder) / f"kernels.{suffix}" for suffix in ("hip", "s", "o"))
        unit.write_text("".join(f'#include "{source}"\n' for source in sources))
        if output.suffix == ".ptx":
            _zig("clang", *_CUDA, f"--cuda-gpu-arch={output.stem}", *_COMMON, "-S", unit, "-o", output)
            return
        # In three steps: this clang cannot start its own linker.
        guard = _WORK_AROUND if work_around else ("-DHALOQ_WITHOUT_PIN",)
        _zig("clang", *_HIP, *_COMMON, *guard, "-S", unit, "-o", assembly)
        _zig("clang", "-target", "amdgcn-amd-amdhsa", "-mcpu=gfx1151", _VERSION, "-c", assembly, "-o", code)
        _zig("ld.lld", "-shared", "--no-undefined", code, "-o", output)


def _zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


if __name__ == "__main__":
    compile_kernels(sorted(_HERE.glob("kernels/*.hip")), Path(sys.argv[1]))
