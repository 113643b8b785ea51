"""Work that was saved goes on with the same bits, and a bad or missing checkpoint costs only time."""

import json
import os
import resource
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from haloq.worker.engine import checkpoints
from haloq.worker.engine.checkpoint_files import CheckpointFiles
from support.engines import (
    Alarm,
    engine_for,
    finish,
    interrupt,
    plain_trace,
    random_tokens,
    trace,
    traced_job,
)
from support.gguf_edits import split
from support.shared import CHECKOUT
from support.variants import variant

FAMILIES = ("llama", "v4.1", "v4")
SMALL_V41 = "v4.1, Engram at the candidate layer, gaps"
PROMPT_TOKENS = 401


def saved_job():
    return traced_job("job", random_tokens(0, PROMPT_TOKENS), 6, choices=2, identity="the request")


@cache
def undisturbed(name):
    with engine_for(variant(name)) as engine:
        finish(engine, job := saved_job())
    return trace(job)


def saving_engine(name, folder, on_progress=None, **settings):
    return engine_for(
        variant(name), on_progress, checkpoint_folder=folder, **{"sweep_tokens": 130} | settings
    )


def work_and_save(name, folder, steps, **settings):
    with saving_engine(name, folder, **settings) as engine:
        engine.submit(saved_job())
        for _ in range(steps):
            assert engine.step() == []
        engine.checkpoint()


def resume(name, folder, **settings):
    """Checks the answer, and returns the counters."""
    with saving_engine(name, folder, **settings) as engine:
        finish(engine, job := saved_job())
    assert trace(job) == undisturbed(name)
    return engine.counters


def used_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("name", [*FAMILIES, SMALL_V41])
def test_a_job_survives_the_loss_of_its_engine_after_every_step(name, tmp_path):
    random, outcomes, engines = np.random.default_rng(0), [], []
    while not outcomes:
        assert len(engines) < 20
        with saving_engine(
            name, tmp_path, checkpoint_seconds=0, sweep_tokens=int(random.integers(60, 140))
        ) as engine:
            engine.submit(saved_job())
            outcomes = engine.step()
        engines.append(engine.counters)
    assert trace(outcomes[0].job) == undisturbed(name)
    assert sum(counters.prefill_tokens for counters in engines) == PROMPT_TOKENS
    assert sum(counters.decode_tokens for counters in engines) == 12
    assert {path.suffix for path in tmp_path.iterdir()} <= {".page"}


@pytest.mark.parametrize("name", ["llama", SMALL_V41])
def test_questions_on_one_document_go_on_from_wherever_they_were_saved(name, tmp_path):
    def questions():
        return [traced_job(n, [*random_tokens(0, 600), n, n], 3, identity=str(n)) for n in range(3)]

    outcomes, computed_tokens = [], 0
    while not outcomes:
        with saving_engine(name, tmp_path, checkpoint_seconds=0, sweep_tokens=290) as engine:
            for job in (jobs := questions()):
                engine.submit(job)
            if outcomes := engine.step():
                finish(engine)
        computed_tokens += engine.counters.prefill_tokens
        assert computed_tokens <= 600 + 3 * 2
    with engine_for(variant(name)) as engine:
        assert [trace(job) for job in jobs] == [plain_trace(engine, job) for job in jobs]


def test_nothing_saved_is_used_once_any_part_of_the_model_was_written_again(tmp_path):
    """The fingerprint of a large model samples its weights, and can miss a change."""
    first, second = split(variant("llama"), tmp_path, 2)

    def starts_afresh():
        with engine_for(first, checkpoint_folder=tmp_path / "saved", sweep_tokens=130) as engine:
            engine.submit(saved_job())
            engine.step()
            engine.checkpoint()
        return engine.counters.cached_tokens == 0

    assert starts_afresh() and not starts_afresh()
    os.utime(second, (1, 1))
    assert starts_afresh()


def test_another_process_goes_on_from_the_middle_of_a_pruned_prompt(tmp_path):
    work_and_save("v4.1", tmp_path, steps=3)
    command = [sys.executable, __file__, variant("v4.1"), tmp_path]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(CHECKOUT / "tests")})
    assert json.loads(output) == [undisturbed("v4.1"), PROMPT_TOKENS - 3 * 130]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sweep_that_was_broken_off_is_not_saved(name, tmp_path):
    with saving_engine(name, tmp_path, alarm := Alarm(), checkpoint_seconds=0) as engine:
        engine.submit(saved_job())
        engine.step()
        alarm.set(3, interrupt)
        with pytest.raises(InterruptedError):
            engine.step()
        engine.checkpoint()
    assert resume(name, tmp_path).cached_tokens == 130


def test_a_stopping_engine_does_not_write_past_its_time(tmp_path, monkeypatch):
    def slow_write(*arguments):
        clock.seconds += 3
        return write(*arguments)

    class Clock:
        seconds = 0

        def monotonic(self):
            return self.seconds

    clock, write = Clock(), CheckpointFiles.write
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "time", clock)
        patch.setattr(CheckpointFiles, "write", slow_write)
        work_and_save("llama", tmp_path, steps=3)
    assert 0 < clock.seconds < 10
    resume("llama", tmp_path)


def damage(path, random, others):
    data = bytearray(path.read_bytes())
    place = int(random.choice([random.integers(56), random.integers(len(data)), len(data) - 1]))
    match random.integers(6):
        case 0:
            data[place] ^= 1 << int(random.integers(8))
        case 1:
            del data[place:]
        case 2:
            data[place:place] = random.bytes(int(random.integers(1, 99)))
        case 3:
            data = random.bytes(len(data))
        case 4:
            data = random.choice([other for other in others if other != path]).read_bytes()
        case 5:
            return path.unlink()
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["llama", SMALL_V41])
@pytest.mark.parametrize("rounds", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_damaged_checkpoints_cost_only_time(name, rounds, tmp_path):
    work_and_save(name, sound := tmp_path / "sound", steps=7)
    suffixes = sorted({path.suffix for path in sound.iterdir()})
    assert {".answers", ".state"} <= set(suffixes)
    assert resume(name, shutil.copytree(sound, tmp_path / "whole")).prefill_tokens == 0
    for seed in range(rounds):
        random, folder = np.random.default_rng(seed), shutil.copytree(sound, tmp_path / str(seed))
        for suffix in {suffixes[seed % len(suffixes)], random.choice(suffixes)}:
            damage(random.choice(sorted(folder.glob(f"*{suffix}"))), random, sorted(sound.iterdir()))
        resume(name, folder)
        shutil.rmtree(folder)


def test_the_reader_returns_what_was_written_or_nothing(tmp_path):
    files, random = CheckpointFiles(tmp_path, 2**20, "fp"), np.random.default_rng(0)
    assert files.write("other.page", [b"other"])
    for _ in range(500):
        content = random.bytes(int(random.integers(20, 200)))
        assert files.write("own.page", [content[:7], content[7:]])
        assert files.read("own.page") == content
        damage(tmp_path / "own.page", random, [tmp_path / "other.page"])
        assert files.read("own.page") is None
        assert not (tmp_path / "own.page").exists()
    assert CheckpointFiles(tmp_path, 2**20, "another fp").read("other.page") is None


def test_another_model_or_arithmetic_neither_uses_nor_spoils_a_checkpoint(tmp_path):
    work_and_save("llama", tmp_path, steps=7)
    for model, exact in ((variant("llama", seed=1), False), (variant("llama"), True)):
        with engine_for(model, exact=exact, checkpoint_folder=tmp_path, checkpoint_seconds=0) as engine:
            finish(engine, saved_job())
        assert (engine.counters.prefill_tokens, engine.counters.decode_tokens) == (PROMPT_TOKENS, 12)
    assert resume("llama", tmp_path).prefill_tokens == 0


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    strangers = [tmp_path / name for name in ("notes.txt", "-1-x.prefix", "99999999999999999999999-x.prefix")]
    for path in strangers:
        path.write_bytes(b"?")
    (tmp_path / "folder.state").mkdir()
    resume("llama", tmp_path, checkpoint_seconds=0)
    resume("llama", tmp_path, checkpoint_seconds=0, checkpoint_bytes=300_000)
    assert strangers[0].read_bytes() == b"?"


def test_work_goes_on_without_a_folder_to_write_to(tmp_path, caplog):
    (tmp_path / "file").touch()
    resume("llama", tmp_path / "file" / "folder", checkpoint_seconds=0)
    assert caplog.text.count("Checkpoints cannot be written") == 1


def test_a_disk_that_fills_in_the_middle_of_a_file_keeps_the_last_checkpoint(tmp_path, caplog):
    work_and_save("v4.1", tmp_path, steps=1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with saving_engine("v4.1", tmp_path, checkpoint_seconds=0) as engine:
        engine.submit(saved_job())
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
        try:
            for _ in range(6):
                engine.step()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert caplog.text.count("Checkpoints cannot be written") == 1
    assert not list(tmp_path.glob("*.partial"))
    assert resume("v4.1", tmp_path).cached_tokens == 130


def test_the_folder_keeps_within_its_size_and_the_newest_work_stays(tmp_path):
    limit_bytes = 1_600_000
    with saving_engine("llama", tmp_path, checkpoint_seconds=0, checkpoint_bytes=limit_bytes) as engine:
        for seed in range(1, 7):
            engine.submit(traced_job(seed, random_tokens(seed, 150 * seed), identity=str(seed)))
            while not engine.idle:
                engine.step()
                assert used_bytes(tmp_path) <= limit_bytes
    assert used_bytes(tmp_path) > limit_bytes / 2
    work_and_save("llama", tmp_path, steps=3, checkpoint_bytes=limit_bytes)
    assert used_bytes(tmp_path) <= limit_bytes
    assert resume("llama", tmp_path, checkpoint_bytes=limit_bytes).cached_tokens == 3 * 130


def test_old_files_give_way_before_the_disk_is_full(tmp_path, monkeypatch, caplog):
    def disk_usage(_):
        return SimpleNamespace(total=2**40, free=2**30 + room_bytes - used_bytes(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    files, room_bytes = CheckpointFiles(tmp_path, 2**34, "fp"), 10_000
    for number in range(50):
        assert files.write(f"{number}.page", [bytes(1000)])
        assert used_bytes(tmp_path) <= room_bytes
    assert not files.write("large.page", [bytes(room_bytes)])
    assert "the disk is nearly full" in caplog.text
    assert files.read("49.page") == bytes(1000)


def test_only_its_owner_can_read_a_checkpoint(tmp_path):
    work_and_save("llama", folder := tmp_path / "new", steps=7)
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("fork_points", "least_cached"), [((1000,), 1000), ((), 850)], ids=["told", "guessed"]
)
def test_a_document_that_comes_back_to_a_later_engine_is_not_computed_again(
    name, fork_points, least_cached, tmp_path
):
    def question(seed, **fields):
        return traced_job(
            seed, [*random_tokens(0, 1000), *random_tokens(seed, 30)], identity=str(seed), **fields
        )

    with saving_engine(name, tmp_path, sweep_tokens=700) as engine:
        finish(engine, question(1, fork_points=fork_points))
    with saving_engine(name, tmp_path) as engine:
        outcomes = finish(engine, second := question(2), question(3))
    assert outcomes["2"].cached_tokens >= least_cached
    assert outcomes["3"].cached_tokens >= 1000
    with engine_for(variant(name)) as engine:
        finish(engine, alone := question(2))
    assert trace(second) == trace(alone)


if __name__ == "__main__":
    with engine_for(Path(sys.argv[1]), checkpoint_folder=Path(sys.argv[2]), threads=2) as other_engine:
        finish(other_engine, resumed := saved_job())
    print(json.dumps([trace(resumed), other_engine.counters.prefill_tokens]))
