"""The web page's routes without a browser, and batches with made-up results for it to show."""

import json
import random
from dataclasses import asdict
from http.client import HTTPConnection
from urllib.parse import quote, urlsplit

from haloq.api.sources.feeding import Feeder
from haloq.api.sources.layout import Layout
from haloq.api.wire.results import Failure, Result

MARKUP = '<img src="x" onerror="document.title=1"><b>bold</b>'


class PageRoutes:
    def __init__(self, base_url):
        self.host = urlsplit(base_url).netloc
        self.url = f"http://{self.host}/"

    def send(self, method, path, body=None, headers=None):
        """Returns the response, with its `content`."""
        link = HTTPConnection(self.host)
        content = json.dumps(body) if isinstance(body, dict) else body
        link.request(method, path, content, {"x-haloq-page": "1"} if headers is None else headers)
        response = link.getresponse()
        response.content = response.read()
        link.close()
        return response

    def __call__(self, method, path, body=None, status=200):
        """Returns the answer, or an error's message."""
        response = self.send(method, f"/page/{path}", body)
        assert response.status == status, response.content
        answer = json.loads(response.content)
        return answer if status == 200 else answer["error"]["message"]

    def upload(self, name, content):
        return {"name": name} | self("POST", f"uploads?name={quote(name)}", content)

    def table(self, batch_id, only="all", page=0):
        while True:
            table = self("GET", f"batches/{batch_id}?only={only}&page={page}")["table"]
            if table["is_current"]:
                return table


def answered_table(batches, rows, questions=("total",), seed=0, label=None):
    """A finished batch. One result in twenty has failed, one is cut off and one is flagged."""
    layout = Layout.of("row", ["text"], dict.fromkeys(questions), evidence=True)
    batch_id, chance = batches.create(origin={"layout": asdict(layout)}, label=label), random.Random(seed)
    feeder = Feeder(batches, batch_id)
    for row in range(1, rows + 1):
        for question in questions:
            feeder.add(_result(row, question, chance.randrange(20), round(chance.random(), 6)))
    feeder.seal()
    return batch_id


def _result(row, question, fate, confidence):
    passage = f"The total is {row}."
    label = {
        "row": row,
        "question": question,
        "columns": {"text": f"Order 🚢 {MARKUP}. {passage} Thank you."},
    }
    if fate == 0:
        return Result(f"row-{row}", row, failure=Failure("invalid_row", f"bad {MARKUP}"), label=label)
    message = {"role": "assistant", "content": f"{row} {MARKUP}"}
    body = {
        "id": "c",
        "model": "m",
        "system_fingerprint": "fp",
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if fate == 1 else "stop"}],
        "usage": {"prompt_tokens": 5, "completion_tokens": 2},
        "evidence": {"answer": {"quote": passage, "page": None, "confidence": confidence, "column": "text"}},
        "flags": [{"code": "unsupported_number"}] * (fate == 2),
    }
    return Result(f"row-{row}", row, body, label=label)
