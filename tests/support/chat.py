"""Drives a request's choices with made-up logits, in the engine's place."""

from functools import cache
from random import Random

import numpy as np

from haloq.api.wire.bodies import CHAT_URL, COMPLETIONS_URL
from haloq.worker.engine.job import Outcome
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.tokenizer import Marker
from support.gguf_edits import edited
from support.models import tiny_model
from support.sampling import feed

SUBMITTED_AT = 1_800_000_000  # 15 January 2027
USER = {"role": "user", "content": "Hi"}


@cache
def tiny_frontend(architecture, context=None, **changes):
    return Frontend(tiny_model(architecture, **changes), context)


def prepare(frontend, default_seed=0, request_id="request", **body):
    """A body with a `prompt` is a completion. Any other is a chat, by default with one message."""
    url, body = (COMPLETIONS_URL, body) if "prompt" in body else (CHAT_URL, {"messages": [USER], **body})
    return frontend.prepare(request_id, url, body, seed=default_seed, submitted_at=SUBMITTED_AT)


def respond(prepared, logits_after):
    for choice in prepared.job.choices:
        while not choice.finished:
            feed(prepared.job, choice, logits_after(choice.tokens))
    return prepared.response(Outcome(prepared.job), model="model", fingerprint="print")


def noise(frontend, seed=0, favourites=(), strength=4.0):
    """Random logits that depend on the position alone, and lean to the tokens of some texts."""
    lean = np.zeros(frontend.tokenizer.size, np.float32)
    lean[[token for text in favourites for token in frontend.tokenizer.encode(text)]] = strength

    def logits_after(tokens):
        return np.random.default_rng([seed, len(tokens)]).standard_normal(len(lean), np.float32) + lean

    return logits_after


def scripted(frontend, *segments):
    """Logits of a model that wants to write these texts and markers, and then to end."""
    tokenizer = frontend.tokenizer
    script = tokenizer.encode_segments(segments)

    def logits_after(tokens):
        logits = np.zeros(tokenizer.size, np.float32)
        logits[script[len(tokens)] if len(tokens) < len(script) else tokenizer.eos] = 50
        return logits

    return logits_after


def spelled(segments, image="<image>"):
    return "".join(
        segment if isinstance(segment, str) else segment.spelling if isinstance(segment, Marker) else image
        for segment in segments
    )


def vocabulary_file(folder, template=None, **changes):
    """The tiny llama with another tokenizer. `changes` replace `tokenizer.ggml` keys."""
    keys = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return edited(tiny_model("llama"), folder / "edited.gguf", keys | {"tokenizer.chat_template": template})


def varied_texts(count):
    """Seeded mixtures of scripts, digits, whitespace and punctuation, with stray characters of any kind."""
    joined = (
        "the|Harbour|don't|WE'LL|'s|camelCase|snake_case|naïve|e\u0301|Привет|潮の満ち引き|한국어|مرحبا|हिन्दी|🌊|👩‍🔬|"
        "7|2024|3.14159|½|²|٣|Ⅷ| | | |  |    |\t|\n|\n\n|\r\n|\u00a0|\u2028|\u3000|\x1c|\x85|\x00|\ufeff|"
        '.|, |...|“|”|—|<|>|</|{"a": [1]}|();|$|\\|https://example.org/a?b=1|{{ 7*7 }}|%s'
    )
    fragments = joined.split("|")
    random = Random(0)

    def fragment():
        if random.random() < 0.9:
            return random.choice(fragments)
        return chr(
            random.choice(
                [random.randrange(0x250), random.randrange(0xD800), random.randrange(0x10000, 0x20000)]
            )
        )

    return ["".join(fragment() for _ in range(random.randrange(30))) for _ in range(count)]


def ask(engine, frontend, *bodies):
    """The real engine's responses to these bodies, run as one batch."""
    requests = [prepare(frontend, request_id=str(number), **body) for number, body in enumerate(bodies)]
    for request in requests:
        engine.submit(request.job)
    outcomes = {}
    while not engine.idle:
        outcomes |= {outcome.job.id: outcome for outcome in engine.step()}
    return [
        request.response(outcomes[request.job.id], model="model", fingerprint="print") for request in requests
    ]
