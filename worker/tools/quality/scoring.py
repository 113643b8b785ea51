"""How likely a model finds a panel's answers."""

import csv
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from haloq.api.wire.bodies import CHAT_URL, parse_body
from haloq.api.wire.errors import HaloqError, RequestError
from haloq.native import CpuBackend, Type
from haloq.native.sample_rows import RESULT, SETTINGS_BYTES, FixedSettings, pack_step
from haloq.worker.engine.sampling import non_finite_logits
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.frontend.tokenizer import Tokenizer
from haloq.worker.layers.sampling import mask_words
from haloq.worker.tools.quality.panel import Case

PANEL_CHECKPOINT = "df42c109f1defefcbfcedbe7d905718a12266e40"
# The pass mark on the General 100 panel.
PASS_TOKENS = 2994
PASS_MEAN_NLL = 0.375
PASS_TOP1 = 2680


@dataclass(frozen=True)
class EncodedCase:
    case: Case
    prompt: list[int]
    targets: list[int]


@dataclass(frozen=True)
class CaseScore:
    id: str
    prompt_tokens: int
    target_tokens: int
    nll: float
    greedy_prefix: int
    # These are 0 unless the reference has the same tokens.
    compared_tokens: int
    top1_matches: int
    absolute_error: float


def encode_case(frontend: Frontend, case: Case) -> EncodedCase:
    """One user message with thinking off. A template's date is fixed, so that scores repeat."""
    body = {"messages": [{"role": "user", "content": case.prompt}], "reasoning_effort": "none"}
    try:
        prompt = frontend.prompt(parse_body(CHAT_URL, body), submitted_at=0).tolist()
    except RequestError as error:
        raise HaloqError(f"{case.id}: {error}") from None
    targets = frontend.tokenizer.encode(case.continuation)
    if not targets:
        raise HaloqError(f"{case.id}: its continuation is empty")
    if (length := len(prompt) + len(targets)) > frontend.context:
        raise HaloqError(f"{case.id} has {length} tokens, but the context is {frontend.context} tokens")
    return EncodedCase(case, prompt, targets)


def score_case(
    tokenizer: Tokenizer, encoded: EncodedCase, blocks: Iterable[NDArray[np.float32]]
) -> CaseScore:
    """`blocks` hold a row of logits for each target."""
    backend, losses, likeliest = CpuBackend(1), [], []
    for target, logits in zip(encoded.targets, (row for block in blocks for row in block), strict=True):
        if not np.isfinite(logits).all():
            raise non_finite_logits()
        losses.append(-_logprob(backend, logits, target))
        likeliest.append(int(logits.argmax()))
    misses = (index for index, target in enumerate(encoded.targets) if likeliest[index] != target)

    reference = encoded.case.reference
    if [token.data for token in reference] != [tokenizer.token_bytes(token) for token in encoded.targets]:
        reference = []
    return CaseScore(
        id=encoded.case.id,
        prompt_tokens=len(encoded.prompt),
        target_tokens=len(losses),
        nll=sum(losses),
        greedy_prefix=next(misses, len(losses)),
        compared_tokens=len(reference),
        top1_matches=sum(
            tokenizer.token_bytes(likeliest[index]) == token.likeliest
            for index, token in enumerate(reference)
        ),
        absolute_error=sum(abs(losses[index] + token.logprob) for index, token in enumerate(reference)),
    )


def _logprob(backend: CpuBackend, logits: NDArray[np.float32], token: int) -> float:
    """By the sampler's operation, so that it has the bits of an answer's log-probability."""
    row = backend.allocate(logits.nbytes).view(Type.F32, 1, len(logits))
    result, settings, unused = (
        backend.allocate(size).view(Type.I32, 1, size // 4)
        for size in (RESULT.itemsize, SETTINGS_BYTES, logits.nbytes)
    )
    forcing = FixedSettings(key=0, vocabulary=len(logits)).pack() + pack_step(0, 0, token, -1, -1, -1, 0)
    backend.upload(settings, np.frombuffer(forcing, np.int32))
    backend.upload(row, logits)
    backend.sample(result, row, settings, unused.columns(0, mask_words(len(logits))), unused)
    return float(backend.download(result).view(RESULT)["logprob"].item())


def summarize(scores: Sequence[CaseScore], judged: bool) -> dict[str, Any]:
    """`judged` says that the pass mark applies to this panel and model."""
    tokens = sum(score.target_tokens for score in scores)
    compared = sum(score.compared_tokens for score in scores)
    mean_nll = sum(score.nll for score in scores) / tokens
    top1 = sum(score.top1_matches for score in scores)
    return {
        "cases": len(scores),
        "tokens": tokens,
        "mean_nll": mean_nll,
        "compared_tokens": compared,
        "top1_matches": top1,
        "top1_agreement": top1 / compared if compared else None,
        "target_mae": sum(score.absolute_error for score in scores) / compared if compared else None,
        "first_matches": sum(score.greedy_prefix > 0 for score in scores),
        "mean_greedy_prefix": sum(score.greedy_prefix for score in scores) / len(scores),
        "passed": (tokens == PASS_TOKENS and mean_nll <= PASS_MEAN_NLL and top1 >= PASS_TOP1)
        if judged
        else None,
    }


def write_cases(file: TextIO, scores: Sequence[CaseScore]) -> None:
    """In the columns that ds4's comparison script reads."""
    writer = csv.writer(file, delimiter="\t", lineterminator="\n")
    writer.writerow(["id", "prompt_tokens", "target_tokens", "nll", "avg_nll", "first_match", "greedy_lcp"])
    for score in scores:
        losses = [f"{score.nll:.9f}", f"{score.nll / score.target_tokens:.9f}"]
        greedy = [int(score.greedy_prefix > 0), score.greedy_prefix]
        writer.writerow([score.id, score.prompt_tokens, score.target_tokens, *losses, *greedy])
