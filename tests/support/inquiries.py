"""Runs requests through a real engine as a worker does, with their parts and quotes."""

from functools import partial

from haloq.api.wire.results import Result
from haloq.worker.frontend.documents.long_documents import LongDocuments
from haloq.worker.frontend.documents.question import prepare_request


def inquire(engine, frontend, requests, known=None):
    """`known` holds the answers to parts, and gains the new ones."""
    documents, bodies, known = LongDocuments("model", lambda: None), {}, {} if known is None else known
    for ticket, request in enumerate(requests := list(requests)):
        asked = prepare_request(frontend, request, request.seed, 0.0)
        documents.add(str(ticket), asked, known.get(str(ticket), {}), partial(bodies.__setitem__, ticket))
    while documents:
        documents.feed(engine)
        for outcome in engine.step():
            documents.accept(engine, outcome)
    for ticket, name, answer in documents.answered_parts:
        known.setdefault(ticket, {})[name] = answer
    for body in bodies.values():
        if isinstance(body, Exception):
            raise body
    return [Result.of(request, bodies[ticket]) for ticket, request in enumerate(requests)]
