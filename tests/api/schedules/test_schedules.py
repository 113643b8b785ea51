"""Real Redis and real firings. The test is the clock, and the worker."""

import hashlib
import json
import os
import time
from dataclasses import asdict, replace

import openpyxl
import pytest

from haloq.api.schedules.firing import carry_out
from haloq.api.schedules.schedule import Outcome, Schedule
from haloq.api.schedules.store import Charge, NotInChargeError, Schedules
from haloq.api.schedules.timetable import Timetable
from haloq.api.sources.questions import Asking, Question
from haloq.api.sources.recipe import Recipe
from haloq.api.sources.subjects import digest_of
from haloq.api.store.leases import Leases
from haloq.api.wire.errors import HaloqError
from haloq.api.wire.status import Worker
from support.documents import read_sheet
from support.service import chat_line, made_up_answer, store_of, write_jsonl

DAY = 86400


class CrashError(Exception):
    pass


class Nightly:
    def __init__(self, client, folder):
        self.schedules = Schedules(store_of(client).connection)
        self.leases = Leases(store_of(client).connection, "test", [], 60)
        self.source, self.output = folder / "in", folder / "in" / "results"
        self.source.mkdir()
        recipe = Recipe([str(self.source)], [Question("a", "What?"), Question("b", "Why?")])
        timetable = Timetable("0 2 * * *", "UTC")
        self.schedule = Schedule("n", recipe, timetable, str(self.output), "csv", settle_seconds=0)
        self.schedules.save(self.schedule)
        self.answered = []

    def edit(self, **changes):
        recipe = replace(self.schedule.recipe, **changes.pop("recipe", {}))
        self.schedule = replace(self.schedule, recipe=recipe, **changes)
        assert not self.schedules.save(self.schedule)

    def write(self, **texts):
        for name, text in texts.items():
            (self.source / name).write_text(text)

    def state(self):
        return self.schedules.state("n")

    def charge(self, scheduler="one"):
        assert self.schedules.lock("n", scheduler)
        return Charge(self.schedules, self.state(), scheduler)

    def work(self, requests=100):
        if answers := [made_up_answer(each) for each in self.leases.claim(1000, requests, 10**6)]:
            self.leases.finish(answers)
            self.answered += [result.custom_id for _, result in answers]

    def finish(self, pause=None, scheduler="one"):
        charge = self.charge(scheduler)
        charge.finish(outcome := carry_out(charge, pause or self.work))
        return outcome

    def fire(self, pause=None):
        """The outcome, and the first cell of each row of its results."""
        self.schedules.run_now("n")
        outcome = self.finish(pause)
        rows = read_sheet(self.output / outcome.output) if outcome.output else []
        return outcome, [next(iter(row.values())) for row in rows]


@pytest.fixture
def nightly(client, tmp_path):
    return Nightly(client, tmp_path)


def crash():
    raise CrashError


def test_two_schedulers_that_see_one_due_time_make_one_firing(nightly):
    seen = nightly.state()
    nightly.schedules.fire_if_due(seen, seen.next_due - 1)
    assert not nightly.state().unfinished
    for late in (0, 1):
        nightly.schedules.fire_if_due(seen, seen.next_due + late)
    assert [(each.due, each.missed) for each in nightly.state().unfinished] == [(seen.next_due, 0)]
    assert nightly.state().next_due == seen.next_due + DAY
    assert nightly.schedules.lock("n", "one") and not nightly.schedules.lock("n", "two")


def test_missed_firings_collapse_into_one(nightly):
    first = nightly.state().next_due
    for days in (3.5, 4, 5, 6):
        nightly.schedules.fire_if_due(nightly.state(), first + days * DAY)
    firings = [(each.due, each.missed) for each in nightly.state().unfinished]
    assert firings == [(first + 3 * DAY, 3), (first + 4 * DAY, 2)]
    totals = nightly.schedules.totals()
    assert (totals.firings, totals.missed, totals.overdue_seconds) == (2, 5, 0)


def test_a_clock_that_is_set_back_neither_repeats_a_firing_nor_stalls_the_schedule(nightly):
    first = nightly.state().next_due
    for now in (
        first,
        first - 60,
        first + 1,
        first - 5 * 3600,
        first + 2,
        first + 400 * DAY,
        first + 9,
        first + DAY,
    ):
        nightly.schedules.fire_if_due(nightly.state(), now)
        if nightly.state().unfinished:
            nightly.finish()
    assert [each.due for each in reversed(nightly.state().finished)] == [
        first,
        first + 400 * DAY,
        first + DAY,
    ]


def test_a_firing_takes_only_new_changed_and_failed_files(nightly):
    nightly.write(same="1", changing="2", broken="")
    outcome, files = nightly.fire()
    assert (files, outcome.succeeded, outcome.failed) == (["broken", "changing", "same"], 2, 1)
    times = (nightly.source / "changing").stat()
    nightly.write(same="1", changing="3", new="4")
    os.utime(nightly.source / "changing", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert nightly.fire()[1] == ["broken", "changing", "new"]
    (nightly.source / "broken").unlink()
    assert nightly.fire() == (Outcome("completed", unchanged=3), [])
    nightly.edit(recipe={"questions": [Question("c", "When?")]})
    assert nightly.fire()[1] == ["changing", "new", "same"]
    assert len(list(nightly.output.iterdir())) == 3


def test_files_that_are_being_written_wait_for_the_next_firing(nightly):
    nightly.edit(settle_seconds=1)
    nightly.write(growing="1", whole="2")

    def grow():
        nightly.write(growing=str(time.time()))
        time.sleep(0.05)
        nightly.work()

    with (nightly.source / "paused").open("w") as paused:
        print("half", file=paused, flush=True)
        outcome, files = nightly.fire(grow)
    assert (files, outcome.being_written) == (["whole"], 2)
    nightly.edit(settle_seconds=0)
    assert nightly.fire()[1] == ["growing", "paused"]


def test_a_missing_folder_fails_the_firing_and_forgets_nothing(nightly, tmp_path):
    nightly.write(a="1")
    nightly.fire()
    nightly.source.rename(tmp_path / "away")
    assert "No such file" in nightly.fire()[0].error
    assert nightly.schedules.totals().failed == 1
    assert not nightly.source.exists()  # though the output folder lies in it
    (tmp_path / "away").rename(nightly.source)
    assert nightly.fire()[0].unchanged == 1


def test_another_scheduler_finishes_a_firing_and_the_next_repeats_none_of_it(nightly):
    nightly.write(a="1", b="2")
    nightly.schedules.run_now("n")
    first = nightly.charge()
    with pytest.raises(CrashError):
        carry_out(first, crash)
    nightly.work(requests=1)
    assert not list(nightly.output.iterdir())
    nightly.write(c="3")
    nightly.schedules.run_now("n")
    nightly.schedules.unlock("n", "one")
    assert [nightly.finish(scheduler="two").succeeded for _ in range(2)] == [2, 1]
    assert nightly.answered == ["a#a", "a#b", "b#a", "b#b", "c#a", "c#b"]
    with pytest.raises(NotInChargeError):
        first.finish(Outcome("completed"))


def test_a_file_that_changes_after_the_plan_is_left_to_the_next_firing(nightly, monkeypatch):
    nightly.write(a="1", b="2", c="3")
    nightly.schedules.run_now("n")
    with monkeypatch.context() as patch, pytest.raises(CrashError):
        patch.setattr(Charge, "report", lambda *_: crash())
        nightly.finish()
    nightly.write(a="4")
    (nightly.source / "b").unlink()
    rows = read_sheet(nightly.output / nightly.finish().output)
    assert [row["status"] for row in rows] == ["error", "error", "ok"]
    assert nightly.fire()[1] == ["a"]


def test_results_that_cannot_be_written_hold_the_firing_up_and_are_not_lost(nightly):
    nightly.write(a="1")

    def block_the_output():
        nightly.output.rmdir()
        nightly.output.touch()
        nightly.work()

    with pytest.raises(HaloqError, match="output folder"):
        nightly.fire(block_the_output)
    nightly.output.unlink()
    nightly.output.mkdir()
    assert nightly.finish(crash).succeeded == 1


def test_a_cancelled_batch_ends_its_firing_and_the_rest_is_taken_again(nightly, client):
    nightly.write(a="1", b="2")

    def cancel():
        nightly.work(requests=3)
        client.cancel(next(client.batches()).id)

    assert nightly.fire(cancel)[0].status == "cancelled"
    assert nightly.fire()[1] == ["b"]


def test_a_limit_is_not_used_up_by_files_that_always_fail(nightly):
    nightly.edit(recipe={"limit": 1})
    nightly.write(a="", b="1", c="2")
    assert [nightly.fire()[1] for _ in range(4)] == [["a"], ["b"], ["c"], ["a"]]


def test_rows_and_lines_are_known_by_content(nightly):
    table, lines = nightly.source / "t.csv", nightly.source / "l.jsonl"
    nightly.edit(recipe={"places": [str(table)]})
    table.write_text("text\nx\ny\n")
    assert nightly.fire()[1] == ["1", "2"]
    table.write_text("text\nw\nx\ny\nx\n")
    assert nightly.fire()[1] == ["1", "4"]
    nightly.edit(recipe={"places": [str(lines)], "questions": []})
    write_jsonl(lines, [chat_line("p"), chat_line("q")])
    assert nightly.fire()[1] == ["p", "q"]
    write_jsonl(lines, [chat_line("p"), chat_line("q", "Bye")])
    assert nightly.fire()[1] == ["q"]


def test_removing_a_schedule_cancels_its_batch_and_leaves_no_key(nightly, client, redis_server):
    nightly.write(a="1")
    with pytest.raises(CrashError):
        nightly.fire(crash)
    nightly.schedules.remove("n")
    assert [batch.status for batch in client.batches()] == ["cancelled"]
    assert not redis_server.admin.keys("haloq:schedule:*")


def test_adding_or_changing_one_question_asks_only_that(nightly):
    nightly.write(x="1")
    nightly.fire()
    nightly.write(y="2")
    nightly.edit(
        recipe={"questions": [Question("renamed", "What?"), Question("b", "How?"), Question("c", "Who?")]}
    )
    outcome, _ = nightly.fire()
    assert nightly.answered[2:] == ["x#b", "x#c", "y#renamed", "y#b", "y#c"]
    x, y = read_sheet(nightly.output / outcome.output)
    assert (x["renamed"], x["b"], x["status"], y["renamed"]) == ("", "answer", "ok", "answer")
    assert x["notes"].startswith("renamed: unchanged") and nightly.fire()[0].unchanged == 2


def test_the_table_has_the_current_answers_of_all_files(nightly):
    def table():
        return [(row[0], *row[-3:-1]) for row in openpyxl.load_workbook(path).active.values][1:]

    nightly.write(old="1", gone="2")
    nightly.fire()
    nightly.edit(table=str(path := nightly.source / "all.xlsx"))
    nightly.write(empty="")
    assert nightly.fire()[1] == ["empty", "gone", "old"]
    assert table() == [("empty", None, "error"), ("gone", "answer", "ok"), ("old", "answer", "ok")]
    (nightly.source / "gone").unlink()
    nightly.write(empty="3", old="4")
    nightly.edit(recipe={"limit": 1})
    with path.open("rb") as earlier:
        assert nightly.fire()[1] == ["old"]
        assert openpyxl.load_workbook(earlier).active.max_row == 4  # whoever has it open keeps a whole file
    assert table() == [("empty", None, "unfinished"), ("old", "answer", "ok")]
    nightly.answered.clear()
    nightly.edit(recipe={"limit": None, "questions": [Question("c", "Who?"), Question("b", "Why?")]})
    nightly.fire()
    assert nightly.answered == ["empty#c", "empty#b", "old#c"]
    assert table() == [("empty", "answer", "ok"), ("old", "answer", "ok")]


def test_a_table_that_cannot_be_replaced_holds_nothing_up(nightly):
    nightly.write(a="1")
    nightly.edit(table=str(path := nightly.output / "all.csv"))
    path.mkdir(parents=True)
    assert "the table was not replaced" in nightly.fire()[0].error
    path.rmdir()
    assert nightly.fire()[0] == Outcome("completed", unchanged=1)
    assert [row["b"] for row in read_sheet(path)] == ["answer"]


def test_a_schedule_of_format_1_asks_only_a_question_that_is_added_to_it(nightly, redis_server):
    nightly.write(x="1")
    recipe = nightly.schedule.recipe
    asking = dict.fromkeys(["system", "max_tokens", "temperature", "reasoning_effort", "detail", "model"])
    questions = [asdict(question) for question in recipe.questions]
    stored = {name: asdict(nightly.schedule)[name] for name in ("name", "timetable", "output")}
    stored["recipe"] = {"places": recipe.places, "questions": questions, "asking": asking, "limit": None}
    redis_server.admin.hset(
        "haloq:schedule:n", "schedule", json.dumps(stored | {"version": 1, "as_csv": True})
    )
    version = digest_of(json.dumps([questions, asking]) + hashlib.sha256(b"1").hexdigest())
    redis_server.admin.hset("haloq:schedule:n:done", "1:x", version)
    assert (nightly.state().schedule.format, nightly.state().schedule.recipe.asking) == ("csv", Asking())
    nightly.edit(recipe={"questions": [*recipe.questions, Question("c", "Who?")]})
    nightly.fire()
    assert nightly.answered == ["x#c"]


def test_a_file_that_no_worker_has_the_context_for_fails_alone(nightly):
    nightly.write(long="1", short="2")

    def work():
        nightly.leases.renew([], Worker("test", [], "working", 0.0, context=1000))
        claimed = nightly.leases.claim(1000, 100, 10**6)
        long = [each for each in claimed if each.packed.unpack()[0].custom_id.startswith("long")]
        nightly.leases.release([(each, 5000) for each in long])
        nightly.leases.finish([made_up_answer(each) for each in claimed if each not in long])

    outcome, _ = nightly.fire(work)
    long, short = read_sheet(nightly.output / outcome.output)
    assert (outcome.status, long["status"], short["status"]) == ("completed", "error", "ok")
    assert "needs a context of 5,000 tokens, and the largest worker has 1,000" in long["notes"]


def test_a_line_for_a_model_that_nobody_serves_holds_up_no_later_firing(nightly):
    lines = [chat_line("typo", model="nobody's"), chat_line("sound")]
    nightly.edit(recipe={"places": [str(write_jsonl(nightly.source / "in.jsonl", lines))], "questions": []})
    events = [
        lambda: nightly.schedules.run_now("n"),  # with no worker yet, no line is given up
        lambda: None,
        lambda: nightly.leases.renew([], Worker("test", [], "working", 0.0, context=1000)),
    ]
    outcome, _ = nightly.fire(lambda: events.pop(0)() if events else nightly.work())
    typo, sound = read_sheet(nightly.output / outcome.output)
    assert not events and (outcome.status, typo["status"], sound["status"]) == ("completed", "error", "ok")
    assert "no running worker serves the model" in typo["notes"]


def test_results_that_left_a_full_redis_reach_the_file_after_a_crash(nightly, redis_server):
    nightly.write(**{f"{number}.txt": f"Text {number}" for number in range(3)})
    nightly.schedules.run_now("n")

    def work_until_one_is_moved():
        if list(nightly.output.glob(".batch_*")):
            crash()
        nightly.work(1)
        redis_server.admin.config_set("maxmemory", int(1.5 * redis_server.admin.info()["used_memory"]))

    with pytest.raises(CrashError):
        nightly.finish(work_until_one_is_moved)
    outcome = nightly.finish()
    assert (outcome.succeeded, len(nightly.answered)) == (3, 6)
    assert len(read_sheet(nightly.output / outcome.output)) == 3 and not list(nightly.output.glob(".batch_*"))
