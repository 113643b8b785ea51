"""A model repository on the Hugging Face hub. Its files go to the hub client's own cache."""

import io
import os
import re
import reprlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from haloq.worker.errors import ModelError
from haloq.worker.files.download import TIMEOUT_SECONDS, TRANSFER_ERRORS, Download, read_ranges, require_room
from haloq.worker.files.header import read_header

_HEADER_RANGE_BYTES = 2**20


class Repository:
    """All files come from one commit. Without a connection, that is the last one that was downloaded from."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        snapshots = self._folder / "snapshots"
        with self._clear_errors():
            try:
                info = HfApi().model_info(name, timeout=TIMEOUT_SECONDS)
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                raise
            except TRANSFER_ERRORS:
                if not (cached := sorted(snapshots.glob("*"), key=lambda path: path.stat().st_mtime)):
                    raise
                self._commit = cached[-1].name
                self.files = _files_under(cached[-1])
            else:
                self._commit = str(info.sha)
                self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def has_downloaded(self, file: str) -> bool:
        return isinstance(try_to_load_from_cache(self.name, file, revision=self._commit), str)

    def download_small(self, file: str) -> Path:
        with self._clear_errors():
            return Path(hf_hub_download(self.name, file, revision=self._commit))

    def download_weights(self, files: Sequence[str]) -> list[Path]:
        """Checks the disk's room for all of them first."""
        with self._clear_errors():
            downloads = [self._download_of(file) for file in files if not self.has_downloaded(file)]
            for download in downloads:
                download.remove_orphans()
            missing_bytes = sum(download.missing_bytes for download in downloads)
            require_room(self._folder, missing_bytes, f"hf:{self.name}", "HF_HOME")
            for download in downloads:
                download.finish()
                _link(self._path(download.name), download.blob)
        return [self._path(file) for file in files]

    def download_header(self, pieces: Sequence[str]) -> bytes:
        """Hangs up as soon as the GGUF header has arrived."""

        def chunks() -> Generator[bytes, None, None]:
            for piece in pieces:
                yield from read_ranges(self._url(piece), 0, _HEADER_RANGE_BYTES)

        with self._clear_errors(), closing(chunks()) as source:
            stream = _RecordedStream(source)
            header = read_header(stream, Path(f"hf:{self.name}/{pieces[0]}"))
        return stream.recording.getvalue()[: header.nbytes]

    def _url(self, file: str) -> str:
        return hf_hub_url(self.name, file, revision=self._commit)

    def _path(self, file: str) -> Path:
        return self._folder / "snapshots" / self._commit / file

    def _download_of(self, file: str) -> Download:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise ModelError(f"hf:{self.name} names the file {file!r}, which lies outside the repository.")
        facts = get_hf_file_metadata(self._url(file), timeout=TIMEOUT_SECONDS)
        if facts.size is None or not facts.etag or not re.fullmatch(r"[\w-]+", facts.etag):
            raise OSError(f"the server gives no size or no usable ETag for {file}")
        lock = self._folder.parent / ".locks" / self._folder.name / f"{facts.etag}.lock"
        return Download(self._url(file), file, facts.size, self._folder / "blobs" / facts.etag, lock)

    @contextmanager
    def _clear_errors(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(
                f"hf:{self.name} is gated. Accept its terms on the hub, and set HF_TOKEN."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(
                f"The hub has no repository {self.name}. Check the name, or set HF_TOKEN if it is private."
            ) from None
        except TRANSFER_ERRORS as error:
            reason = next(iter(str(error).strip().splitlines()), reprlib.repr(error)).rstrip(".")
            raise ModelError(
                f"Cannot download hf:{self.name}: {reason}. Check the name, the connection and the free "
                f"space under {constants.HF_HUB_CACHE}, then run the command again: "
                "it goes on where it stopped."
            ) from None


def _link(path: Path, blob: Path) -> None:
    """As the hub's client does, so that each finds what the other has downloaded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except FileExistsError:
        pass  # another process was quicker
    except OSError:  # exFAT has no links
        blob.replace(path)


def _files_under(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class _RecordedStream:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.recording = io.BytesIO()
        self._chunks = chunks

    def read(self, _: int) -> bytes:
        chunk = next(self._chunks, b"")
        self.recording.write(chunk)
        return chunk
