"""Images in the engine: the same bits in any batch, sharing by content, and failing alone."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from haloq.api.wire.bodies import CHAT_URL
from haloq.api.wire.errors import RequestError
from haloq.api.wire.messages import ImageUrl
from haloq.worker.files.gguf import open_gguf
from haloq.worker.frontend.frontend import Frontend
from haloq.worker.memory.experts.geometry import Geometry
from haloq.worker.memory.rows import RowReader
from haloq.worker.models.families import read_layout
from support.chat import respond
from support.engines import engine_for, finish, random_tokens, trace, traced_job
from support.gguf_edits import edited
from support.vision import FAMILIES, asking, data_url, file_bytes, noise_image, prompt_of, tiny_vision

PHOTOS = [noise_image(seed, 300 + 17 * seed, 260) for seed in range(20)]
TRUNCATED = file_bytes(PHOTOS[0], "JPEG")[:-2000]
each_family = pytest.mark.parametrize("architecture", FAMILIES)


def frontend_of(architecture):
    model, vision = tiny_vision(architecture)
    return Frontend(model, vision=vision)


def engine_of(architecture, on_progress=None, **settings):
    model, vision = tiny_vision(architecture)
    return engine_for(model, on_progress, vision=vision, **settings)


def job_of(frontend, name, *parts, **fields):
    tokens, images = prompt_of(frontend, *parts, reasoning_effort="none")
    return traced_job(name, tokens, images=images, **fields)


def mixed_jobs(frontend):
    parts = [
        (PHOTOS[0], "What is this?"),
        ("No image at all.",),
        ("Compare", PHOTOS[1], PHOTOS[0], "and", noise_image(9, 1, 50)),
        (PHOTOS[0], "And what else?"),
        *((photo, "Describe it.") for photo in PHOTOS[2:14]),
    ]
    return [job_of(frontend, index, *each, choices=1 + (index == 2)) for index, each in enumerate(parts)]


def logits_of(engine, tokens, images):
    return np.concatenate(list(engine.logits(tokens, images=images)))


@each_family
def test_the_bits_depend_on_no_batch_sweep_thread_or_cache(architecture):
    frontend, alone = frontend_of(architecture), []
    for job in mixed_jobs(frontend)[:6]:
        with engine_of(architecture) as engine:
            finish(engine, job)
        alone.append(trace(job))
    variants = [{"max_sequences": 32, "sweep_tokens": 4096, "threads": 2}, {"sweep_tokens": 23}]
    if architecture == "deepseek41":
        layout = read_layout(open_gguf(tiny_vision(architecture)[0]))
        variants.append({"expert_cache_bytes": Geometry(layout).least_bytes})
    traces = []
    for settings in variants:
        with engine_of(architecture, **settings) as engine:
            finish(engine, *(jobs := mixed_jobs(frontend)))
            assert bool(engine.counters.expert_misses) == ("expert_cache_bytes" in settings)
        traces.append([trace(job) for job in jobs])
    assert traces[0][:6] == alone
    assert all(each == traces[0] for each in traces)


@each_family
def test_images_of_many_requests_share_one_sweep_and_each_is_encoded_once(architecture):
    frontend = frontend_of(architecture)
    jobs = [job_of(frontend, i, f"{i} comes first.", PHOTOS[i % 6]) for i in range(8)]
    with engine_of(architecture) as engine:
        finish(engine, *jobs)
        assert (engine.counters.sweeps, engine.counters.images) == (1, 6)


@each_family
def test_an_image_that_sweeps_cut_is_encoded_once(architecture):
    with engine_of(architecture, sweep_tokens=5) as engine:
        finish(engine, job_of(frontend_of(architecture), "job", PHOTOS[0], PHOTOS[1]))
        assert engine.counters.images == 2


@each_family
def test_a_prefix_is_shared_only_by_equal_images(architecture):
    frontend = frontend_of(architecture)
    changed = PHOTOS[0].copy()
    changed.paste("white", (0, 0, 40, 40))
    first, second, third, other = (
        job_of(frontend, index, photo, question)
        for index, (photo, question) in enumerate(
            [(PHOTOS[0], "One?"), (PHOTOS[0], "Two?"), (PHOTOS[0], "Three?"), (changed, "One?")]
        )
    )
    [image] = first.images
    with engine_of(architecture) as engine:
        outcomes = finish(engine, first, second) | finish(engine, third)
        assert engine.counters.images == 1
        outcomes |= finish(engine, other)
    assert min(outcomes[name].cached_tokens for name in "12") >= image.starts[-1] + image.frame_tokens
    assert outcomes["3"].cached_tokens <= image.starts[0]
    assert trace(other) != trace(first)


def test_a_long_prompt_is_not_cut_inside_its_last_image():
    frontend = frontend_of("deepseek41")
    job = job_of(frontend, "job", *PHOTOS, *PHOTOS[:8], "Which?", identity="request")
    assert len(job.prompt) >= 1024
    with engine_of("deepseek41", sweep_tokens=2048) as engine:
        finish(engine, job)
        assert engine.counters.sweeps == 1


@each_family
def test_a_checkpoint_inside_an_image_goes_on_with_the_same_bits(architecture, tmp_path):
    def job():
        return job_of(frontend_of(architecture), "job", *PHOTOS[:3], "Which?", identity="request")

    stop = job().images[1].starts[-1] + 3
    with engine_of(architecture, checkpoint_folder=tmp_path, sweep_tokens=stop) as engine:
        engine.submit(job())
        assert engine.step() == []
        engine.checkpoint()
    with engine_of(architecture, checkpoint_folder=tmp_path) as engine:
        assert finish(engine, resumed := job())["job"].cached_tokens == stop
        assert engine.counters.images == 2
    with engine_of(architecture) as engine:
        finish(engine, undisturbed := job())
    assert trace(resumed) == trace(undisturbed)


@each_family
def test_an_image_that_breaks_while_it_is_decoded_fails_only_those_who_have_it(architecture):
    frontend = frontend_of(architecture)
    broken = [job_of(frontend, name, PHOTOS[1], TRUNCATED, name, choices=2) for name in ("one", "two")]
    sound, alone = (job_of(frontend, "sound", PHOTOS[1], PHOTOS[2]) for _ in range(2))
    with engine_of(architecture) as engine:
        outcomes = finish(engine, broken[0], sound, broken[1])
        outcomes |= finish(engine, job_of(frontend, "by itself", TRUNCATED))
        with pytest.raises(RequestError, match="truncated"):
            logits_of(engine, *prompt_of(frontend, TRUNCATED))
    with engine_of(architecture) as engine:
        finish(engine, alone)
    assert outcomes.pop("sound").error is None and trace(sound) == trace(alone)
    assert [outcome.error.code for outcome in outcomes.values()] == ["invalid_image"] * 3


@each_family
def test_a_cancel_takes_effect_inside_the_encoder(architecture):
    frontend, loaded = frontend_of(architecture), []
    with engine_of(architecture, lambda: loaded and loaded[0].cancel("job")) as engine:
        loaded.append(engine)
        assert finish(engine, job_of(frontend, "job", *PHOTOS[:4])) == {}
        assert engine.counters.images == 0
        finish(engine, after := job_of(frontend, "after", PHOTOS[0]))
    with engine_of(architecture) as engine:
        finish(engine, alone := job_of(frontend, "after", PHOTOS[0]))
    assert trace(after) == trace(alone)


def test_a_few_images_are_decoded_ahead_on_another_thread():
    frontend, threads, second_drawn = frontend_of("llama"), [], threading.Event()

    def watched(job):
        [image] = job.images

        def draw():
            threads.append(threading.current_thread())
            if len(threads) == 2:
                second_drawn.set()
            return image.draw()

        return replace(job, images=(replace(image, draw=draw),))

    with engine_of("llama", max_sequences=1) as engine:
        for index, photo in enumerate(PHOTOS):
            engine.submit(watched(job_of(frontend, index, photo)))
        engine.step()
        assert second_drawn.wait(60) and engine.counters.images == 1
        assert len(threads) < len(PHOTOS)
        finish(engine)
    assert len(threads) == len(PHOTOS) and threading.current_thread() not in threads


def test_only_image_positions_route_with_the_image_bias(tmp_path):
    model, vision = tiny_vision("deepseek41")
    tokens, images = prompt_of(frontend_of("deepseek41"), "Before.", PHOTOS[0], "After.")
    experts = read_layout(open_gguf(model)).expert_count

    def first_choices(zeroed):
        """In the first layer a row's choice depends on no other row's."""
        changed = edited(model, tmp_path / "model.gguf", tensors=dict.fromkeys(zeroed, ("F32", (experts,))))
        with engine_for(changed, vision=vision) as engine:
            seen = {}
            engine.model.overseer = lambda kind, layer, _, chosen: seen.setdefault((kind, layer), chosen)
            logits_of(engine, tokens, images)
        return seen["experts", 0]

    plain = first_choices([])
    for name, rows in {
        "blk.0.exp_probs_b_vl.bias": tokens < 0,
        "blk.0.exp_probs_b.bias": tokens >= 0,
    }.items():
        differs = (first_choices([name]) != plain).any(axis=1)
        assert differs[rows].any() and not differs[~rows].any()


def test_engram_skips_an_image_and_starts_afresh_after_it(monkeypatch):
    fetched, fetch = [], RowReader.fetch
    monkeypatch.setattr(RowReader, "fetch", lambda self, rows: fetched.append(rows) or fetch(self, rows))
    _, [image] = prompt_of(frontend_of("deepseek41"), PHOTOS[0])
    before, after = random_tokens(0, 5), random_tokens(1, 6)
    tokens = np.concatenate([before, np.full(image.frame_tokens, -1), after])

    def rows_for(tokens, images=()):
        fetched.clear()
        logits_of(engine, tokens, images)
        return fetched[0].tolist()

    with engine_of("deepseek41") as engine:
        assert rows_for(tokens, (replace(image, starts=(5,)),)) == rows_for(before) + rows_for(after)


def test_ids_and_images_must_match():
    tokens, images = prompt_of(frontend_of("llama"), PHOTOS[0])
    with engine_of("llama") as engine, pytest.raises(RequestError, match="outside the vocabulary"):
        engine.submit(traced_job("job", tokens))
    with engine_for(tiny_vision("llama")[0]) as engine, pytest.raises(RequestError, match="no vision"):
        engine.submit(traced_job("job", tokens, images=images))


@each_family
def test_low_detail_takes_fewer_tokens_and_shares_nothing_with_high(architecture):
    model, vision = tiny_vision(architecture, **{"most_tokens": 1024} if architecture == "deepseek41" else {})
    frontend, photo = Frontend(model, vision=vision), noise_image(0, 1024, 768)
    (low, _), (high, _), (auto, _) = (
        prompt_of(frontend, photo, detail=each) for each in ("low", "high", "auto")
    )
    assert np.array_equal(high, auto) and not set(low[low < 0]) & set(high)
    counts = [frontend.image_tokens(ImageUrl(url=data_url(photo), detail=each)) for each in ("low", "high")]
    assert counts[1] - counts[0] == len(high) - len(low) > 0
    assert architecture == "llama" or counts == [142, 496]


def test_a_request_counts_names_and_penalises_only_what_it_should():
    frontend = frontend_of("deepseek41")

    def prepared(*parts, **fields):
        return frontend.prepare("id", CHAT_URL, asking(*parts, **fields), seed=0, submitted_at=0)

    request = prepared(
        PHOTOS[0], "<｜deepseek_image｜>", repetition_penalty=1.5, max_tokens=2, ignore_eos=True
    )
    usage = respond(request, lambda _: np.ones(frontend.tokenizer.size, np.float32))["usage"]
    assert usage["prompt_tokens"] == len(request.job.prompt)
    assert frontend.token_ids(request.job.prompt).count(504) == request.job.images[0].frame_tokens
    with pytest.raises(RequestError, match="messages: image 2 is not a PNG"):
        prepared(PHOTOS[0], b"text")
    with pytest.raises(RequestError, match="601 images, and the limit is 600"):
        prepared(*[b"text"] * 601)
    with pytest.raises(RequestError, match="the context is 8192"):
        prepared(*[file_bytes(noise_image(0, 1, 400))] * 600)
