import pytest

from haloq.api.documents.content import Image
from support.documents import picture, write_pdf
from support.office import docx_of, mail_of, msg_of, run
from support.vision import file_bytes

HEADERS = "From: Büro <office@example.org>\nTo: yard@example.org\nSubject: Kündigung\n\n"


@pytest.mark.parametrize("name", ["a.eml", "no suffix"])
def test_headers_and_the_shown_body_are_decoded(reader, name):
    plain = mail_of("Grüße").as_bytes()
    for data in (plain, plain.replace(b"base64", b"BASE64 ").replace(b"\n", b"\r\n")):
        assert reader.read(data, name).text == HEADERS + "Grüße"
    assert reader.read(mail_of("8065", "<s>80</s>65 €").as_bytes(), name).text == HEADERS + "~~80~~ 65 €"


@pytest.mark.parametrize("kind", ["eml", "msg"])
def test_attachments_are_read_or_named(reader, tmp_path, kind):
    attachments = {
        "bill_pdf": write_pdf(tmp_path / "a.pdf", "One", "Two").read_bytes(),
        "broken_pdf": b"%PDF-1.7",
        "terms_docx": docx_of(f"<w:p>{run('Terms')}{run('x', '<w:vanish/>')}</w:p>"),
        "photo_png": file_bytes(picture()),
    }
    found = reader.read(
        mail_of("See", **attachments).as_bytes() if kind == "eml" else msg_of("See", **attachments)
    )
    assert found.parts[0].endswith(
        "Subject: Kündigung\n\nSee\n\n[Attachment: bill.pdf]\n\n[Page 1]\n\nOne\n\n[Page 2]\n\nTwo\n\n"
        "[Attachment: broken.pdf]\n\n[Attachment: terms.docx]\n\nTerms\n\n[Attachment: photo.png]"
    )
    assert found.parts[1:] == [Image(attachments["photo_png"], "image/png")]
    assert found.notes == [
        "broken.pdf: left out: the PDF is damaged or incomplete",
        "terms.docx: hidden text is left out",
    ]
    assert str(found.place_at(found.text.index("Two"))) == "bill.pdf, page 2"


def test_an_outlook_mail_has_its_people_date_and_rich_body(reader):
    assert reader.read(msg_of(html="<p>10<sup>6</sup> Grüße</p>")).text == (
        ""
        "From: Büro <office@example.org>\n"
        "To: Yard <yard@example.org>\nDate: Mon, 02 Mar 2026 09:00:00 +0000\n"
        "Subject: Kündigung\n\n10^6 Grüße"
    )


def test_forwarded_mails_are_read_to_a_limit(reader):
    mail = mail_of("Level 7")
    for level in reversed(range(7)):
        inner, mail = mail, mail_of(f"Level {level}")
        mail.add_attachment(inner)
    found = reader.read(mail.as_bytes())
    assert "Level 5" in found.text and "Level 6" not in found.text
    assert found.notes[0].endswith("left out: files lie within files more than 5 deep")


def test_a_mail_that_is_cut_short_and_a_picture_in_the_body_are_noted(reader):
    assert "cut short" in reader.read(mail_of("See", a_txt=b"words " * 50).as_bytes()[:-99]).notes[0]
    mail = mail_of("Logo", '<p>Logo<img src="cid:logo">')
    mail.get_payload()[1].add_related(file_bytes(picture()), "image", "png", cid="<logo>")
    found = reader.read(mail.as_bytes())
    assert (found.parts, found.notes) == ([HEADERS + "Logo"], ["pictures are left out"])


@pytest.mark.parametrize(
    ("text", "encoding", "label"),
    [
        ("“Five” cost 5 €", "cp1252", "iso-8859-1"),
        ("Schöne Grüße", "utf-8", "iso-8859-1"),
        ("Schöne Grüße aus München", "cp1252", "unknown-8bit"),
        ("①請求書", "cp932", "shift_jis"),
        ("請求書", "iso2022_jp", "iso-2022-jp"),
        ("청구서", "cp949", "ks_c_5601-1987"),
    ],
)
def test_a_body_is_read_in_the_encoding_that_its_label_means(reader, text, encoding, label):
    mail = f"Content-Type: text/plain; charset={label}\n\n{text}".encode(encoding)
    assert reader.read(mail, "a.eml").text == text


def test_an_empty_page_gives_way_to_the_plain_body_and_an_empty_attachment_is_noted(reader):
    found = reader.read(mail_of("See", "<html> </html>", bill_pdf=b"").as_bytes())
    assert (found.text, found.notes) == (
        HEADERS + "See\n\n[Attachment: bill.pdf]",
        ["bill.pdf: the file is empty"],
    )


def test_addresses_that_break_the_rules_are_shown_as_written(reader):
    mail = "From: Berg, Ida <ida@>; (Büro\nTo: [all]\n\nGrüße"
    assert reader.read(mail.encode(), "a.eml").text == mail


def test_a_stray_nul_does_not_change_the_encoding_of_a_body(reader):
    mail = "Content-Type: text/plain; charset=utf-8\n\nSchöne Grüße aus Köln, für 12 €.\0\n"
    assert reader.read(mail.encode(), "a.eml").text == "Schöne Grüße aus Köln, für 12 €."
