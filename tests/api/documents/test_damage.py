"""Any damage gives a document or a refusal, from the readers' own process and with no crash of it."""

import io
import random
import re
import zipfile
from pathlib import Path

import pytest

from haloq.api.wire.errors import RequestError
from support.office import docx_of, epub_of, mail_of, msg_of, opendocument_of, pdf_of, run, typed, zipped

PAGE = (
    "<style>.a{display:none}</style><ol type=i><li>a<sup>2</sup></ol><table><tr>"
    "<td rowspan=2>b<td class=a>c</table>"
)


def samples():
    yield "a.html", PAGE.encode()
    yield (
        "a.rtf",
        rb"{\rtf1{\fonttbl{\f1 Symbol;}}a{\super 2}{\v b}{\f1 m}{\field{\*\fldinst FORMCHECKBOX}}\par}",
    )
    yield "a.eml", mail_of("a", PAGE, b_txt=b"b").as_bytes()
    yield "a.msg", msg_of("a", b_txt=b"b")
    yield "a.pdf", pdf_of(typed((50, 700, "a b"), (150, 700, "c"), (50, 688, "d")) + b"50 703 9 9 re S")
    yield "a.docx", docx_of(f"<w:p>{run('a', '<w:strike/>')}<w:r><w:sym w:char='F0FE'/></w:r></w:p>")
    yield "a.odt", opendocument_of("text", "<text:p>a<text:span>b</text:span></text:p>")
    yield "a.epub", epub_of(PAGE)
    for path in sorted(Path(__file__).with_name("samples").iterdir()):
        yield path.name, path.read_bytes()


def damaged(data, chance):
    if data.startswith(b"PK") and chance.random() < 0.8:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        name = chance.choice([name for name, content in members.items() if content])
        return zipped(members | {name: damaged(members[name], chance)})
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at, source = chance.randrange(len(data)), chance.randrange(len(data))
        data[at : at + 4] = data[source : source + 4] if chance.random() < 0.5 else chance.randbytes(4)
    return bytes(data[: chance.choice([None, None, None, chance.randrange(1, len(data))])])


@pytest.mark.parametrize("rounds", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_damage_gives_text_or_a_refusal(reader, rounds):
    chance, read = random.Random(1), 0
    for name, data in samples():
        for _ in range(rounds):
            try:
                text = reader.read(damaged(data, chance), name).text
            except RequestError as error:
                assert not re.search("crashed|takes", error.message), (name, error.message)
            else:
                text.encode()  # no half of a surrogate pair
                read += 1
    assert read > rounds
