"""Downloads that go on where they stopped. The hub's own client starts each attempt from the beginning."""

import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from haloq.worker.errors import ModelError
from haloq.worker.files.locks import taking_turns
from haloq.worker.files.progress import ProgressBar
from haloq.worker.units import format_size

TIMEOUT_SECONDS = 30
# The base class of the client's HTTP library, whichever that is.
TRANSFER_ERRORS = (errors.HTTPError, OSError)  # type: ignore[attr-defined]

_RANGE_BYTES = 2**30
# After each attempt in a row that brought nothing. A retry library counts calls, and here every byte that
# arrives starts the count again.
_RETRY_SECONDS = (0, 1, 2, 4, 8, 15, 30)
_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_log = logging.getLogger(__name__)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class Download(NamedTuple):
    """A file of the hub, and its place in the client's cache."""

    url: str
    name: str
    nbytes: int
    blob: Path  # named by the file's hash
    lock: Path  # which the hub's client takes as well

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.{self._name_digest}.incomplete")

    @property
    def missing_bytes(self) -> int:
        if self.blob.exists():
            return 0
        return max(self.nbytes - self.partial.stat().st_size, 0) if self.partial.exists() else self.nbytes

    def remove_orphans(self) -> None:
        """What the client's killed attempts left, and what we began of the file's earlier versions."""
        patterns = (f"{self.blob.name}*.incomplete", f"*.{self._name_digest}.incomplete")
        for orphan in {path for pattern in patterns for path in self.blob.parent.glob(pattern)}:
            with taking_turns(self.lock.with_stem(orphan.name.partition(".")[0]), f"downloads {self.name}"):
                if orphan != self.partial or self.blob.exists():
                    orphan.unlink(missing_ok=True)

    def finish(self) -> None:
        with taking_turns(self.lock, f"downloads {self.name}"):
            if self.blob.exists():
                return
            self.blob.parent.mkdir(parents=True, exist_ok=True)
            if not self._complete_partial():
                self.partial.unlink()
                raise ModelError(
                    f"The download of {self.name} does not match the hub's checksum, so it was deleted. "
                    "Run the command again."
                )
            self.partial.replace(self.blob)

    @property
    def _name_digest(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()[:16]

    def _complete_partial(self) -> bool:
        """Whether the result is the hub's file. Its ETag is a SHA-256, or for a small file Git's SHA-1."""
        etag = self.blob.name
        if not (is_hash := _HASH.fullmatch(etag)):
            _log.warning("The server gives no checksum for %s, so only its length is checked.", self.name)
        digest = hashlib.sha1(b"blob %d\0" % self.nbytes) if len(etag) == 40 else hashlib.sha256()
        with self.partial.open("a+b") as file:
            file.seek(0)
            held_bytes = self.partial.stat().st_size
            with ProgressBar(
                desc=f"Checking {self.name}", total=held_bytes, unit="B", hidden=not held_bytes
            ) as bar:
                while chunk := file.read(2**22):
                    digest.update(chunk)
                    bar.update(len(chunk))
            with (
                ProgressBar(desc=self.name, total=self.nbytes, initial=held_bytes, unit="B") as bar,
                closing(read_ranges(self.url, held_bytes, _RANGE_BYTES, self.nbytes)) as chunks,
            ):
                for chunk in chunks:
                    file.write(chunk)
                    digest.update(chunk)
                    bar.update(len(chunk))
            file.flush()
            os.fsync(file.fileno())
            return file.tell() == self.nbytes and (not is_hash or digest.hexdigest() == etag)


def require_room(folder: Path, nbytes: int, purpose: str, variable: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if nbytes > (free_bytes := shutil.disk_usage(folder).free):
        raise ModelError(
            f"{purpose} needs {format_size(nbytes, round_up=True)} more, but the disk of {folder} has only "
            f"{format_size(free_bytes)} free. Make room, or set {variable} to a folder on another disk."
        )


def read_ranges(
    url: str, start: int, range_bytes: int, end: int | None = None
) -> Generator[bytes, None, None]:
    """From `start` to the end, by ranges: the hub has refused plain requests for very large files."""
    delays = iter(_RETRY_SECONDS[:3])  # a server that has not answered yet gets less patience
    while end is None or start < end:
        last = start + range_bytes - 1 if end is None else min(start + range_bytes, end) - 1
        headers = build_hf_headers() | {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
            ) as response:
                if response.status_code == 416 and end is None:
                    return
                hf_raise_for_status(response)
                position, file_bytes = _extent(response, start)
                end, before = end or file_bytes, start
                for chunk in response.iter_bytes():
                    position += len(chunk)
                    if position > start:
                        yield chunk[start - position :]
                        start, delays = position, iter(_RETRY_SECONDS)
                if end is None:  # a whole file, whose length was not given
                    return
                if before == start < end:
                    raise OSError(f"the server sent nothing from byte {start:,} on")
        except TRANSFER_ERRORS as error:
            delay = next(delays, None)
            if delay is None or not _may_pass(error):
                raise
            if delay:  # one break that is mended at once is no news
                reason = next(iter(str(error).strip().splitlines()), type(error).__name__).partition("?")[0]
                _log.warning("The download has stalled: %s. Trying again in %d s.", reason.rstrip("."), delay)
            time.sleep(delay)


def _extent(response: Any, start: int) -> tuple[int, int | None]:
    """Where the body starts in the file, and the file's length. A mirror may ignore the range."""
    if response.status_code != 206:
        length = response.headers.get("Content-Length")
        return 0, None if length is None else int(length)
    match = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if not match or int(match[1]) > start:
        raise OSError("the server sent another range than was asked for")
    return int(match[1]), int(match[2])


def _may_pass(error: Exception) -> bool:
    response = getattr(error, "response", None)
    return response is None or response.status_code in (408, 429) or response.status_code >= 500
