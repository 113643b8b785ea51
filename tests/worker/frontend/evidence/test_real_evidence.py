"""Evidence from a small real model, which gets many values wrong."""

import json

from haloq.api.sources.questions import Asking, text_part
from haloq.api.wire.source import ENDPOINTS, Request
from haloq.worker.frontend.frontend import Frontend
from support.engines import engine_for
from support.inquiries import inquire
from support.invoices import QUESTION, SCHEMA, invoice
from support.models import smollm


def test_a_right_value_gets_its_line_and_a_document_that_does_not_say_gets_no_quote():
    invoices, asking = [invoice(seed) for seed in range(4)], Asking(max_tokens=150, evidence=True)
    bodies = [asking.body([text_part(each.text)], QUESTION, SCHEMA) for each in invoices]
    silent = [text_part("The harbour is closed on Sundays. Boats must leave by noon.")]
    bodies.append(
        asking.body(silent, "What is the monthly rent?", {"type": "integer", "minimum": 1, "maximum": 999})
    )
    with engine_for(smollm(), context=1024) as engine:
        requests = [Request("", ENDPOINTS[0], body) for body in bodies]
        *results, unfounded = inquire(engine, Frontend(smollm(), 1024), requests)
    right = 0
    for truth, result in zip(invoices, results, strict=True):
        for field, value in json.loads(result.text).items():
            found = result.body["evidence"][field]
            assert found["quote"] in truth.text and 0 <= found["confidence"] <= 1
            if value == truth.values[field]:
                assert found["quote"] == truth.lines[field]
                right += 1
    assert right >= 4
    assert unfounded.body["evidence"]["answer"]["quote"] == ""
    assert [flag.code for flag in unfounded.flags] == ["unsupported_number"]
