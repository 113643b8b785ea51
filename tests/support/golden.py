"""Tests A to F of the reference fixtures, for any back end. `settings` are those of `EngineSettings`."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np

from haloq.worker.files.gguf import open_gguf
from haloq.worker.models.families import read_layout
from support.engines import all_logits, engine_for
from support.shared import fixture_path

SEQUENCES = ("short", "window", "topk", "long", "text")


@dataclass(frozen=True)
class Criteria:
    exact_arithmetic: bool
    mode: str
    forced: bool
    largest_error: float = np.inf
    relative_error: float = np.inf
    expert_agreement: float = 0.0
    entry_agreement: float = 0.0


CRITERIA = {
    "A": Criteria(True, "exact", False, largest_error=5e-4, expert_agreement=1.0, entry_agreement=1.0),
    "B": Criteria(True, "cache", True, relative_error=0.03, entry_agreement=0.85),
    "C": Criteria(False, "exact", True, relative_error=0.005, expert_agreement=0.99, entry_agreement=0.99),
    "D": Criteria(False, "exact", True, relative_error=0.04, expert_agreement=0.85, entry_agreement=0.85),
    "E": Criteria(False, "cache", True, relative_error=0.13, expert_agreement=0.85, entry_agreement=0.60),
    "F": Criteria(False, "cache", False, relative_error=0.45),
}


def golden_model(architecture):
    return fixture_path(f"{architecture}/tiny-{architecture}.gguf")


@cache
def expected_of(architecture):
    return dict(np.load(fixture_path(f"{architecture}/expected.npz")))


def relative_error(logits, expected):
    return float(np.sqrt(np.mean((logits - expected) ** 2)) / expected.std())


class Overseer:
    """Compares a model's choices with those in `expected[kind, layer]`, and may force them on it."""

    def __init__(self, expected, forced):
        self._expected, self._forced = expected, forced
        self._in_both, self._in_either = Counter(), Counter()

    def __call__(self, kind, layer, positions, chosen):
        expected = self._expected[kind, layer][positions]
        in_both = ((chosen[:, :, None] == expected[:, None, :]).any(axis=2) & (chosen >= 0)).sum()
        self._in_both[kind, layer] += in_both
        self._in_either[kind, layer] += (chosen >= 0).sum() + (expected >= 0).sum() - in_both
        return expected if self._forced else chosen

    def agreement(self, kind):
        """That of the worst layer."""
        assert self._in_either.keys() == self._expected.keys(), "a layer made no choice"
        shares = [self._in_both[key] / n for key, n in self._in_either.items() if key[0] == kind and n]
        return float(min(shares, default=1.0))


def check_golden(architecture, test, sequences=SEQUENCES, **settings):
    """Asserts the test's tolerances, and returns what it measured for each sequence."""
    criteria, model, stored = CRITERIA[test], golden_model(architecture), expected_of(architecture)
    indexers = read_layout(open_gguf(model)).index_sources
    measured = {}
    packed_state = criteria.mode == "cache"
    with engine_for(model, exact=criteria.exact_arithmetic, packed_state=packed_state, **settings) as engine:
        for name in sequences:
            logits, experts, selected = (
                stored[f"{name}.{criteria.mode}.{part}"] for part in ("logits", "experts", "selected")
            )
            choices = {("experts", layer): each for layer, each in enumerate(experts)}
            choices |= {("entries", layer): each for layer, each in zip(indexers, selected, strict=True)}
            engine.model.overseer = overseer = Overseer(choices, criteria.forced)
            found = all_logits(engine, stored[f"{name}.tokens"])
            measured[name] = seen = {
                "max": float(np.abs(found - logits).max()),
                "rel": relative_error(found, logits),
                "experts": overseer.agreement("experts"),
                "entries": overseer.agreement("entries"),
            }
            assert seen["max"] <= criteria.largest_error, (name, seen)
            assert seen["rel"] <= criteria.relative_error, (name, seen)
            # A share of a few choices says little, unless all must agree.
            if name == "long" or test == "A":
                assert seen["experts"] >= criteria.expert_agreement, (name, seen)
                assert seen["entries"] >= criteria.entry_agreement, (name, seen)
    return measured
