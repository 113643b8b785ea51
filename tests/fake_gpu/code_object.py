"""Reads a gfx1151 code object with LLVM's tools."""

import re
import shutil
import subprocess
from pathlib import Path

import yaml

from support.shared import skip_unless_ci


def llvm_tool(name):
    """Other versions print other opcodes and syntax."""
    if found := shutil.which(f"{name}-22"):
        return found
    return skip_unless_ci(f"{name}-22 is not on PATH: install llvm-22")


def _output(tool, *arguments):
    return subprocess.run([llvm_tool(tool), *arguments], check=True, capture_output=True, text=True).stdout


def metadata(path: Path):
    """Each kernel's resources and arguments, by its name."""
    notes = re.findall(r"^amdhsa\.kernels:.*?^\.\.\.", _output("llvm-readelf", "--notes", path), re.M | re.S)
    return {kernel[".name"]: kernel for note in notes for kernel in yaml.safe_load(note)["amdhsa.kernels"]}


def descriptors(path: Path, names):
    """The 64 bytes from which the hardware sets each kernel's waves up."""
    symbols = re.findall(r"^\s*\d+: (\w+) .* (\w+)\.kd$", _output("llvm-readelf", "--dyn-syms", path), re.M)
    image = path.read_bytes()  # the segment that holds them is at address and offset zero
    return {name: image[int(address, 16) :][:64] for address, name in symbols if name in names}


def undefined_symbols(path: Path):
    return re.findall(r"\bUND (\S+)", _output("llvm-readelf", "--dyn-syms", path))


def disassembly(path: Path):
    """For each kernel, the address and text of its instructions."""
    _, *parts = re.split(r"^[0-9a-f]{16} <(\w+)>:$", _output("llvm-objdump", "-d", path), flags=re.M)
    return {
        name: [(int(address, 16), text) for text, address in re.findall(r"^\t(.+?) *// (\w+):", body, re.M)]
        for name, body in zip(parts[::2], parts[1::2], strict=True)
    }
