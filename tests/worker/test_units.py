import pytest

from haloq.api.wire.errors import HaloqError
from haloq.worker.units import format_duration, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("92GiB", 92 * 2**30), ("1.5 mib", 3 * 2**19), ("2GB", 2 * 10**9), ("4096", 4096)],
)
def test_sizes(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1e9", "12 parsecs", "1,5GiB", "９GiB"])
def test_what_is_no_size_is_refused_with_an_example(text):
    with pytest.raises(HaloqError, match="92GiB"):
        parse_size(text)


def test_durations():
    assert [parse_duration(text) for text in ("90", "0.5s", "10m", "7d")] == [90, 0.5, 600, 604_800]
    assert [format_duration(seconds) for seconds in (3.14, 59.99, 7260)] == [
        "3.1 seconds",
        "1 minute",
        "2 hours and 1 minute",
    ]
