from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from haloq.api import HaloqError
from haloq.worker.service.hours import Hours

BERLIN = ZoneInfo("Europe/Berlin")


def at(clock):
    return datetime.fromisoformat(clock).replace(tzinfo=BERLIN).timestamp()


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("22:00-07:00", ["01-04 22:00", "01-04 06:59"], ["01-04 07:00", "01-04 21:59"]),
        ("9-17", ["01-10 09:00"], ["01-10 17:00"]),
        ("Mon-Fri 19:00 – 07:00, sat-sun", ["01-05 06:00", "01-10 23:59"], ["01-04 06:00", "01-08 12:00"]),
        ("fri-monday 00:00-24:00", ["01-04 23:59", "01-08 00:00"], ["01-05 00:00"]),
        ("sun 23:00-01:00", ["01-04 00:30"], ["01-10 00:30"]),
    ],
)
def test_hours_go_by_the_clocks_of_their_zone(text, inside, outside):
    hours = Hours.parse(text, BERLIN)  # 4 January 2027 is a Monday
    assert [clock for clock in inside + outside if hours.include(at(f"2027-{clock}"))] == inside


def test_a_start_that_the_clocks_skip_comes_when_they_have_jumped():
    assert Hours.parse("02:30-05:00", BERLIN).next_start(at("2027-03-28 01:00")) == at("2027-03-28 03:00")
    assert Hours.parse("sun 02:10-02:20", BERLIN).next_start(at("2027-03-28 01:00")) == at("2027-04-04 02:10")


@pytest.mark.parametrize("text", [" ", "nights", "9", "25:00-03:00", "9:60-11", "8-8", "9-17,", "9am-5pm"])
def test_unclear_hours_are_refused(text):
    with pytest.raises(HaloqError, match="--hours"):
        Hours.parse(text, BERLIN)
