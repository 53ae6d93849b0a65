from datetime import UTC, datetime, timedelta

import pytest

from wakegate.operations.overview import WINDOWS
from wakegate.web.console import charts, wording

NOW = datetime(2030, 3, 9, 14, 30, tzinfo=UTC)


def test_small_costs_and_shares_never_read_as_none_or_all():
    assert list(map(wording.dollars, (0, 0.00001, 0.0042, 1234.5))) == [
        "$0.00",
        "<$0.0001",
        "$0.0042",
        "$1,234.50",
    ]
    shares = (0, 1e-6, 0.5, 0.9987, 0.999999, 1)
    assert list(map(wording.percent, shares)) == ["0%", "<0.01%", "50%", "99.87%", ">99.99%", "100%"]


def test_a_diff_marks_lines_and_tells_a_number_from_its_text():
    assert wording.diff("a\nb", "a\nc") == [(" ", "a"), ("-", "b"), ("+", "c")]
    assert wording.diff(1, "1") == [("-", "1"), ("+", '"1"')]
    assert wording.diff(None, False) == [("+", "false")]


@pytest.mark.parametrize("window", WINDOWS.values())
def test_the_last_period_of_a_window_is_under_way(window):
    starts = window.starts(NOW)
    assert starts[-1] <= NOW < starts[-1] + timedelta(hours=window.hours)
    assert starts == sorted(set(starts))


def test_columns_are_stacked_to_scale():
    starts = WINDOWS["24h"].starts(NOW)[:2]
    chart = charts.stacked(starts, {"a": [10, 0], "b": [25, 20]}, wording.number, 1)
    assert chart.marks == [(0, "40"), (50, "20"), (100, "0")]
    assert [column.pieces for column in chart.columns] == [
        [("a", 75, 25), ("b", 12.5, 62.5)],
        [("b", 50, 50)],
    ]
    assert charts.stacked(starts, {"a": [0, 0]}, wording.number, 1) is None
