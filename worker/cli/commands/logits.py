"""`haloq logits`."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from haloq.api.wire.errors import HaloqError
from haloq.worker.cli.option_groups import with_option_groups
from haloq.worker.cli.options import EngineOptions
from haloq.worker.settings import EngineSettings

if TYPE_CHECKING:
    from haloq.worker.layers.image import Image

app = typer.Typer()

_LARGEST_INPUT_BYTES = 64 * 2**20


@app.command()
@with_option_groups
def logits(
    source: Annotated[
        Path, typer.Argument(metavar="INPUT.json", help="A list of token ids, or a chat request.")
    ],
    engine: EngineOptions,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE.npy", help="The file that gets one row for each token."),
    ],
) -> None:
    """Write the f32 logits at every position of a prompt."""
    from haloq.worker.cli.output import check_output

    request = _read(source)
    check_output(str(output), [str(source)])
    settings = engine.settings()
    import numpy as np

    from haloq.worker.cli.output import whole_file
    from haloq.worker.engine.loading import open_engine

    tokens, images = (request, ()) if isinstance(request, list) else _render(request, settings)
    with open_engine(replace(settings, max_sequences=1)) as opened:
        blocks = opened.logits(tokens, images=images)
        first = next(blocks)  # a bad prompt is refused here, before the output is touched
        header = {
            "descr": "<f4",
            "fortran_order": False,
            "shape": (len(tokens), opened.model.layout.vocabulary),
        }
        try:
            with whole_file(str(output)) as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.write(first.tobytes())
                file.writelines(block.tobytes() for block in blocks)
        except OSError as error:
            raise HaloqError(f"{output} cannot be written: {error.strerror}") from None


def _read(source: Path) -> list[int] | dict[str, Any]:
    try:
        with source.open("rb") as file:
            data = file.read(_LARGEST_INPUT_BYTES + 1)
        if len(data) > _LARGEST_INPUT_BYTES:
            raise HaloqError(f"{source} is larger than the limit of {_LARGEST_INPUT_BYTES >> 20} MiB")
        request = json.loads(data)
    except OSError as error:
        raise HaloqError(f"{source} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise HaloqError(f"{source} is not JSON: {error}") from None
    are_ids = isinstance(request, list) and all(type(each) is int and 0 <= each < 2**31 for each in request)
    if are_ids or isinstance(request, dict):
        return request  # type: ignore[no-any-return]
    raise HaloqError(f"{source} must hold a list of token ids (whole numbers from 0), or a chat request")


def _render(request: dict[str, Any], settings: EngineSettings) -> tuple[list[int], tuple["Image", ...]]:
    """Takes a request's body, or a whole line of a batch."""
    from haloq.api.wire.bodies import CHAT_URL, COMPLETIONS_URL, parse_body
    from haloq.worker.frontend.frontend import Frontend

    body = request.get("body", request)
    url = COMPLETIONS_URL if isinstance(body, dict) and "prompt" in body else CHAT_URL
    frontend = Frontend(settings.model, settings.context, settings.vision)
    tokens, images = frontend.prompt_and_images(parse_body(url, body), int(time.time()))
    return tokens.tolist(), images
