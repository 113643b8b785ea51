import os
import shlex
import subprocess
import sys
from pathlib import Path

HALOQ = Path(sys.executable).with_name("haloq")


def peer_program(name, build="native"):
    if not os.environ.get("HALOQ_PEER"):
        sys.exit(f"Set HALOQ_PEER to a folder whose {build}/bin/ holds llama.cpp, built for this machine.")
    return Path(os.environ["HALOQ_PEER"], build, "bin", name)


def output_of(command, **options):
    command = [str(part) for part in command]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False, **options)
    if result.returncode:
        sys.exit(f"{shlex.join(command)} ended with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout
