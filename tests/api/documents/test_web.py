import pytest

from haloq.api.wire.errors import RequestError
from support.office import epub_of


def test_html_keeps_what_a_reader_sees(reader):
    page = """<!DOCTYPE html><meta charset="koi8-r"><title>Порт</title><style>p {color: red}</style>
    <h2>Tides &amp; winds</h2><p>High <b>water</b>mark
       at six.<br>Low at noon.<script>alert("<p>")</script>
    <ul><li><p>one<ul><li>deep</ul><li>two</ul><table><tr><th>a<th>b<th>c<tr><td>1<td><td><p>3</p></table>
    <pre>x
  y</pre><img alt="a buoy"><!-- unseen -->"""
    found = reader.read(page.encode("koi8-r"))
    assert found.text == (
        "Порт\n\n## Tides & winds\n\nHigh watermark at six.\nLow at noon.\n\n- one\n  - deep\n- two\n\n"
        "| a | b | c |\n| 1 |  | 3 |\n\nx\n  y\n\n[image: a buoy]"
    )
    assert found.notes[-1] == "pictures are left out"


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("$19<sup>99</sup> 2<sup>2<sup>3</sup></sup>", "$19^99 2^(2^3)"),
        ('<style>.c{vertical-align:top}</style>$19<span class="c">99</span>', "$19^99"),
        ('<del>80</del><ins>65</ins> <i style="text-decoration: line-through">5</i>4', "~~80~~ 65 ~~5~~ 4"),
        ("<s><p>a<p>b</s>", "~~a~~\n\n~~b~~"),
        ('a<p hidden>b</p><p style="VISIBILITY: hidden">c</p><template>d</template>', "a"),
        (
            "<style>#a .x{display:inline} .x{display:none}</style><p id=a><i class=x>a</i></p>"
            "<i class=x>b</i>",
            "a",
        ),
        (
            "<style>.x{display:none!important} @media print{p{display:none}}</style>"
            "<p>a<p class=x style=display:block>b",
            "a",
        ),
        ("<ol start=4><li>a<li value=9>b<li>c</ol>", "4. a\n9. b\n10. c"),
        (
            "<ol type=a start=3><li>x</ol><ol reversed type=I start=49><li>y<li>z</ol>",
            "c. x\n\nXLIX. y\nXLVIII. z",
        ),
        (
            "<table><tr><td>a<td rowspan=2>b<td>c<tr><td>d<td>e<tr><td colspan=2>f<td>g</table>",
            "| a | b | c |\n| d |  | e |\n| f |  | g |",
        ),
        (
            "<table><tr><td>Dear<td><table><tr><td>a<td>1<tr><td>b<td>2</table></table>",
            "Dear\n\n| a | 1 |\n| b | 2 |",
        ),
        (
            "<form><input type=radio>No <input type=radio checked>Yes <input value=7>"
            "<input type=hidden value=8>",
            "[ ] No [x] Yes 7",
        ),
        (
            "<select><option>a<option selected>b</select><select><option>c<option>d</select>"
            "<textarea>e</textarea>",
            "b c e",
        ),
        ("<font face=Wingdings>þ</font> <math><mfrac><mn>1</mn><mn>4</mn></mfrac></math>", "[x] (1)/(4)"),
        (r"1. a_b * [c] \d", r"1. a_b * [c] \d"),
        ('10<span style="position:relative;top:-.5em">5</span>', "10^5"),
        (
            "<style>@media screen{.a{display:none}} .b{font-size:0}</style>"
            "Seen<i class=a>a</i><span class=b>b</span>"
            '<span style="opacity:0">c</span><div style="max-height:0;overflow:hidden">d</div>'
            '<p style="position:absolute;left:-9999px">e</p><div class=b><p style="font-size:9px">too</div>',
            "Seen\n\ntoo",
        ),
        (
            "<span role=checkbox aria-checked=true></span>Paid <ruby>漢<rp>(<rt>kan<rp>)</ruby>",
            "[x] Paid 漢(kan)",
        ),
        (
            "<style>.row{display:flex} .r{float:right} .w{display:inline-block} .m{margin-left:1em}</style>"
            "<p class=row><b>12</b><b>34</b><p>Qty 3<b class=r>40</b><p><b class=w>5</b><b class=w>6</b>, "
            "7<b class=m>8</b><button>9</button><p class=row><b>$19</b><sup>99</sup><p>20<span>27</span>",
            "12 34\n\nQty 3 40\n\n5 6, 7 8 9\n\n$19^99\n\n2027",
        ),
        (
            '<style>.n::before{content:"-"} .n:after{content:" EUR"} .t::before{content:"\\002611  "}'
            'p:after{content:".";visibility:hidden} i:before{content:url("a.png");display:none}</style>'
            "<p><b class=n>40</b><p class=t><i>Paid</i>",
            "-40 EUR\n\n☑ Paid",
        ),
        (
            "<style>td{padding:8px} ::before{content:''}</style>"
            "<table><tr style=text-decoration:line-through><td>a<td><td>7</table>",
            "| ~~a~~ |  | ~~7~~ |",
        ),
    ],
    ids=range(21),
)
def test_html_keeps_the_meaning_of_its_looks(reader, page, text):
    assert reader.read(page.encode(), "a.html").text == text


def test_white_text_is_noted_unless_it_has_a_ground(reader):
    page = '<table><tr><td bgcolor="{}"><span style="color:#FFF">a</span></table>'
    notes = [reader.read(page.format(ground).encode(), "a.html").notes for ground in ("white", "navy")]
    assert notes == [["white text is read, though it may not show"], []]


def test_numbers_that_styles_count_are_noted(reader):
    found = reader.read(b'<style>h2:before{content:counter(clause) ". "}</style><h2>Rent</h2>', "a.html")
    assert found.text == "## Rent" and "numbers that the page's styles count" in found.notes[0]


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ("<i class=box style=background:#000></i>", "may be ticks"),
        ('<i class=box style="background:#fff url(tick.png)"></i>', "may be ticks"),
        ('<span style="border:1px solid;background-color:navy">&nbsp;</span>', "may be ticks"),
        ("<label class=on>Yes</label>", "may be ticks"),
        ('<p style="background-image:url(tick.png)">Yes', "pictures are left out"),
        ("<i class=box></i><i class=box style=background:white></i>", None),
        ("<b class=box style=background:red>3</b><div style=height:1px;background:red></div>", None),
        ("<input type=checkbox checked hidden> <label class=on>Yes</label>", None),
    ],
    ids=range(8),
)
def test_a_box_that_only_a_background_ticks_is_noted(reader, body, note):
    page = (
        "<style>.box{display:inline-block;width:12px;height:12px;border:1px solid}"
        f".on::before{{content:'';width:1em;height:1em;background:green}}</style>Paid {body}"
    )
    notes = reader.read(page.encode(), "a.html").notes
    assert [note in each for each in notes] == [True] if note else not notes


def test_nesting_past_the_limit_is_refused(reader):
    assert reader.read(b"<ul><li>" * 240 + b"a", "a.html").text.endswith("- a")
    with pytest.raises(RequestError, match="more than 500 deep"):
        reader.read(b"<div>" * 600 + b"a", "a.html")


def test_a_book_is_read_in_its_order_and_with_its_styles(reader):
    book = epub_of("<h1>One</h1>", '<p>10<span class="up">6</span></p>', css=".up { vertical-align: super }")
    assert reader.read(book).text == "# One\n\n10^6"
