"""`haloq read`."""

import json
import re
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from haloq.api.documents.content import Document, Image, PdfPages
from haloq.api.wire.errors import RequestError
from haloq.worker.cli.source_options import Encoding, Pdf
from haloq.worker.cli.terminal import say

app = typer.Typer()

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a document must not steer the terminal


@app.command()
def read(
    files: Annotated[list[Path], typer.Argument(help="Documents, mails or images.", metavar="FILE")],
    pdf: Pdf = None,
    encoding: Encoding = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each file.")] = False,
) -> None:
    """Print what the model will get of a file, and the notes on it. Needs no model."""
    from haloq.api.documents.encodings import check_encoding
    from haloq.api.documents.reader import DocumentReader

    if encoding:
        check_encoding(encoding)
    failed = False
    with closing(DocumentReader(encoding, pdf or PdfPages.TEXT)) as reader:
        for path in files:
            try:
                document, error = reader.read(path), None
            except RequestError as refusal:
                document, error, failed = Document(), {"code": refusal.code, "message": refusal.message}, True
                say(f"haloq: {path}: {refusal.message}")
            if as_json:
                print(json.dumps({"file": str(path), **_fields(document), "error": error}))
            elif not error:
                _print(document, f"==> {path} <==" if len(files) > 1 else "")
    raise typer.Exit(1 if failed else 0)


def _fields(document: Document) -> dict[str, Any]:
    parts = [
        {"image": part.media_type, "bytes": len(part.data)} if isinstance(part, Image) else {"text": part}
        for part in document.parts
    ]
    return {"parts": parts, "notes": document.notes}


def _print(document: Document, heading: str) -> None:
    parts = [f"<{part.media_type}>" if isinstance(part, Image) else part for part in document.parts]
    print(
        _CONTROLS.sub(lambda char: ascii(char[0])[1:-1], "\n".join(filter(None, [heading, *parts]))),
        flush=True,
    )
    for note in document.notes:
        say(f"note: {note}")
