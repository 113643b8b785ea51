"""The entry point. It words errors, and imports little, so that `run` can start its engine first."""

import gc
import signal
import sys
from pathlib import Path

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.config import read_settings_file
from haloq.worker.cli.terminal import drop_standard_output, say, secure_streams

EXIT_NOTHING_RAN = 2
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # with Python's 700, looking for cycles takes a tenth of the start


def main() -> None:
    # A shell starts background commands with SIGINT ignored, and `kill -INT` should stop those too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    secure_streams()
    try:
        try:
            _obey()
        except SystemExit:
            sys.stdout.flush()
            raise
    except HaloqError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        if sys.platform == "linux":
            raise
        _fail(f"this command needs Linux ({error.name} is missing): here haloq is installed as a client")
    except BrokenPipeError:
        drop_standard_output()  # its reader, such as `head`, has had enough
        sys.exit(1)
    except OSError as error:
        _fail(_describe(error))
    finally:
        gc.freeze()  # or the interpreter would search every module for cycles as it exits


def _obey() -> None:
    settings_file, worker = read_settings_file(), None
    if sys.argv[1:2] == ["run"] and "--help" not in sys.argv and sys.platform == "linux":
        # The engine's imports take as long as ours and the reading of the options, so they go side by side.
        from haloq.worker.service.local.local_worker import LocalWorker

        worker = LocalWorker()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from haloq.worker.cli.commands import all_commands

    # A settings file is checked against the options of all commands.
    command = all_commands(only="run" if worker and not settings_file else None)
    command(prog_name="haloq", default_map=settings_file.defaults(command), obj=worker)


def _describe(error: OSError) -> str:
    """A disk may be full, read-only or gone at any of the places where we write."""
    if error.filename:
        return f"cannot use {error.filename}: {error.strerror}"
    if isinstance(error, FileNotFoundError) and not Path().stat().st_nlink:
        return "the working folder no longer exists: change to another"
    return f"cannot write to standard output, or use a file: {error.strerror or error}"


def _fail(message: str) -> None:
    try:
        sys.stdout.flush()
    except OSError:
        drop_standard_output()
    say(f"haloq: {message}")
    sys.exit(EXIT_NOTHING_RAN)
