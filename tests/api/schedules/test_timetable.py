from datetime import datetime
from itertools import islice

import pytest

from haloq.api.schedules.timetable import Timetable
from haloq.api.wire.errors import HaloqError


def due(cron, start, count):
    timetable = Timetable(cron, "Europe/Berlin")
    return [
        timetable.show(each)[5:]
        for each in islice(timetable.after(datetime.fromisoformat(start).timestamp()), count)
    ]


def test_a_time_that_the_spring_skips_is_due_when_the_gap_ends():
    assert due("0,30 2 * * *", "2027-03-27T02:15+01:00", 3) == [
        "03-27 02:30:00 CET",
        "03-28 03:00:00 CEST",
        "03-29 02:00:00 CEST",
    ]


@pytest.mark.parametrize("start", ["02:30+02:00", "02:59+02:00", "02:10+01:00", "02:30+01:00"])
def test_a_time_that_the_autumn_repeats_is_due_once(start):
    assert due("30 2 * * *", "2027-10-31T00:00+02:00", 1) == ["10-31 02:30:00 CEST"]
    assert due("30 2 * * *", f"2027-10-31T{start}", 1) == ["11-01 02:30:00 CET"]


def test_an_hourly_schedule_keeps_its_pace_through_the_change():
    assert due("@hourly", "2027-10-31T01:30+02:00", 3) == [
        "10-31 02:00:00 CEST",
        "10-31 02:00:00 CET",
        "10-31 03:00:00 CET",
    ]


@pytest.mark.parametrize(
    ("cron", "zone", "message"),
    [
        ("0 25 * * *", "UTC", "bad hour"),
        ("nightly", "UTC", "number of fields"),
        ("0 0 30 2 *", "UTC", "day-of-month"),
        ("0 2 * * *", "Berlin", "time zone 'Berlin' is unknown"),
        ("0 2 * * *", "../etc", "is unknown"),
    ],
)
def test_a_bad_timetable_names_its_fault(cron, zone, message):
    with pytest.raises(HaloqError, match=message):
        next(Timetable(cron, zone).after(0))
