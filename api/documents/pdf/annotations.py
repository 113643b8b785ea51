"""What was added to a page: the values of a form, typed remarks, and strokes through text."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

import pypdfium2
from lxml import etree
from pypdfium2 import raw

from haloq.api.documents.content import Note
from haloq.api.documents.notation import COMMENTS, OBJECTS, tick
from haloq.api.documents.pdf.geometry import Box
from haloq.api.documents.pdf.phrases import Phrase

_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_SILENT = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_HIGHLIGHT, raw.FPDF_ANNOT_UNDERLINE)
_MARKINGS = Note("stamps, signatures or marks that were drawn on the page are left out")


def read_annotations(page: pypdfium2.PdfPage, quarters: int) -> Iterator[Phrase | Note | Box]:
    """A box is a stroke through text."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        try:
            if annotation and not raw.FPDFAnnot_GetFlags(annotation) & _UNSEEN:
                yield from _read(annotation, page.formenv, quarters)
        finally:
            raw.FPDFPage_CloseAnnot(annotation)


def xfa_values(document: pypdfium2.PdfDocument) -> Iterator[str]:
    """A dynamic form keeps its values as XML, and its pages are only placeholders."""
    size = ctypes.c_ulong()
    for index in range(raw.FPDF_GetXFAPacketCount(document)):
        raw.FPDF_GetXFAPacketContent(document, index, None, 0, size)
        packet = ctypes.create_string_buffer(size.value)
        raw.FPDF_GetXFAPacketContent(document, index, packet, size.value, size)
        if re.search(rb"<(\w+:)?datasets\b", packet.raw):
            root = etree.fromstring(packet.raw.strip(), etree.XMLParser(resolve_entities=False))
            for field in next(root.iter("{*}datasets"), root).iterfind("{*}data//*"):
                if value := (field.text or "").strip():
                    yield f"{etree.QName(field).localname}: {value}"


def _read(annotation: Any, form: Any, quarters: int) -> Iterator[Phrase | Note | Box]:
    kind, rectangle = raw.FPDFAnnot_GetSubtype(annotation), raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    box = Box.between(rectangle.left, rectangle.bottom, rectangle.right, rectangle.top).turned(quarters)
    remark = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
        text = _value(annotation, form) if kind == raw.FPDF_ANNOT_WIDGET else remark or None
        if text is None:
            yield _MARKINGS
        elif text.strip():
            yield Phrase.in_box(" ".join(text.split()), box)
        return
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        corners = raw.FS_QUADPOINTSF()
        for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
            raw.FPDFAnnot_GetAttachmentPoints(annotation, index, corners)
            line = Box.between(corners.x1, corners.y1, corners.x2, corners.y3).turned(quarters)
            yield Box(line.left, line.bottom + line.height / 2, line.right, line.bottom + line.height / 2)
    elif kind == raw.FPDF_ANNOT_FILEATTACHMENT:
        yield OBJECTS
    elif kind not in (*_SILENT, raw.FPDF_ANNOT_TEXT):
        yield _MARKINGS
    if remark and kind != raw.FPDF_ANNOT_LINK:
        yield COMMENTS


def _value(widget: Any, form: Any) -> str | None:
    """None if it cannot be put in words."""
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget) if form else -1
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        state = _string(raw.FPDFAnnot_GetStringValue, widget, b"AS")
        return tick(state != "Off" if state else bool(raw.FPDFAnnot_IsChecked(form, widget)))
    if kind == raw.FPDF_FORMFIELD_SIGNATURE:
        return None if raw.FPDFAnnot_HasKey(widget, b"V") else ""
    if kind < 0:  # its form was lost when files were merged
        state = _string(raw.FPDFAnnot_GetStringValue, widget, b"AS")
        return tick(state != "Off") if state else _string(raw.FPDFAnnot_GetStringValue, widget, b"V")
    options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
    chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at)]
    labels = ", ".join(_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen)
    return labels or _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)


def _string(getter: Any, *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(max(2, getter(*arguments, None, 0)))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", "replace")
