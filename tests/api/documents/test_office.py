"""The samples are the like of the documents made here, saved by LibreOffice 7.4."""

import datetime
import io
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from openpyxl.cell.rich_text import CellRichText, InlineFont, TextBlock
from openpyxl.formatting.rule import FormulaRule

from haloq.api.documents.content import Image
from haloq.api.wire.errors import RequestError
from support.documents import picture
from support.office import docx_of, opendocument_of, run, saved
from support.vision import file_bytes

SAMPLES = Path(__file__).with_name("samples")
RAISED = '<w:vertAlign w:val="superscript"/>'


def field(settings):
    return (
        f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{settings}</w:ffData></w:fldChar></w:r>'
        '<w:r><w:instrText>FORM</w:instrText></w:r><w:r><w:fldChar w:fldCharType="end"/></w:r>'
    )


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (run("10") + run("6", RAISED) + run(" cells"), "10^6 cells"),
        (run("10") + run("-", RAISED) + run("12", RAISED + "<w:b/>"), "10^(-12)"),
        (run("10") + run("6", '<w:rStyle w:val="Derived"/>') + run("5"), "10^(6)5"),
        (run("10") + run("6", '<w:position w:val="8"/>'), "10^6"),
        (
            run("10") + run("6", '<w:position w:val="3"/>') + run(" nudged", '<w:position w:val="3"/>'),
            "10^6 nudged",
        ),
        (
            run("1") + run("st", RAISED) + run(" CO") + run("2", '<w:vertAlign w:val="subscript"/>'),
            "1st CO_2",
        ),
        (run("60", "<w:strike/>") + run("30 or ") + run("7", "<w:dstrike/>"), "~~60~~ 30 or ~~7~~"),
        (run("60", '<w:strike w:val="0"/><w:vanish w:val="false"/>'), "60"),
        (run("thirty") + run("ninety", '<w:rStyle w:val="Secret"/>'), "thirty"),
        (run("5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"), "5 μg"),
        (
            '<w:r><w:sym w:font="Wingdings" w:char="F0FE"/><w:sym w:font="Wingdings 2" w:char="00A3"/></w:r>',
            "[x][ ]",
        ),
        ('<w:r><w:t>a</w:t><w:sym w:font="Wingdings 3" w:char="F061"/><w:noBreakHyphen/></w:r>', "a\ufffd-"),
        (field('<w:checkBox><w:default w:val="1"/></w:checkBox>'), "[x]"),
        (field('<w:checkBox><w:default w:val="1"/><w:checked w:val="0"/></w:checkBox>'), "[ ]"),
        (
            field(
                '<w:ddList><w:result w:val="1"/><w:listEntry w:val="a"/><w:listEntry w:val="b"/></w:ddList>'
            ),
            "b",
        ),
        (f"<w:del>{run('ten')}</w:del><w:ins>{run('nine')}</w:ins>", "nine"),
        (run("a_b * [c] | #1 &lt;d&gt;", "<w:b/>"), "a_b * [c] | #1 <d>"),
        (
            "<m:oMath><m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>4</m:t></m:r></m:den></m:f></m:oMath>",
            r"$\frac{1}{4}$",
        ),
    ],
    ids=lambda value: value if len(value) < 25 else "",
)
def test_word_text_keeps_the_meaning_of_its_looks(reader, runs, text):
    styles = (
        f'<w:style w:styleId="Base"><w:rPr>{RAISED}</w:rPr></w:style>'
        '<w:style w:styleId="Derived"><w:basedOn w:val="Base"/></w:style>'
        '<w:style w:styleId="Secret"><w:rPr><w:vanish/></w:rPr></w:style>'
    )
    assert reader.read(docx_of(f"<w:p>{runs}</w:p>", styles=styles)).text == text


def test_docx_keeps_headings_numbers_merged_cells_and_its_header(reader):
    document = docx.Document()
    document.add_heading("Stock", 2)
    table = document.add_table(2, 3)
    for row, texts in zip(table.rows, [("item", "count", "net"), ("Total", "", "4")], strict=True):
        for cell, text in zip(row.cells, texts, strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(1, 1))
    for text in ("Order", "Pay"):
        paragraph = document.add_paragraph(text, style="List Number")
    document.add_comment(paragraph.runs[0], "Really?")
    document.sections[0].header.paragraphs[0].text = "Harbour office"
    found = reader.read(saved(document))
    assert (
        found.text
        == "## Stock\n\n| item | count | net |\n| Total |  | 4 |\n\n1. Order\n2. Pay\n\nHarbour office"
    )
    assert found.notes == ["comments are left out"]


def test_docx_reads_text_boxes_footnotes_and_embedded_pages(reader):
    box = f"<w:pict><w:txbxContent><w:p>{run('Boxed')}</w:p></w:txbxContent></w:pict>"
    body = f'<w:p>{run("Pay")}<w:r><w:footnoteReference w:id="2"/>{box}</w:r></w:p><w:altChunk r:id="a"/>'
    data = docx_of(
        body,
        {"word/part.html": "<p>The hull is <s>sound</s> cracked"},
        '<Relationship Id="a" Type="x/aFChunk" Target="part.html"/>',
        footnotes=f'<w:footnote w:id="2"><w:p>{run("m")}{run("2", RAISED)}</w:p></w:footnote>',
    )
    assert (
        reader.read(data).text
        == "Pay [footnote 1]\n\nBoxed\n\nThe hull is ~~sound~~ cracked\n\n[footnote 1] m^2"
    )


def test_a_docx_of_pictures_is_a_scan_and_other_pictures_are_noted(reader):
    scan, document = file_bytes(picture("SCAN")), docx.Document()
    document.add_picture(io.BytesIO(scan))
    found = reader.read(saved(document))
    assert (found.parts, found.notes) == ([Image(scan, "image/png", 1)], [])
    document.add_paragraph("Figure 1")
    assert reader.read(saved(document)).notes == ["pictures are left out"]


@pytest.mark.parametrize(("first", "text"), [("\uf0fe", "[x] a\n\n[ ] b"), ("\uf0a7", "- a\n\n- b")])
def test_bullets_that_are_boxes_are_shown_if_one_is_ticked(reader, first, text):
    numbering = "".join(
        f'<w:abstractNum w:abstractNumId="{at}"><w:lvl w:ilvl="0"><w:numFmt w:val="bullet"/>'
        f'<w:lvlText w:val="{bullet}"/><w:rPr><w:rFonts w:ascii="Wingdings"/></w:rPr></w:lvl></w:abstractNum>'
        f'<w:num w:numId="{at}"><w:abstractNumId w:val="{at}"/></w:num>'
        for at, bullet in enumerate([first, "q"], start=1)
    )
    body = "".join(
        f'<w:p><w:pPr><w:numPr><w:numId w:val="{at}"/></w:numPr></w:pPr>{run(word)}</w:p>'
        for at, word in enumerate("ab", start=1)
    )
    assert reader.read(docx_of(body, numbering=numbering)).text == text


def test_white_words_are_noted_unless_they_have_a_ground(reader):
    for ground, notes in [("", 1), ('<w:shd w:fill="000000"/>', 0)]:
        white = run("a", '<w:color w:val="FFFFFF"/>' + ground)
        assert len(reader.read(docx_of(f"<w:p>{white}</w:p>")).notes) == notes


def test_a_tick_in_webdings_is_read_and_an_equation_in_a_field_is_noted(reader):
    ticked = '<w:r><w:rPr><w:rFonts w:ascii="Webdings"/></w:rPr><w:t>ac</w:t></w:r>'
    found = reader.read(docx_of(rf"<w:p>{ticked}<w:r><w:instrText>EQ \f(1,4)</w:instrText></w:r></w:p>"))
    assert found.text == "✓[ ]" and "written as fields" in found.notes[0]


def test_a_part_that_is_cut_short_fails_the_file(reader):
    with pytest.raises(RequestError, match="damaged"):
        reader.read(docx_of(f"<w:p>{run('Half')}</w:p><w:p>"))


def test_doc_marks_raised_and_struck_text_and_names_what_it_cannot_read(reader):
    found = reader.read(SAMPLES / "lease.doc")
    assert "The sample held 10^6 cells of H2O and 10^(-12) g, bold words and italic." in found.text
    assert "Due in ~~60~~ 30 days. Notice thirty. Double ~~77~~" in found.text
    assert "| Total |  | 50 | 60 |" in found.text and found.text.endswith("Harbour office\n\nFoot 7")
    assert "The claim is [ ] approved [x] rejected" in found.text
    assert [note.split()[0] for note in found.notes] == ["hidden", "pictures", "symbols,", "text", "comments"]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r"10{\super 6} and 10\super -3\nosupersub 5", "10^6 and 10^(-3)5"),
        (r"{\strike 60}30 {\v ninety }{\deleted ten }K\'e4se \u8364?", "~~60~~ 30 Käse €"),
        (r"5 {\f1 m}g {\f2 \'fe}", "5 μg [x]"),
        (
            r"{\field{\*\fldinst FORMCHECKBOX {\*\formfield{\fftype1\ffres25\ffdefres1}}}{\fldrslt}} Yes",
            "[x] Yes",
        ),
        (
            r"{\field{\*\fldinst FORMCHECKBOX {\*\formfield{\fftype1\ffres0\ffdefres1}}}{\fldrslt}} Yes",
            "[ ] Yes",
        ),
        (r'{\field{\*\fldinst SYMBOL 168 \\f "Wingdings"}{\fldrslt}} No', "[ ] No"),
        (r"10{\up4 6} CO{\dn 2}", "10^6 CO_2"),
        (r"{\header Office\par}Body", "Office\n\nBody"),
    ],
)
def test_rtf(reader, body, text):
    fonts = r"{\fonttbl{\f0 Arial;}{\f1\fnil Symbol;}{\f2\fnil\fcharset2 Wingdings;}}"
    data = rf"{{\rtf1\ansi{fonts}{body}\par}}".encode()
    assert reader.read(data).text == text
    with pytest.raises(RequestError, match="cut short"):
        reader.read(data[:-1])


def style(name, kind, settings):
    return (
        f'<style:style style:name="{name}" style:family="{kind}">'
        f"<style:{kind}-properties {settings}/></style:style>"
    )


def test_odt(reader):
    styles = (
        style("up", "text", 'style:text-position="super 58%"')
        + style("out", "text", 'style:text-line-through-type="single"')
        + style("gone", "text", 'text:display="none"')
    )
    spans = "".join(
        f'<text:span text:style-name="{name}">{text}</text:span>{tail}'
        for name, text, tail in [("up", "6", " in "), ("out", "60", "30"), ("gone", "90", " days ")]
    )
    body = (
        '<office:forms><form:form><form:checkbox form:id="c" form:current-state="checked"/>'
        "</form:form></office:forms>"
        f'<text:p>10{spans}<draw:control draw:control="c"/><office:annotation>'
        "<text:p>Hm</text:p></office:annotation>"
        "Yes</text:p>"
    )
    found = reader.read(opendocument_of("text", body, styles))
    assert found.text == "10^6 in ~~60~~ 30 days [x] Yes"
    assert found.notes == ["comments are left out", "hidden text is left out"]


def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Costs"
    sheet.append(["Item", "Secret", "Price", "Share", "Day"])
    sheet.append(["Rope", "x1", 1234.5, 0.25, datetime.date(2026, 3, 1)])
    for row in (["Gone", "x2", 9], ["Old", "x3", 60], ["Sum", None, "=SUM(C2:C4)"]):
        sheet.append(row)
    sheet["A6"] = CellRichText(["10", TextBlock(InlineFont(vertAlign="superscript"), "6")])
    sheet["C2"].number_format, sheet["D2"].number_format = '#,##0.00 "€"', "0%"
    sheet["C4"].font = openpyxl.styles.Font(strike=True)
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[3].hidden = True
    book.create_sheet("Hid")["A1"] = "secret"
    book["Hid"].sheet_state = "hidden"
    book.create_sheet("Empty")
    book.create_sheet("Last")["B2"] = "end"
    return saved(book)


@pytest.mark.parametrize("kind", ["xlsx", "xls"])
def test_sheets_keep_their_numbers_and_what_is_hidden_is_named(reader, kind):
    found = reader.read(workbook() if kind == "xlsx" else SAMPLES / "costs.xls")
    assert found.text.startswith(
        ""
        "[Sheet 1: Costs]\n\n"
        "| Item | Price | Share | Day |\n| Rope | 1,234.50 € | 25% | 2026-03-01 |\n| Old |"
    )
    assert (
        found.text.endswith("[Sheet 4: Last]\n\nend")
        and str(found.place_at(len(found.text) - 1)) == "sheet 4"
    )
    assert {
        'sheet 2: the hidden sheet "Hid" is left out',
        "sheet 1: hidden rows or columns are left out",
    } <= set(found.notes)
    assert "| ~~60~~ |" in found.text and "| 10^6 |" in found.text
    assert kind == "xls" or "| =SUM(C2:C4) |" in found.text


def test_a_struck_cell_keeps_its_format_and_a_white_one_is_noted(reader):
    book = openpyxl.Workbook()
    book.active.append([datetime.date(2026, 4, 1), 0.07, "unseen"])
    day, share, white = book.active[1]
    day.font = share.font = openpyxl.styles.Font(strike=True)
    share.number_format, white.font = "0%", openpyxl.styles.Font(color="FFFFFF")
    found = reader.read(saved(book))
    assert "| ~~2026-04-01~~ | ~~7%~~ |" in found.text and "white text" in found.notes[0]


def test_a_number_that_is_only_red_keeps_its_sign_and_what_a_sheet_does_not_show_is_noted(reader):
    book = openpyxl.Workbook()
    codes = ["0.00;[Red]0.00", '#,##0_ "€";[RED]#,##0\\ "€"', "0;[Red](0)", "0;[Red]-0", ";;;"]
    book.active.append([-50] * len(codes))
    for cell, code in zip(book.active[1], codes, strict=True):
        cell.number_format = code
    book.active.oddFooter.left.text = "Page &P of &N"
    found = reader.read(saved(book))
    assert found.text.endswith("| -50.00 | -50€ | (50) | -50 |")
    assert found.notes == ["sheet 1: hidden text is left out"]
    book.active.oddFooter.right.text = "Draft"
    assert "sheet 1: the header or footer for printing is left out" in reader.read(saved(book)).notes
    cells = "".join(
        f'<table:table-cell office:value-type="float" office:value="-0.4"><text:p>{shown}</text:p>'
        "</table:table-cell>"
        for shown in ("0.40", "(0.40)", "0.40-", "0")
    )
    body = f'<table:table table:name="A"><table:table-row>{cells}</table:table-row></table:table>'
    assert reader.read(opendocument_of("spreadsheet", body)).text.endswith("| -0.40 | (0.40) | 0.40- | 0 |")


def tasks():
    book = openpyxl.Workbook()
    plain, struck, headed, footed = book.active, *map(book.create_sheet, ("Struck", "Headed", "Footed"))
    for sheet in book:
        sheet.append([70, "done"])
    for sheet, font in ((plain, {"bold": True}), (struck, {"strike": True})):
        rule = FormulaRule(['$B1="done"'], font=openpyxl.styles.Font(**font))
        sheet.conditional_formatting.add("A1:A9", rule)
    plain.oddHeader.center.text, plain.oddFooter.center.text = "&A", "Page &P of &N"
    headed.oddHeader.left.text, footed.oddFooter.right.text = "In thousands", "Черновик &P"
    return saved(book)


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_a_conditional_strike_and_the_words_of_a_printed_margin_are_noted(reader, kind):
    assert reader.read(tasks() if kind == "xlsx" else SAMPLES / f"tasks.{kind}").notes == [
        "sheet 2: a conditional format may strike out cells, which are read as if it did not",
        "sheets 3-4: the header or footer for printing is left out",
    ]


def test_ods(reader):
    def row(*cells, settings=""):
        texts = "".join(f"<table:table-cell><text:p>{cell}</text:p></table:table-cell>" for cell in cells)
        return f"<table:table-row {settings}>{texts}</table:table-row>"

    collapsed = 'table:visibility="collapse"'
    body = (
        f'<table:table table:name="Hid" table:style-name="gone">{row("secret")}</table:table>'
        f'<table:table table:name="Costs"><table:table-column/><table:table-column {collapsed}/>'
        f"{row('Rope', 'x', '5')}{row('Gone', settings=collapsed)}</table:table>"
    )
    found = reader.read(opendocument_of("spreadsheet", body, style("gone", "table", 'table:display="false"')))
    assert found.text == "[Sheet 2: Costs]\n\n| Rope |  | 5 |"
    assert found.notes == [
        'sheet 1: the hidden sheet "Hid" is left out',
        "sheet 2: hidden rows or columns are left out",
    ]


def test_slides_keep_their_numbers(reader):
    deck = pptx.Presentation()
    first, hidden, pictured, last = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(4))
    first.shapes.title.text, hidden.shapes.title.text, last.shapes.title.text = "10", "Secret", "End"
    exponent = first.shapes.title.text_frame.paragraphs[0].add_run()
    exponent.text = "6"
    exponent.font._element.set("baseline", "30000")
    first.notes_slide.notes_text_frame.text = "Say this"
    hidden._element.set("show", "0")
    pictured.shapes.add_picture(io.BytesIO(file_bytes(picture())), 0, 0)
    found = reader.read(saved(deck))
    assert (
        found.text == "[Slide 1]\n\n## 10^6\n\nSpeaker's notes: Say this\n\n[Slide 3]\n\n[Slide 4]\n\n## End"
    )
    assert found.notes == ["slide 2: a hidden slide is left out", "slide 3: pictures are left out"]
    assert str(found.place_at(found.text.index("End"))) == "slide 4"


def test_a_slide_shows_its_ticked_bullets(reader):
    deck = pptx.Presentation()
    frame = deck.slides.add_slide(deck.slide_layouts[1]).placeholders[1].text_frame
    frame.text = "Done\nOpen"
    for paragraph, bullet in zip(frame.paragraphs, "☑☐", strict=True):
        settings = paragraph._p.get_or_add_pPr()
        settings.append(settings.makeelement(settings.tag.replace("pPr", "buChar"), char=bullet))
    assert reader.read(saved(deck)).text.endswith("- [x] Done\n- [ ] Open")


def test_odp(reader):
    page = (
        "<draw:page><draw:frame><draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame></draw:page>"
    )
    data = opendocument_of("presentation", page.format("One") + page.format("Two"))
    assert reader.read(data).text == "[Slide 1]\n\nOne\n\n[Slide 2]\n\nTwo"
