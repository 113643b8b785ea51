"""Files of the kinds that people keep, written by libraries other than those that read them."""

import csv
import io
import zipfile
import zlib

import docx
from fpdf import FPDF
from PIL import Image, ImageDraw, ImageFont


def picture(word="", colour="white", size=(400, 300)):
    image = Image.new("RGB", size, colour)
    ImageDraw.Draw(image).text((20, size[1] // 3), word, "black", ImageFont.load_default(size[1] // 4))
    return image


def write_pdf(path, *pages, password=None):
    """A page is text, a picture that fills it, or a tuple of both."""
    pdf = FPDF()
    pdf.set_font("helvetica")
    for page in pages:
        pdf.add_page()
        for content in page if isinstance(page, tuple) else [page]:
            if isinstance(content, str):
                pdf.multi_cell(0, text=content)
            else:
                pdf.image(content, 0, 0, pdf.w, pdf.h)
    if password is not None:
        pdf.set_encryption("owner", password)
    pdf.output(str(path))
    return path


def write_docx(path, *paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.save(path)
    return path


def write_zip_bomb(path, mebibytes=200):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("word/document.xml", "w") as member,
    ):
        for _ in range(mebibytes):
            member.write(b" " * 2**20)
    return path


def write_pdf_bomb(path, mebibytes):
    """A page whose content is spaces, deflated twice."""
    inner = zlib.compressobj(1)
    once = b"".join(inner.compress(b" " * 2**20) for _ in range(mebibytes)) + inner.flush()
    twice = zlib.compress(once)
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R>>",
        b"<</Filter[/FlateDecode/FlateDecode]/Length %d>>stream\n%b\nendstream" % (len(twice), twice),
    ]
    return write_pdf_objects(path, objects)


def write_pdf_objects(path, objects):
    body = b"".join(b"%d 0 obj\n%b\nendobj\n" % pair for pair in enumerate(objects, start=1))
    path.write_bytes(b"%PDF-1.7\n" + body + b"trailer<</Root 1 0 R>>\n%%EOF\n")
    return path


def long_text(paragraphs):
    return "\n\n".join(
        f"Entry {number} of the log. The tide stood at {number * 7 % 23} feet, and the wind held."
        for number in range(paragraphs)
    )


def read_sheet(data):
    """The rows of a CSV, from its path or its bytes."""
    data = data if isinstance(data, bytes) else data.read_bytes()
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
