"""What confidence and quotes are worth, on generated invoices. It takes a model and a number of invoices."""

import json
import sys

from haloq.api.sources.questions import Asking, text_part
from haloq.api.wire.source import ENDPOINTS, Request
from haloq.worker.files.hub import resolve_model
from haloq.worker.frontend.frontend import Frontend
from support.engines import engine_for
from support.inquiries import inquire
from support.invoices import QUESTION, SCHEMA, invoice

FIRST_SEED = 1000  # the tests use those below


def main(name, count="100"):
    model, asking = resolve_model(name), Asking(max_tokens=150, evidence=True)
    invoices = [invoice(FIRST_SEED + number) for number in range(int(count))]
    bodies = (asking.body([text_part(each.text)], QUESTION, SCHEMA) for each in invoices)
    with engine_for(model, context=1024, max_sequences=32) as engine:
        results = inquire(engine, Frontend(model, 1024), [Request("", ENDPOINTS[0], body) for body in bodies])
    values = []
    for truth, result in zip(invoices, results, strict=True):
        for field, value in ({} if result.cut_off else json.loads(result.text)).items():
            found = result.body["evidence"][field]
            assert found["quote"] in truth.text
            flagged = any(flag.field == field for flag in result.flags)
            right = value == truth.values[field]
            values.append(found | {"right": right, "flagged": flagged, "line": truth.lines[field]})

    def report(title, among, holds):
        chosen = list(filter(among, values))
        print(f"{title}: {sum(map(holds, chosen))} of {len(chosen)}")

    for low, high in [(0.9, 1.01), (0.7, 0.9), (0.5, 0.7), (0, 0.5)]:
        report(f"right, from {low}", lambda v, a=low, b=high: a <= v["confidence"] < b, lambda v: v["right"])
    report("right, if flagged", lambda v: v["flagged"], lambda v: v["right"])
    report("true quote, if right", lambda v: v["right"] and v["line"], lambda v: v["line"] in v["quote"])
    report("empty quote, if not said", lambda v: not v["line"], lambda v: not v["quote"])
    print(f"cut off: {sum(result.cut_off for result in results)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
