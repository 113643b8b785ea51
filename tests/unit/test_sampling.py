import numpy as np
import pytest

from haloq.worker.engine.sampling import Picker, Sampling, log_probabilities

NO_PROMPT = np.zeros(0, np.int32)


def expected_probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The slow, obvious form: sort, then cut."""
    order = np.argsort(-logits)[: top_k or None]
    kept = np.exp((logits[order].astype(float) - logits.max()) / temperature)
    kept /= kept.sum()
    kept *= (np.cumsum(kept) - kept < top_p) & (kept >= min_p * kept[0])
    probabilities = np.zeros(len(logits))
    probabilities[order] = kept / kept.sum()
    return probabilities


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"temperature": 2.0},
        {"top_k": 3},
        {"top_k": 40},
        {"top_k": 5000},
        {"top_p": 0.3},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_draws_follow_the_distribution(settings, masked):
    random = np.random.default_rng(1)
    logits = 2 * random.standard_normal(1001, np.float32)
    allowed = random.random(1001) < 0.5 if masked else None
    sampler = Picker(Sampling(**settings), 0, NO_PROMPT)
    draws = 3000
    counts = np.zeros(len(logits))
    for _ in range(draws):
        token = sampler.pick(logits, allowed)
        sampler.advance(token)
        counts[token] += 1
    expected = expected_probabilities(np.where(allowed, logits, -np.inf) if masked else logits, **settings)
    assert not counts[expected == 0].any()
    assert counts[expected * draws > 15].all()
    # Kolmogorov and Smirnov's bound for one failure in 10,000, by id and by rank.
    for order in (np.arange(len(logits)), np.argsort(logits)):
        assert np.abs(np.cumsum((counts / draws - expected)[order])).max() < 2.23 / np.sqrt(draws)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}])
def test_greedy_takes_the_first_of_the_best(settings):
    logits = np.array([1, 5, 5, 2], np.float32)
    assert {Picker(Sampling(seed, **settings), 0, NO_PROMPT).pick(logits) for seed in range(20)} == {1}


def test_a_draw_depends_on_seed_choice_and_position_and_not_on_earlier_draws():
    logits = np.zeros(100_000, np.float32)

    def draw(seed, choice, position, idle_picks=0):
        sampler = Picker(Sampling(seed), choice, NO_PROMPT)
        for _ in range(position):
            sampler.advance(idle_picks)
        for _ in range(idle_picks):
            sampler.pick(logits)
        return sampler.pick(logits)

    assert draw(1, 2, 3) == draw(1, 2, 3, idle_picks=4)
    assert len({draw(1, 2, 3), draw(-1, 2, 3), draw(1, 3, 2), draw(1, 2, 4), draw(12, 0, 3)}) == 5


@pytest.mark.parametrize(
    ("settings", "logits", "tokens"),
    [
        ({"presence_penalty": 1}, [3, 2.5, 0], [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 1}, [3, 1.5, 0], [0, 0, 1, 0, 1]),
        ({"frequency_penalty": -1, "logit_bias": {2: 4}}, [3, 1, 0], [2, 2, 2]),
        ({"repetition_penalty": 2}, [3, 2, 5], [0, 2, 2]),
        ({"repetition_penalty": 2}, [-3, -5, -2], [0, 2, 2]),
        ({"logit_bias": {0: -100}}, [3, 1, 0], [1, 1]),
    ],
)
def test_penalties_and_bias_move_the_choice(settings, logits, tokens):
    sampler = Picker(Sampling(temperature=0, **settings), 0, prompt=np.array([2, 2], np.int32))
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    for token in tokens:
        assert sampler.pick(logits) == token
        sampler.advance(token)


@pytest.mark.parametrize("size", [3, 700, 49_152])
def test_alternatives_are_the_best_tokens_with_ties_by_id(size):
    logits = np.random.default_rng(size).integers(0, size // 3 + 1, size).astype(np.float32)
    _, top = log_probabilities(logits, 0, 20)
    assert [token for token, _ in top] == list(np.argsort(-logits, kind="stable")[:20])
