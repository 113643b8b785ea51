"""Real schedulers on a real clock. The test is the worker."""

import json
from itertools import pairwise

from haloq.api.schedules.store import Schedules
from haloq.api.store.leases import Leases
from support.service import made_up_answer, read_jsonl, store_of, wait_until


def test_two_schedulers_fire_each_due_time_once_through_kills_and_an_outage(
    haloq, redis_server, client, tmp_path
):
    (folder := tmp_path / "in").mkdir()
    for name in "ab":
        (folder / name).write_text(name)
    redis, schedules = ["--redis", redis_server.url], Schedules(store_of(client).connection)
    redis_server.admin.config_set("appendfsync", "always")
    schedulers = [haloq.start("scheduler", *redis) for _ in range(2)]
    add = ["schedule", "add", "n", folder, "--prompt", "?", "--output", tmp_path / "out", "--settle", "0s"]
    haloq(*add, "--cron", "* * * * * *", *redis)
    wait_until(lambda: [batch for batch in client.batches() if batch.sealed])
    in_charge, spare = sorted(schedulers, key=lambda each: "firing 1," not in each.stderr)
    in_charge.kill()
    spare.wait_for("firing schedules")
    redis_server.kill()
    spare.wait_for("goes on trying")
    redis_server.start()
    (folder / "c").write_text("c")
    leases, answered = Leases(store_of(client).connection, "test", [], 60), []

    def work():
        if answers := [made_up_answer(each) for each in leases.claim(1000, 9, 10**6)]:
            leases.finish(answers)
            answered.extend(result.custom_id for _, result in answers)
        return len(schedules.state("n").finished) >= 3

    wait_until(work)
    spare.process.terminate()
    spare.finish()
    assert answered == ["a", "b", "c"]
    results = [
        [line["custom_id"] for line in read_jsonl(path)] for path in sorted((tmp_path / "out").iterdir())
    ]
    assert results == [["a", "b"], ["c"]]
    (listed,) = json.loads(haloq("schedule", "list", "--json", *redis).stdout)
    firings = [*reversed(listed["finished"]), *listed["unfinished"]]
    assert all(earlier["due"] < later["due"] for earlier, later in pairwise(firings))
    # Every second since the first firing has a firing, or is counted by one as missed.
    assert 1 + sum(1 + each["missed"] for each in firings[1:]) == listed["next_due"] - firings[0]["due"]
    wait_until(lambda: schedules.totals().overdue_seconds > 0)


def test_run_now_needs_no_scheduler_and_a_missing_folder_fails_it(haloq, redis_server, tmp_path):
    redis = ["--redis", redis_server.url]
    add = [
        "schedule",
        "add",
        "n",
        tmp_path / "gone",
        "--prompt",
        "?",
        "--cron",
        "@daily",
        "-o",
        tmp_path / "out",
    ]
    assert "warning: cannot read" in haloq(*add, *redis).stderr
    assert "No such file" in haloq("schedule", "run-now", "n", *redis, status=2).stderr
    assert "(run-now), failed: cannot read" in haloq("schedule", "list", *redis).stdout
    haloq("schedule", "remove", "n", *redis)
    assert "there is no schedule" in haloq("schedule", "run-now", "n", *redis, status=2).stderr
