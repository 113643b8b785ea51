"""The file that gets the results. It appears only when it is whole."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from haloq.api.sources.layout import Layout
from haloq.api.sources.outputs import format_of, format_writer
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.results import Result
from haloq.worker.cli.terminal import say

STANDARD_OUTPUT = "-"


def is_stream(output: str) -> bool:
    """Such as a pipe or /dev/stdout, which must be written in place."""
    path = Path(output).absolute()
    is_descriptor = path.parent in (Path("/dev"), Path("/dev/fd"))
    return output == STANDARD_OUTPUT or is_descriptor or path.is_fifo() or path.is_char_device()


def check_output(output: str, sources: Sequence[str] = (), as_csv: bool = False) -> None:
    """Finds now what would otherwise fail after hours of work."""
    format_of(output, as_csv)
    if is_stream(output):
        return
    path = Path(output).resolve()
    if path.is_dir():
        raise HaloqError(f"--output {output} is a folder: name a file")
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in sources):
        raise HaloqError(f"--output {output} would overwrite the input: name another file")
    if _is_model(path):
        raise HaloqError(f"--output {output} would overwrite a GGUF model: name another file")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise HaloqError(f"cannot write {output}: the folder {path.parent} is missing or read-only")


def outlive_terminal(output: str) -> None:
    """Hours of work for a file must not end with a window, or with a dropped SSH link."""
    if sys.platform != "win32" and not is_stream(output):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _is_model(path: Path) -> bool:
    """By content, which also finds an image encoder and every part of a split model."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


@contextmanager
def result_writer(output: str, layout: Layout, as_csv: bool = False) -> Iterator[Callable[[Result], None]]:
    """Until the block ends without an error, the lines so far are in FILE.partial."""
    models: dict[str, str] = {}  # by fingerprint
    with whole_file(output) as file, ExitStack() as stack:
        with _worded(output):
            write = stack.enter_context(format_writer(file, layout, format_of(output, as_csv)))

        def put(result: Result) -> None:
            if result.body:
                models.setdefault(result.body["system_fingerprint"], result.body["model"])
            with _worded(output):
                write(result)
                file.flush()

        yield put
        with _worded(output):
            stack.close()
            file.flush()
    if len(models) > 1:
        named = ", ".join(f"{model} ({fingerprint})" for fingerprint, model in models.items())
        say(f"warning: the answers are from {len(models)} different models or builds: {named}")


@contextmanager
def whole_file(output: str) -> Iterator[BinaryIO]:
    """An earlier file of that name stays until the block has ended well."""
    if output == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        return
    if is_stream(output):
        with _worded(output):
            stream = Path(output).open("ab")  # noqa: SIM115
        with _closing(stream):
            yield stream
        return
    path = Path(output).resolve()
    partial = path.with_name(path.name + ".partial")
    with _worded(output):
        file = _claim(partial, output)
    with _closing(file):
        try:
            yield file
            with _worded(output):
                file.flush()
                os.fsync(file.fileno())
                if not _has_name(file, partial):
                    raise HaloqError(f"cannot write {output}: {partial} was removed. Run this again")
                if sys.platform == "win32":
                    file.close()  # an open file cannot be renamed there
                partial.replace(path)
        except BaseException:
            with suppress(OSError, ValueError):
                if _has_name(file, partial) and not partial.stat().st_size:
                    partial.unlink()
            raise


def _claim(partial: Path, output: str) -> BinaryIO:
    """Two commands that wrote one file would each end well, and leave a mix."""
    file = open(partial, "wb", opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC, 0o666))  # noqa: SIM115
    is_taken = False
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (ImportError, OSError) as error:
        is_taken = isinstance(error, BlockingIOError)  # or else the system, or this disk, has no such locks
    if is_taken or not _has_name(file, partial):
        file.close()
        raise HaloqError(f"another haloq is writing {output}: wait for it, or name another file")
    if os.fstat(file.fileno()).st_size:
        file.truncate()
    return file


def _has_name(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


@contextmanager
def _closing(file: BinaryIO) -> Iterator[None]:
    """Each line was flushed. Closing can only fail again as a write did, and must not hide that error."""
    try:
        yield
    finally:
        with suppress(OSError):
            file.close()


@contextmanager
def _worded(output: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise HaloqError(f"cannot write {output}: {error.strerror}") from None
