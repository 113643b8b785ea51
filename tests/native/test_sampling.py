import numpy as np
import pytest

from haloq.native import CpuBackend
from support.sampling import Feeder, row, varied_rows


def answer(sequence, logits, length=1):
    feeder = Feeder(len(logits))
    for _ in range(length):
        sequence.choice.tokens.append(feeder.draw([sequence], logits)[0].token)
    return sequence.choice.tokens[-length:]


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
    draws = 3000
    counts = np.bincount(answer(row(allowed, **settings), logits, draws), minlength=len(logits))
    expected = expected_probabilities(np.where(allowed, logits, -np.inf) if masked else logits, **settings)
    assert not counts[expected == 0].any()
    assert counts[expected * draws > 15].all()
    # Kolmogorov and Smirnov's bound for one failure in 10,000, by id and by rank.
    for order in (np.arange(len(logits)), np.argsort(logits)):
        assert np.abs(np.cumsum((counts / draws - expected)[order])).max() < 2.23 / np.sqrt(draws)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}])
def test_greedy_takes_the_first_of_the_best(settings):
    logits = np.array([1, 5, 5, 2], np.float32)
    assert {answer(row(seed=seed, **settings), logits)[0] for seed in range(20)} == {1}


def test_a_draw_depends_on_seed_choice_and_position_and_not_on_earlier_draws():
    logits = np.zeros(100_000, np.float32)

    def draw(seed, choice, position, earlier=0):
        return answer(row(tokens=[earlier] * position, seed=seed, choice=choice), logits)[0]

    assert draw(1, 2, 3) == draw(1, 2, 3, earlier=4)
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
    assert answer(row(prompt=[2, -1, 2], temperature=0, **settings), logits, len(tokens)) == tokens


@pytest.mark.parametrize("settings", [{"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.3}])
def test_tokens_that_tie_at_a_cut_off_all_stay(settings):
    logits = np.full(900, -9.0)
    logits[[5, 6, 300, 899]] = 2, 1, 1, 1
    assert set(answer(row(**settings), logits, 200)) == {5, 6, 300, 899}


@pytest.mark.parametrize("size", [3, 700, 49_152])
def test_alternatives_are_the_best_tokens_with_ties_by_id(size):
    logits = np.random.default_rng(size).integers(0, size // 3 + 1, size).astype(np.float32)
    (drawn,) = Feeder(size).draw([row(top_logprobs=20)], logits)
    assert [token for token, _ in drawn.top] == list(np.argsort(-logits, kind="stable")[:20])


def test_log_probabilities_ignore_padding_bias_and_temperature():
    logits = [*np.log([0.1, 0.2, 0.3, 0.4]), np.nan]
    settings = {"vocabulary": 4, "top_logprobs": 1, "temperature": 0.5, "logit_bias": {0: 100}}
    rows = [row([True, False, True], **settings), row(forced=1, **settings)]
    masked, forced = Feeder(5, 2).draw(rows, [logits] * 2)
    assert (masked.token, forced.token, masked.top[0][0]) == (0, 1, 3)
    found = [masked.logprob, masked.masked_logprob, masked.top[0][1], forced.logprob]
    assert np.exp(found) == pytest.approx([0.1, 0.25, 0.4, 0.2])


def test_penalties_survive_the_loss_of_their_row_and_a_step_that_never_ran():
    random = np.random.default_rng(0)
    logits, feeder = random.standard_normal(9), Feeder(9, sequences=2)
    settings = [
        {"prompt": [n], "frequency_penalty": 0.3, "repetition_penalty": 1.2, "seed": n} for n in range(3)
    ]
    rows = [row(**each) for each in settings]
    for _ in range(100):
        feeder.sampler.prepare([rows[random.integers(3)]])
        some = [rows[index] for index in random.permutation(3)[:2]]
        for each, drawn in zip(some, feeder.draw(some, [logits] * 2), strict=True):
            each.choice.tokens.append(drawn.token)
    for each, own in zip(rows, settings, strict=True):
        assert each.choice.tokens == answer(row(**own), logits, len(each.choice.tokens))


def test_a_row_gives_the_same_bits_in_any_batch_and_a_bad_one_fails_alone():
    rows, logits = varied_rows(250_001)
    together = Feeder(250_001, len(rows), CpuBackend(3)).draw(rows, logits)
    assert together[5].token == 250_000 and together[8] is None
    assert [each.code for each in together[6:8]] == ["grammar_failed", "non_finite_logits"]
    for name in CpuBackend.instruction_sets():
        feeder = Feeder(250_001, 1, CpuBackend(1, False, name))
        assert repr([feeder.draw([each], own)[0] for each, own in zip(rows, logits, strict=True)]) == repr(
            together
        )
