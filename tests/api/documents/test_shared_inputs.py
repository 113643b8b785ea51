"""Files that were once misread, with the model-labelled values that their README gives."""

import json
import re

from haloq.api.documents.content import Image
from support.shared import shared_path


def test_each_document_has_its_right_values(reader):
    inputs = shared_path("inputs")

    def shown(name):
        return "".join(
            "<image>" if isinstance(part, Image) else part for part in reader.read(inputs / name).parts
        )

    cases = re.findall(
        r"(?ms)^## ((?:docx|html|mail|pdf)-\S+)(.*?)(?=^## )", (inputs / "README.md").read_text()
    )
    assert len(cases) >= 28
    for name, section in cases:
        text = shown(name)
        for rule, values in re.findall(r"(?m)^- Must (appear|not appear|differ)(.*)", section):
            strings = [json.loads(value) for value in re.findall(r'`(".*?")`', values)]
            if rule == "appear":
                assert re.search(".*".join(map(re.escape, strings)), text, re.DOTALL), name
            elif rule == "not appear":
                assert not any(string in text for string in strings), name
            else:
                assert text != shown(re.search("`(.*?)`", values)[1]), name
