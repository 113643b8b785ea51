"""Small documents of each format, as bytes."""

import io
import zipfile
from datetime import UTC, datetime
from email.message import EmailMessage

import msgforge

_WORD = " ".join(
    f'xmlns:{prefix}="http://schemas.openxmlformats.org/{name}"'
    for prefix, name in [
        ("w", "wordprocessingml/2006/main"),
        ("r", "officeDocument/2006/relationships"),
        ("m", "officeDocument/2006/math"),
        ("mc", "markup-compatibility/2006"),
    ]
)
_OPEN = (
    " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{full}:1.0"'
        for name, full in {
            name: name for name in ("office", "text", "style", "table", "form", "presentation")
        }.items()
    )
    + ' xmlns:draw="urn:oasis:names:tc:opendocument:xmlns:drawing:1.0"'
)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def run(text, settings=""):
    return f'<w:r><w:rPr>{settings}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def docx_of(body, files=None, links="", **parts):
    """For what python-docx cannot write."""
    members = {
        f"word/{name}.xml": f"<w:{name} {_WORD}>{xml}</w:{name}>"
        for name, xml in {"document": f"<w:body>{body}</w:body>", **parts}.items()
    }
    index = f'<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">{links}</Relationships>'
    return zipped(members | {"word/_rels/document.xml.rels": index} | (files or {}))


def opendocument_of(kind, body, styles=""):
    content = (
        f"<office:document-content {_OPEN}><office:automatic-styles>{styles}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document-content>"
    )
    return zipped({"mimetype": f"application/vnd.oasis.opendocument.{kind}", "content.xml": content})


def epub_of(*chapters, css=""):
    numbers = range(len(chapters))
    items = "".join(f'<item id="c{at}" href="c%20{at}.xhtml"/>' for at in reversed(numbers))
    spine = "".join(f'<itemref idref="c{at}"/>' for at in numbers)
    head = '<head><title/><link rel="stylesheet" href="s.css"/></head>'
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container><rootfile full-path="b/book.opf"/></container>',
            "b/book.opf": f"<package><manifest>{items}</manifest><spine>{spine}</spine></package>",
            "b/s.css": css,
        }
        | {f"b/c {at}.xhtml": f"<html>{head}<body>{chapters[at]}</body></html>" for at in numbers}
    )


def mail_of(text, html=None, **attachments):
    mail = EmailMessage()
    mail["From"], mail["To"], mail["Subject"] = "Büro <office@example.org>", "yard@example.org", "Kündigung"
    mail.set_content(text, cte="base64")
    if html:
        mail.add_alternative(html, subtype="html", charset="cp1252", cte="quoted-printable")
    for name, data in attachments.items():
        mail.add_attachment(data, "application", "octet-stream", filename=name.replace("_", "."))
    return mail


def msg_of(text="", html="", **attachments):
    mail = msgforge.Message(
        "Kündigung",
        html,
        text,
        to=[("yard@example.org", "Yard")],
        sender=("office@example.org", "Büro"),
        sent=datetime(2026, 3, 2, 9, tzinfo=UTC),
    )
    for name, data in attachments.items():
        mail.attach_bytes(name.replace("_", "."), data)
    return mail.as_bytes()


def pdf_of(content, page=b"", catalog=b"", more=(), font=b"/BaseFont/Helvetica"):
    """One page, with the font /F. The objects in `more` are numbered from 6."""
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%b>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>%b>>"
        % page,
        stream(content),
        b"<</Type/Font/Subtype/Type1%b>>" % font,
        *more,
    ]
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % pair for pair in enumerate(objects, start=1))
    return b"%PDF-1.7\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF\n"


def stream(content):
    return b"<</Length %d>>stream\n%b\nendstream" % (len(content), content)


def typed(*items, size=10):
    """Each item is x, y and a text."""
    return b"".join(
        b"BT /F %g Tf %g %g Td (%b) Tj ET\n" % (size, x, y, text.encode()) for x, y, text in items
    )
