"""A model repository on the Hugging Face hub. Its files go to the hub client's own cache."""

import io
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from haloq.worker.errors import ModelError
from haloq.worker.files.header import read_header
from haloq.worker.files.progress import Progress

_TIMEOUT_SECONDS = 30
# The base class of the client's HTTP library, whichever that is.
_TRANSFER_ERRORS = (errors.HTTPError, OSError)  # type: ignore[attr-defined]


class Repository:
    """All files come from one commit. Without a connection, that is the last one that was downloaded from."""

    def __init__(self, name: str) -> None:
        self.name = name
        snapshots = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"
        with self._clear_errors():
            try:
                info = HfApi().model_info(name, timeout=_TIMEOUT_SECONDS)
            except (errors.RepositoryNotFoundError, errors.HFValidationError):
                raise
            except _TRANSFER_ERRORS:
                if not (cached := sorted(snapshots.glob("*"), key=lambda path: path.stat().st_mtime)):
                    raise
                self._commit = cached[-1].name
                self.files = _files_under(cached[-1])
            else:
                self._commit = str(info.sha)
                self.files = [sibling.rfilename for sibling in info.siblings or ()]

    def has_downloaded(self, file: str) -> bool:
        return isinstance(try_to_load_from_cache(self.name, file, revision=self._commit), str)

    def download(self, file: str, show_progress: bool = True) -> Path:
        with self._clear_errors():
            bar = Progress if show_progress else None
            return Path(hf_hub_download(self.name, file, revision=self._commit, tqdm_class=bar))

    def download_header(self, file: str) -> bytes:
        """Hangs up as soon as the GGUF header has arrived."""
        url = hf_hub_url(self.name, file, revision=self._commit)
        with (
            self._clear_errors(),
            get_session().stream(
                "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response,
        ):
            hf_raise_for_status(response)
            stream = _RecordedStream(response.iter_bytes(2**16))
            header = read_header(cast(BinaryIO, stream), Path(f"hf:{self.name}/{file}"))
        return stream.recording.getvalue()[: header.nbytes]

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
        except _TRANSFER_ERRORS as error:
            reason = next(iter(str(error).strip().splitlines()), reprlib.repr(error)).rstrip(".")
            raise ModelError(
                f"Cannot download hf:{self.name}: {reason}. Check the name, the connection and the free "
                f"space under {constants.HF_HUB_CACHE}, then run the command again."
            ) from None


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
