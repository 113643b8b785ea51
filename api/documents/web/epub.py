"""A book is a list of web pages."""

import posixpath
from collections.abc import Iterator
from urllib.parse import unquote

from haloq.api.documents.content import Piece, Reading, encrypted
from haloq.api.documents.encodings import find_encoding
from haloq.api.documents.office.package import Package, attribute
from haloq.api.documents.web.page import read_html


def read_epub(data: bytes, reading: Reading) -> Iterator[Piece]:
    book = Package(data)
    index_name = attribute(book.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    index = book.xml(index_name)
    files = {
        item.get("id"): posixpath.normpath(
            posixpath.join(posixpath.dirname(index_name), unquote(item.get("href", "")))
        )
        for item in index.iter("{*}item")
    }
    chapters = dict.fromkeys(files[item.get("idref")] for item in index.iter("{*}itemref"))
    if "META-INF/encryption.xml" in book.names:  # which may cover only fonts
        locked = book.xml("META-INF/encryption.xml").iter("{*}CipherReference")
        if any(unquote(attribute(entry, "URI")) in chapters for entry in locked):
            raise encrypted("book")
    sheets = {name: book.read(name).decode(errors="replace") for name in book.names if name.endswith(".css")}
    for name in chapters:
        markup = book.read(name)
        text = markup.decode(find_encoding(markup).name)
        linked = (css for sheet, css in sheets.items() if posixpath.basename(sheet) in text[:4096])
        yield from read_html(text, "\n".join(linked))
