import io
import os
import unicodedata
import zipfile
from contextlib import closing

import docx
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
    write_docx_xml,
    write_pdf,
    write_pdf_bomb,
    write_pdf_objects,
    write_zip_bomb,
)

TEXT = "Größe der Käfige: 3 m.\n\nSchöne Grüße aus München"


@pytest.fixture(scope="module")
def reader():
    with closing(DocumentReader()) as reader:
        yield reader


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
        ("cp1252", "Déjà l'été à Noël, où ça coûte cher."),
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


def test_html_keeps_what_a_reader_sees(read):
    page = """<!DOCTYPE html><meta charset="koi8-r"><title>Порт</title><style>p {color: red}</style>
    <h2>Tides &amp; winds</h2><p>High <b>water</b>mark
       at six.<br>Low at noon.<script>alert("<p>")</script>
    <ul><li><p>one<li>two</ul><table><tr><th>a<th>b<th>c<tr><td>1<td><td><p>3</p></table>
    <pre>x
  y</pre><img alt="a buoy"><!-- unseen -->"""
    assert read(page.encode("koi8-r")) == [
        "Порт\n\n## Tides & winds\n\nHigh watermark at six.\nLow at noon.\n\n- one\n- two\n\n"
        "a | b | c\n1 |  | 3\n\nx\n  y\n\n[image: a buoy]"
    ]


def test_docx_keeps_its_order_headings_tables_and_header(reader, tmp_path):
    document = docx.Document()
    document.add_heading("Stock", 2)
    for row, texts in zip(document.add_table(2, 2).rows, [("item", "count"), ("rope", "4")], strict=True):
        row.cells[0].text, row.cells[1].text = texts
    document.add_paragraph("Order more", style="List Bullet")
    document.sections[0].header.paragraphs[0].text = "Harbour office"
    document.save(tmp_path / "no suffix")
    assert reader.read(tmp_path / "no suffix").parts == [
        "## Stock\n\nitem | count\nrope | 4\n\n- Order more\n\nHarbour office"
    ]


def test_docx_reads_as_if_changes_were_accepted_with_boxes_and_footnotes(reader, tmp_path):
    box = "<w:txbxContent><w:p><w:t>Boxed</w:t></w:p></w:txbxContent>"
    body = (
        "<w:sdt><w:p><w:t>Pay </w:t><w:del><w:t>ten</w:t></w:del><w:ins><w:t>nine</w:t></w:ins>"
        '<w:footnoteReference w:id="2"/></w:p></w:sdt>'
        f"<w:p><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback></w:p>"
    )
    notes = '<w:footnote w:id="2"><w:p><w:t>In euros</w:t></w:p></w:footnote>'
    path = write_docx_xml(tmp_path / "a.docx", body, footnotes=notes)
    assert reader.read(path).parts == ["Pay nine [footnote 2]\n\nBoxed\n\n[footnote 2] In euros"]


def test_a_docx_of_pictures_is_a_scan_and_other_pictures_are_noted(reader, tmp_path):
    picture("SCAN").save(tmp_path / "scan.png")
    document = docx.Document()
    document.add_picture(str(tmp_path / "scan.png"))
    document.save(tmp_path / "a.docx")
    assert reader.read(tmp_path / "a.docx").parts == [
        Image((tmp_path / "scan.png").read_bytes(), "image/png", 1)
    ]
    document.add_paragraph("Figure 1")
    document.save(tmp_path / "a.docx")
    assert reader.read(tmp_path / "a.docx").notes == ["pictures left out: 1"]


def test_a_pdf_gives_text_for_typed_pages_and_pictures_for_scans(reader, tmp_path):
    ocr = "Recognised words. " * 8
    pages = ["One", "", "Two", picture("A", "red"), (picture("B"), "Stamp 7"), (picture("C"), ocr)]
    typed, scan, stamped, recognised = reader.read(write_pdf(tmp_path / "a.pdf", *pages)).parts
    assert typed == "One\n\nTwo"
    assert (scan.page, stamped.page) == (4, 5)
    assert Bitmaps.open(io.BytesIO(scan.data)).getpixel((50, 50)) == pytest.approx((255, 0, 0), abs=4)
    assert recognised.split() == ocr.split()


def test_what_was_typed_into_a_pdf_form_is_read(reader, tmp_path):
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/AcroForm<</Fields[4 0 R]/DR<</Font<</F 5 0 R>>>>>>>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Annots[4 0 R]>>",
        b"<</Subtype/Widget/FT/Tx/T(port)/V(Bergen)/DA(/F 12 Tf 0 g)/F 4/Rect[10 10 150 40]>>",
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    assert reader.read(write_pdf_objects(tmp_path / "a.pdf", objects)).parts == ["Bergen"]


def test_a_pdf_that_opens_without_a_password_is_read(reader, tmp_path):
    assert reader.read(write_pdf(tmp_path / "a.pdf", "Open", password="")).parts == ["Open"]


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp", "bmp", "tiff"])
def test_an_image_is_known_by_content_and_passed_on_as_it_is(read, kind):
    picture("A").save(file := io.BytesIO(), kind)
    assert read(file.getvalue(), "wrong.txt") == [Image(file.getvalue(), f"image/{kind}")]


def test_every_page_of_a_tiff_is_read(reader, tmp_path):
    picture("A").convert("1").save(tmp_path / "fax.tif", save_all=True, append_images=[picture("B")] * 2)
    assert [part.page for part in reader.read(tmp_path / "fax.tif").parts] == [1, 2, 3]


def test_a_bad_file_fails_with_its_cause_and_the_next_is_read(reader, tmp_path):
    whole_pdf, whole_docx = write_pdf(tmp_path / "w.pdf", "Hi"), write_docx(tmp_path / "w.docx", "Hi")
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<a/>")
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
        "mixed.txt": TEXT.encode() + b"\xe9",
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
        "unsupported_file": ["book.xlsx", "program", "logs.gz"],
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
