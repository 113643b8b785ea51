import io
import math
from contextlib import closing

import pytest
from fpdf import FPDF
from PIL import Image as Bitmaps

from haloq.api.documents.content import Image, PdfPages
from haloq.api.documents.reader import DocumentReader
from support.documents import picture, write_pdf
from support.office import pdf_of, stream, typed

PROSE = "words that fill a line of the column"
BOXES = b"50 699 9 9 re 50 683 9 9 re S "


def ring(x, y, radius):
    points = [
        (x + radius * math.cos(at * math.pi / 8), y + radius * math.sin(at * math.pi / 8)) for at in range(17)
    ]
    return b"%g %g m " % points[0] + b"".join(b"%g %g l " % point for point in points[1:])


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"BT /F 10 Tf 50 700 Td (10) Tj /F 7 Tf 4 Ts (-6) Tj /F 10 Tf 0 Ts ( g) Tj ET", "10^(-6) g"),
        (b"BT /F 10 Tf 50 700 Td (10) Tj 4 Ts (6) Tj 0 Ts ( CO) Tj /F 7 Tf -2 Ts (2) Tj ET", "10^6 CO_2"),
        (typed((50, 700, "6030 days")) + b"50 703 m 61 703 l S 50 698 m 90 698 l S", "~~60~~ 30 days"),
        (typed((50, 700, "part AB-"), (50, 688, "4471")), "part AB-\n4471"),
        (typed((50, 700, "No:"), (50, 686, "Order:"), (150, 685, "2"), (150, 702, "1")), "No: 1\nOrder: 2"),
        (
            typed((50, 700, "Name: ______ Age: ______"), (85, 701, "Ann"), (145, 701, "31")),
            "Name: ______ Ann Age: ______ 31",
        ),
        (
            typed((50, 700, "Text"), (150, 700, "Debit"), (250, 700, "Credit"))
            + typed((50, 686, "a"), (220, 686, "1.00"), (50, 672, "b"), (320, 672, "2.00")),
            "| Text | Debit | Credit |\n| a | 1.00 |  |\n| b |  | 2.00 |",
        ),
        (typed((50, 700, "12"), (66, 700, "34")) + b"64 690 m 64 720 l S", "12 | 34"),
        (
            typed((66, 700, "Yes"), (66, 684, "No"))
            + b"50 699 9 9 re 50 683 9 9 re S 51 687 m 54 684 l 58 691 l S",
            "[ ] Yes\n[x] No",
        ),
        (typed((50, 700, "Due 5")) + b"BT /F 30 Tf .7 .7 -.7 .7 40 660 Tm (DRAFT) Tj ET", "Due 5\n\nDRAFT"),
        (typed((50, 700, "Seen"), (50, 900, "Outside")) + b"3 Tr " + typed((50, 680, "Unseen")), "Seen"),
        (typed((50, 700, "10"), (50, 680, "Next")) + typed((61.5, 704, "6"), size=7), "10^6\n\nNext"),
        (
            typed(
                (50, 700, "Text"), (150, 700, "Debit"), (250, 700, "Credit"), (50, 650, "a"), (250, 650, "2")
            ),
            "| Text | Debit | Credit |\n| a |  | 2 |",
        ),
        (
            typed((50, 700, "Yes"), (120, 700, "No"))
            + b"80 699 9 9 re 146 699 9 9 re S 81 703 m 84 700 l 88 707 l S",
            "Yes [x] | No [ ]",
        ),
        (
            b"BT /F 10 Tf 50 700 Td [(10) -700 (cells)] TJ ET"
            + b"\n"
            + typed((50, 680, "Next"))
            + typed((61.2, 704, "6"), size=7),
            "10^6 cells\n\nNext",
        ),
        (
            typed((50, 700, "a line of some prose"))
            + typed((50, 688, "one"), (85.5, 688, "one"), (121, 688, "one")),
            "a line of some prose\none one one",
        ),
        (
            typed((66, 700, "Yes"), (66, 684, "No"))
            + ring(55, 703, 5)
            + b"f "
            + b"52 703 m 54 701 l 58 706 l S "
            + ring(55, 687, 5)
            + b"S",
            "[x] Yes\n[ ] No",
        ),
        (
            typed((66, 700, "Yes"), (66, 684, "No"))
            + ring(55, 703, 5)
            + b"S "
            + ring(55, 687, 5)
            + b"S "
            + ring(55, 687, 3)
            + b"f",
            "[ ] Yes\n[x] No",
        ),
        (typed((66, 700, "An icon")) + ring(55, 703, 5) + b"S " + ring(55, 703, 3) + b"f", "An icon"),
        (
            typed((50, 700, "Harbour office"), (200, 700, "May"))
            + typed((50, 680, "a"), (80, 680, "b"), (50, 666, "1"), (80, 666, "2"))
            + b"76 660 m 76 692 l S",
            "Harbour office | May\n\n| a | b |\n| 1 | 2 |",
        ),
        (typed((66, 700, "Yes"), (66, 684, "No"), (51, 684, "X")) + BOXES, "[ ] Yes\n[x] No"),
        (typed((66, 700, "Yes"), (66, 684, "No")) + BOXES + b"52 701 5 5 re f", "[x] Yes\n[ ] No"),
        (typed((51, 700, "A"), (51, 684, "X")) + BOXES, "A\nX"),
        (typed((50, 700, "60 30")) + b"49 701 m 62 706 l S", "~~60~~ 30"),
        (
            typed((50, 700, "2"))
            + typed((58, 705, "1"), (58, 696, "4"), size=7)
            + typed((66, 700, "kg"))
            + b"57 703 m 63 703 l S",
            "2 1/4 kg",
        ),
        (
            typed((50, 700, "x ="), (68, 706, "a+b"), (74, 693, "12")) + b"67 703 m 87 703 l S",
            "x = (a+b)/12",
        ),
        (typed((66, 700, "Yes"), (66, 684, "No")) + BOXES + b"50 699 9 9 re f", "[x] Yes\n[ ] No"),
        (typed((66, 700, "Yes"), (66, 684, "No")) + b"50 699 9 9 re 50 683 9 9 re B", "Yes\nNo"),
        (typed((50, 700, "12"), (62.9, 700, "34")) + b"62 690 m 62 720 l S", "12 | 34"),
    ],
    ids=range(29),
)
def test_a_page_keeps_the_meaning_of_its_looks(reader, content, text):
    assert reader.read(pdf_of(content)).text == text


def pieces(width, height, step):
    return b"".join(b"%g 702.5 %g %g re f " % (50 + at, width, height) for at in range(0, 11, step))


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (b"", b"/Pattern cs /P scn 50 701 11 4 re f", "~~70~~ 50"),
        (b"", b"50 703 m 52 706 53 700 55 703 c 57 706 59 700 61 703 c S", "~~70~~ 50"),
        (b"", b"50 702 11 2.5 re f", "~~70~~ 50"),
        (b"", pieces(1, 1, 2), "~~70~~ 50"),
        (b"", pieces(2, 0.7, 3), "~~70~~ 50"),
        (b"", b"/Pattern cs /P scn 50 696 11 4 re f", "7050"),
        (b"1 1 0 rg 50 701 11 2.5 re f 0 g ", b"", "7050"),
        (b"", b"/Pattern cs /P scn 50 698 11 11 re f", "7050"),
    ],
    ids=["a browser's wave", "a drawn wave", "thick", "dotted", "dashed", "beneath", "behind", "hatched"],
)
def test_a_stroke_of_any_style_strikes_text_out(reader, before, after, text):
    tile = b"/PatternType 1/PaintType 1/TilingType 1/BBox[0 0 4 4]/XStep 4/YStep 4/Resources<<>>"
    wave = stream(b"0 1 m 2 3 l 4 1 l S").replace(b"<<", b"<<" + tile)
    page = pdf_of(before + typed((50, 700, "7050")) + after, more=[wave])
    assert reader.read(page.replace(b"<</Font<<", b"<</Pattern<</P 6 0 R>>/Font<<")).text == text


@pytest.mark.parametrize("shown", [0, 90])
@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"1 g " + typed((90, 700, "ninety")), "Days:"),
        (b".99 1 .99 rg " + typed((90, 700, "ninety")), "Days:"),
        (b"88 696 40 14 re f " + typed((90, 700, "ninety")), "Days:"),
        (typed((90, 700, "ninety")) + b"1 g 88 696 40 14 re f 0 g " + typed((90, 700, "30")), "Days: 30"),
        (b"88 696 40 14 re f 1 g " + typed((90, 700, "ninety")), "Days: ninety"),
        (typed((90, 700, "ninety")) + b"0 0 9 9 re W n 88 696 40 14 re f", "Days: ninety"),
    ],
    ids=["white", "nearly white", "black on black", "whited out", "white on black", "a clipped cover"],
)
def test_text_that_leaves_no_trace_on_the_page_is_left_out_and_noted(reader, content, text, shown):
    found = reader.read(pdf_of(typed((50, 700, "Days:")) + content, b"/Rotate %d" % shown))
    assert (found.text, found.notes) == (
        text,
        [] if "ninety" in text else ["page 1: hidden text is left out"],
    )


def test_columns_of_prose_are_read_one_after_the_other(reader):
    lines = [
        (x, 700 - 12 * row, f"{name}{row} {PROSE}") for x, name in ((50, "a"), (300, "b")) for row in range(4)
    ]
    assert reader.read(pdf_of(typed(*lines))).text.split()[::9] == [
        f"{n}{row}" for n in "ab" for row in range(4)
    ]


def test_a_table_above_columns_keeps_its_rows_in_order(reader):
    cells = [(50, 780, "Item"), (150, 780, "Debit"), (250, 780, "Credit"), (50, 760, "Rope"), (250, 768, "5")]
    lines = [(x, 700 - 12 * row, PROSE) for x in (50, 300) for row in range(4)]
    assert "| Item | Debit | Credit |\n|  |  | 5 |\nRope" in reader.read(pdf_of(typed(*cells, *lines))).text


@pytest.mark.parametrize("shown", [0, 90, 180, 270])
@pytest.mark.parametrize(
    "drawn", [b"1 0 0 1 0 0", b"0 1 -1 0 600 0", b"-1 0 0 -1 600 800", b"0 -1 1 0 0 800"]
)
def test_a_turned_page_is_read_upright(reader, shown, drawn):
    content = drawn + b" cm " + typed((50, 500, "First,"), (78, 500, "same"), (50, 488, "Second"))
    assert reader.read(pdf_of(content, b"/Rotate %d" % shown)).text == "First, same\nSecond"


def mapped(content, *pairs):
    entries = " ".join(f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in pairs)
    table = f"1 begincodespacerange <00> <ff> endcodespacerange {len(pairs)} beginbfchar {entries} endbfchar"
    return pdf_of(
        typed((50, 700, content)), more=[stream(table.encode())], font=b"/BaseFont/Helvetica/ToUnicode 6 0 R"
    )


def test_ligatures_keep_their_order_and_one_without_a_meaning_is_marked(reader):
    assert reader.read(mapped("abc", ("a", "م"), ("b", "لا"), ("c", "س"))).text == "سلام"
    found = reader.read(mapped("The Xne is due", ("X", "\x01")))
    assert found.text == "The \ufffdne is due" and "could not be read" in found.notes[0]
    assert [type(part) for part in reader.read(mapped("XXXX", ("X", "\x01"))).parts] == [Image]


def test_fields_ticks_and_typed_remarks_stand_where_they_are_shown(reader):
    annotations = [
        b"/Widget/FT/Tx/T(a)/V(Bergen)/Rect[100 695 200 713]",
        b"/Widget/FT/Ch/Ff 131072/T(b)/V(2)/Opt[[(1)(Tar)][(2)(Rope)]]/Rect[100 675 200 693]",
        b"/Widget/FT/Btn/T(c)/V/Ja/AS/Ja/Rect[35 658 46 669]",
        b"/Widget/FT/Btn/T(d)/V/Off/AS/Off/Rect[35 643 46 654]",
        b"/Widget/FT/Tx/T(e)/V(Secret)/F 2/Rect[300 695 400 713]",
        b"/FreeText/Contents(480 euros)/Rect[50 626 200 640]",
        b"/StrikeOut/Rect[50 612 61 624]/QuadPoints[50 624 61 624 50 612 61 612]",
        b"/Text/Contents(Hm)/Rect[0 0 9 9]",
    ]
    content = typed(
        (50, 700, "Port:"), (50, 680, "Load:"), (50, 660, "Yes"), (50, 645, "No"), (50, 615, "6030")
    )
    links = b"".join(b"%d 0 R " % (6 + at) for at in range(len(annotations)))
    more = [b"<</Subtype%b>>" % each for each in annotations]
    found = reader.read(
        pdf_of(content, b"/Annots[%b]" % links, b"/AcroForm<</Fields[%b]>>" % links[:30], more)
    )
    assert (
        found.text.replace("\n\n", "\n") == "Port: Bergen\nLoad: Rope\n[x] Yes\n[ ] No\n480 euros\n~~60~~ 30"
    )
    assert found.notes == ["page 1: comments are left out"]


def test_a_dynamic_form_gives_its_values(reader):
    packet = stream(b'<x:datasets xmlns:x="x"><x:data><f><port>Bergen</port></f></x:data></x:datasets>')
    catalog = b"/NeedsRendering true/AcroForm<</Fields[]/XFA[(datasets) 6 0 R]>>"
    found = reader.read(pdf_of(typed((50, 700, "Please wait")), catalog=catalog, more=[packet]))
    assert found.text.startswith("port: Bergen") and "XFA" in found.notes[0]


def test_scans_go_as_images_and_are_named(reader, tmp_path):
    pages = ["One", "", picture("A", "red"), picture("B"), (picture("C"), "Filed on the third. " * 9), "Six"]
    found = reader.read(write_pdf(tmp_path / "a.pdf", *pages))
    assert found.parts[0] == "[Page 1]\n\nOne\n\n[Page 2]\n\n[Page 3]"
    assert found.dispensable_images == ["page 3", "page 4", "page 5"] and "Filed on the third" in found.text
    assert Bitmaps.open(io.BytesIO(found.parts[1].data)).getpixel((50, 50)) == pytest.approx(
        (255, 0, 0), abs=4
    )
    assert [note.partition(":")[0] for note in found.notes] == ["pages 3-4", "page 5"]
    assert [found.place_at(found.text.index(word)).number for word in ("One", "Filed", "Six")] == [1, 5, 6]


@pytest.mark.parametrize(
    ("words", "images", "note"), [("Well read words. ", 0, "OCR text that"), ("l K ,, iI1 ~~ ", 1, "garbled")]
)
@pytest.mark.parametrize("lies_beneath", [False, True])
def test_an_ocr_layer_is_named_and_a_garbled_one_gets_its_image(reader, words, images, note, lies_beneath):
    pdf = FPDF()
    pdf.set_font("helvetica")
    pdf.add_page()
    if lies_beneath:
        pdf.multi_cell(0, text=words * 60)
    pdf.image(picture("A"), 0, 0, pdf.w, pdf.h)
    if not lies_beneath:
        pdf.text_mode = "INVISIBLE"
        pdf.multi_cell(0, text=words * 60)
    found = reader.read(bytes(pdf.output()))
    assert words in found.text and len(found.image_places) == images and note in found.notes[0]


def test_pages_can_go_as_images_or_as_both(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", "One", "Two")
    for pages, text in (
        (PdfPages.IMAGES, "[Page 1][Page 2]"),
        (PdfPages.BOTH, "[Page 1]\n\nOne[Page 2]\n\nTwo"),
    ):
        with closing(DocumentReader(pdf=pages)) as reader:
            found = reader.read(path)
        assert (found.text, [part.page for part in found.parts[1::2]]) == (text, [1, 2])


def test_a_pdf_that_opens_without_a_password_is_read(reader, tmp_path):
    assert reader.read(write_pdf(tmp_path / "a.pdf", "Open", password="")).parts == ["Open"]


def test_the_words_of_a_right_to_left_line_run_their_own_way(reader):
    """A browser draws from the left, and gives the text of each shaped letter beside it."""
    letters = b"".join(
        b"/Span<</ActualText<FEFF%04X>>>BDC (n) Tj EMC " % ord(letter)
        for letter in reversed("\u0631\u0642\u0645")
    )
    assert reader.read(pdf_of(b"BT /F 10 Tf 50 700 Td %bET" % letters)).text == "\u0631\u0642\u0645"
    names = b"/BaseFont/Helvetica/Encoding<</Differences[97/afii57664/afii57665/afii57666]>>"
    page = pdf_of(typed((50, 700, "cba cba INV-77 cba cba")), font=names)
    assert reader.read(page).text == "{0} {0} INV-77 {0} {0}".format("\u05d0\u05d1\u05d2")
