"""Builds the stand-in runtime and the files that stand in for the driver's. Builds are cached by content."""

import fcntl
import hashlib
import os
import subprocess
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from fake_gpu import translator
from haloq.native._gpu import GpuBackend
from haloq.worker.devices.opening import code_object_path

HERE = Path(__file__).resolve().parent
NATIVE = HERE.parents[1] / "native"
BUILDS = Path(os.environ.get("FAKE_GPU_BUILDS", HERE.parents[1] / "build/fake_gpu"))
PCI_ADDRESS = "0000:c5:00.0"
UUID = "GPU-00112233-4455-6677-8899-aabbccddeeff"

_COMMON = (
    *("-std=c++20", "-march=x86-64-v3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Werror"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fno-math-errno"),
)
_SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")
_AMD = ("-DSHIM_TARGET=Gfx1151", f"-I{NATIVE / 'gpu/targets/gfx1151'}")
_NVIDIA = ("-DSHIM_NVIDIA", f"-I{NATIVE / 'gpu/targets/nvidia'}")
# For each engine: its folder, its compiler options, and those that the kernels need besides.
_ENGINES = {
    "shim": ("shim", ("-O2",), _AMD),
    "asan": ("shim", ("-O1", "-g1", *_SANITIZERS), _AMD),
    "sm_80": ("shim", ("-O2",), ("-DSHIM_TARGET=Sm80", *_NVIDIA)),
    "sm_90a": ("shim", ("-O2", "-DFAKE_HOPPER"), ("-DSHIM_TARGET=Sm90", *_NVIDIA)),
    "machine": ("machine", ("-O2",), ("-ftree-vectorize",)),
}


def environment(engine, root: Path, memory_bytes=100 * 2**30):
    """The variables under which haloq finds a GPU. Its /sys and /dev are made in `root`."""
    write_driver_files(root, memory_bytes)
    variables = {"HALOQ_GPU_ROOT": str(root), "HALOQ_HIP_LIBRARY": str(library(engine))}
    if engine == "machine":
        variables["FAKE_GPU_PROGRAMS"] = str(programs(code_object_path()))
    if engine == "asan":
        # The C++ library must be there when ASan starts, or exceptions cannot be thrown.
        preload = " ".join(_compiler(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
        variables |= {"LD_PRELOAD": preload, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
    return variables


def nvidia_environment(root: Path, gpus=((89, 24 * 2**30),)):
    """The same for NVIDIA. Each GPU is a compute capability and its memory, which is 0 for a DGX Spark."""
    for folder in ("usr/lib", "dev", "tmp"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    (root / "nvidia-gpus").write_text("".join(f"{kind} {size} {size}\n" for kind, size in gpus))
    for index in range(len(gpus)):
        (root / f"dev/nvidia{index}").touch()
    for name, target in (("libcuda.so.1", library("sm_80")), ("libnvidia-ml.so.1", _nvml())):
        (root / "usr/lib" / name).unlink(missing_ok=True)
        (root / "usr/lib" / name).symlink_to(target)
    return {"HALOQ_GPU_ROOT": str(root)}


@cache
def _nvml():
    source, options = HERE / "nvml.cpp", ("-std=c++20", "-fPIC", "-shared", "-Wl,-soname,libnvidia-ml.so.1")
    return _built("libnvidia-ml.so", [source], options, lambda out: _compiler(*options, source, "-o", out))


def backend(engine, exact=False, code_object=None, stall_seconds=600, **options):
    """Straight on the stand-in, with no lock, check or probe."""
    code_object = code_object or code_object_path()
    if engine == "machine":
        os.environ["FAKE_GPU_PROGRAMS"] = str(programs(code_object))
    name, address = ("cuda", UUID) if engine.startswith("sm_") else ("hip", PCI_ADDRESS)
    options["hopper_code"] = engine == "sm_90a"
    return GpuBackend(
        name, str(library(engine)), code_object.read_bytes(), address, exact, stall_seconds, **options
    )


def write_driver_files(root: Path, memory_bytes, target=110501):
    gpu = (
        f"simd_count 80\ngfx_target_version {target}\ndrm_render_minor 128\nlocation_id {0xC500}\ndomain 0\n"
    )
    memory = {"gtt_total": memory_bytes, "gtt_used": 0, "vram_total": 2**29, "vram_used": 0}
    files = {
        "dev/kfd": "",
        "dev/dri/renderD128": "",
        "sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\ngfx_target_version 0\n",
        "sys/class/kfd/kfd/topology/nodes/1/properties": gpu,
        **{f"sys/class/drm/renderD128/device/mem_info_{name}": f"{size}\n" for name, size in memory.items()},
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@cache
def library(engine):
    folder, options, for_kernels = _ENGINES[engine]
    runtime, sources = sorted(HERE.glob("runtime/*.cpp")), sorted(HERE.glob(f"{folder}/*.cpp"))
    runtime_headers = [*HERE.glob("runtime/*.h"), *NATIVE.glob("formats/**/*.h"), NATIVE / "gpu/runtime.h"]
    headers = [*runtime_headers, *HERE.glob(f"{folder}/*.h")]
    headers += [NATIVE / "gpu/kernels.h", *NATIVE.glob("*.h")]
    if folder == "shim":
        sources += sorted(NATIVE.glob("gpu/kernels/*.hip"))
        headers += [*NATIVE.glob("gpu/kernels/*.h"), *NATIVE.glob("gpu/targets/**/*.h")]
    options = (*_COMMON, *options)

    def compile_one(source):
        own, needed = (options, runtime_headers) if source in runtime else ((*options, *for_kernels), headers)
        includes = (f"-I{path}" for path in (HERE, NATIVE, HERE / "shim"))
        command = (*includes, *own, "-c", "-x", "c++", source)
        key = [option.replace(str(NATIVE), "") for option in own]
        return _built(f"{source.stem}.o", [source, *needed], key, lambda out: _compiler(*command, "-o", out))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [*runtime, *sources]))
    link = (*options, "-shared", *objects)
    return _built(f"libamdhip64-{engine}.so", objects, options, lambda out: _compiler(*link, "-o", out))


@cache
def programs(code_object: Path):
    """The folder for FAKE_GPU_PROGRAMS. The stand-in finds a translation by the checksum of what it loads."""

    def translate(out):
        folder = out / str(zlib.crc32(code_object.read_bytes()))
        folder.mkdir(parents=True)
        translator.translate(code_object, folder)

    return _built("programs", [code_object, HERE / "translator.py", HERE / "code_object.py"], (), translate)


def _built(name, inputs, options, build):
    contents = (hashlib.sha256(path.read_bytes()).hexdigest() for path in inputs)
    digest = hashlib.sha256(repr((sorted(contents), options)).encode()).hexdigest()[:16]
    path = BUILDS / f"{digest}-{name}"
    if not path.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with (BUILDS / f"{name}.lock").open("w") as lock, tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                build(Path(folder) / name)
                (Path(folder) / name).rename(path)
    return path


def _compiler(*arguments):
    return subprocess.run(["g++", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
