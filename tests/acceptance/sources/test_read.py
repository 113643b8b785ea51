import json

from support.documents import picture, write_pdf


def test_read_prints_what_the_model_gets_and_the_notes(haloq, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", "Typed", picture("SCAN"))
    done = haloq("read", path)
    assert done.stdout == "[Page 1]\n\nTyped\n\n[Page 2]\n<image/jpeg>\n"
    assert done.stderr == "note: page 2: a scan or a picture, without text\n"
    done = haloq("read", tmp_path / "absent.pdf", path, "--json", "--pdf", "both", status=1)
    absent, both = map(json.loads, done.stdout.splitlines())
    assert absent["error"]["code"] == "unreadable_file" and "No such file" in done.stderr
    assert [next(iter(part)) for part in both["parts"]] == ["text", "image"] * 2
