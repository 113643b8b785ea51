import io
import os
import socket
import unicodedata
import zipfile
from contextlib import closing

import psutil
import pytest
from PIL import Image as Bitmaps

from haloq.api.documents import reader as reader_module
from haloq.api.documents.content import Image
from haloq.api.documents.reader import DocumentReader
from haloq.api.wire.errors import RequestError
from support.documents import (
    picture,
    write_docx,
    write_pdf,
    write_pdf_bomb,
    write_zip_bomb,
)
from support.office import docx_of, run

TEXT = "Größe der Käfige: 3 m.\n\nSchöne Grüße aus München"


@pytest.fixture
def read(reader, tmp_path):
    def parts(data, name="file"):
        (tmp_path / name).write_bytes(data)
        return reader.read(tmp_path / name).parts

    return parts


def refusal(reader, path):
    with pytest.raises(RequestError) as raised:
        reader.read(path)
    return raised.value


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(TEXT.encode(name) for name in ("cp1252", "mac_roman", "cp850")),
        TEXT.replace("\n", "\r\n").encode() + b"\r\n\x1a",
        TEXT.replace("\n", " \t\r").encode() + b"\0\0",
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=range(11),
)
def test_text_is_the_same_however_it_was_saved(read, data):
    assert read(data) == [TEXT]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "The café’s “best” price is £5 – or €6."),
        ("cp1252", "José Müller met François and Søren in São Paulo."),
        ("cp1252", "Nous avons déjà reçu la facture de cet été, et elle coûte très cher."),
        (
            "cp1250",
            "Zażółć gęślą jaźń. Wczoraj była piękna pogoda, więc poszliśmy nad rzekę łowić ryby. " * 3,
        ),
        ("cp1251", "Вчера была хорошая погода, и мы пошли на реку ловить рыбу. Потом вернулись домой. " * 3),
        ("cp932", "昨日は天気が良かったので、川へ釣りに行きました。それから家に帰りました。" * 3),
        ("gb18030", "昨天天气很好，所以我们去河边钓鱼。然后我们回到家里，一起吃了晚饭。" * 3),
    ],
    ids=range(7),
)
def test_a_legacy_code_page_is_guessed_and_the_result_says_so(reader, tmp_path, encoding, text):
    (path := tmp_path / "a.txt").write_bytes(text.encode(encoding))
    document = reader.read(path)
    assert document.parts == [text.strip()]
    assert "--encoding" in document.notes[0]


def test_a_given_encoding_is_only_for_text_that_is_not_unicode(tmp_path):
    with closing(DocumentReader("iso8859_2")) as reader:
        for encoding in ("iso8859_2", "utf-8", "utf-16"):
            (tmp_path / "a").write_bytes("Dvořák".encode(encoding))
            assert reader.read(tmp_path / "a").parts == ["Dvořák"]


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp", "bmp", "tiff"])
def test_an_image_is_known_by_content_and_passed_on_as_it_is(read, kind):
    picture("A").save(file := io.BytesIO(), kind)
    assert read(file.getvalue(), "wrong.txt") == [Image(file.getvalue(), f"image/{kind}")]


def test_every_page_of_a_fax_is_read_in_its_true_shape(reader, tmp_path):
    page = picture("A", size=(400, 300)).convert("1")
    page.save(tmp_path / "fax.tif", save_all=True, append_images=[page] * 2, dpi=(200, 100))
    images = reader.read(tmp_path / "fax.tif").parts[1::2]
    assert [(image.page, Bitmaps.open(io.BytesIO(image.data)).size) for image in images] == [
        (number, (200, 300)) for number in (1, 2, 3)
    ]


def test_nothing_that_a_file_links_to_is_fetched(reader):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a"
        link = f'<Relationship Id="a" Type="x/aFChunk" Target="{url}" TargetMode="External"/>'
        page = f'<html><link rel="stylesheet" href="{url}"><img src="{url}">Text'
        for data in (page.encode(), docx_of(f'<w:p>{run("Text")}</w:p><w:altChunk r:id="a"/>', links=link)):
            found = reader.read(data)
            assert found.text == "Text" and "left out" in found.notes[0]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_bad_file_fails_with_its_cause_and_the_next_is_read(reader, tmp_path):
    whole_pdf, whole_docx = write_pdf(tmp_path / "w.pdf", "Hi"), write_docx(tmp_path / "w.docx", "Hi")
    with zipfile.ZipFile(tmp_path / "files.zip", "w") as archive:
        archive.writestr("a.txt", "a")
    write_pdf(tmp_path / "locked.pdf", "Secret", password="word")
    write_pdf(tmp_path / "blank.pdf", "")
    write_zip_bomb(tmp_path / "bomb.docx")
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(11))
    with zipfile.ZipFile(tmp_path / "laughs.docx", "w") as archive:
        archive.writestr("word/document.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><a>&e11;</a>')
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "dangling").symlink_to("nowhere")
    written = {
        "empty.pdf": b"",
        "spaces.txt": b"\xef\xbb\xbf \r\n",
        "cut.pdf": whole_pdf.read_bytes()[:200],
        "cut.docx": whole_docx.read_bytes()[:2000],
        "login page.pdf": b"Please sign in",
        "locked.docx": b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
        "program": bytes(range(256)),
        "logs.gz": b"\x1f\x8b\x08",
        "mixed.txt": TEXT.encode() * 30_000 + b"\xe9 ",
    }
    for name, data in written.items():
        (tmp_path / name).write_bytes(data)
    expected = {
        "empty_file": ["empty.pdf", "spaces.txt", "blank.pdf"],
        "encrypted_file": ["locked.pdf", "locked.docx"],
        "unreadable_file": [
            "cut.pdf",
            "cut.docx",
            "login page.pdf",
            "mixed.txt",
            "pipe",
            "dangling",
            "laughs.docx",
        ],
        "unsupported_file": ["files.zip", "program", "logs.gz"],
        "file_too_large": ["bomb.docx"],
    }
    for code, names in expected.items():
        assert {name: refusal(reader, tmp_path / name).code for name in names} == dict.fromkeys(names, code)
    assert reader.read(whole_pdf).parts == ["Hi"]


def test_a_file_that_swells_the_parser_is_stopped_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "MAX_MEMORY_BYTES", 100 * 2**20)
    before = psutil.Process().children()
    with closing(DocumentReader()) as reader:
        assert "more than 100 MiB" in refusal(reader, write_pdf_bomb(tmp_path / "bomb.pdf", 300)).message
        assert reader.read(write_pdf(tmp_path / "a.pdf", "Hi")).parts == ["Hi"]
    assert set(psutil.Process().children()) <= set(before)


def test_a_file_that_occupies_the_parser_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "MAX_PAGE_CPU_SECONDS", 0.2)
    (tmp_path / "a.html").write_text("<b>a</b>" * 3_000_000)
    with closing(DocumentReader()) as reader:
        assert refusal(reader, tmp_path / "a.html").code == "file_too_large"
