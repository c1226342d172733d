import pandas as pd
import pytest

from foldwise.core.errors import UsageError
from foldwise.core.tables import parse_times

DAYS = pd.Series(pd.to_datetime(["2024-02-03", "2024-01-31", "2023-12-01", "2024-02-03"], utc=True))
SPELLINGS = "%Y-%m-%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%Y|%Y/%m/%d|%d %b %Y|%B %d, %Y|%d-%b-%y|%m/%d/%y|%d/%m/%Y %I:%M %p"


def parse(*texts, **options):
    return parse_times(pd.Series(texts, name="day"), **options).tolist()


@pytest.mark.parametrize("spelling", SPELLINGS.split("|"))
def test_every_spelling_gives_the_same_days(spelling):
    assert parse(*DAYS.dt.strftime(spelling)) == DAYS.tolist()


def test_zones_and_numbers_sort_by_time():
    east, west = parse("2024-01-01T12:00+09:00", "2024-01-01T08:00Z")
    assert west - east == pd.Timedelta(hours=5)
    assert parse("10", "9") == parse(10, 9) == [10, 9]


def test_an_ambiguous_column_needs_its_order():
    with pytest.raises(UsageError, match=r"01 February 2024 or 02 January 2024\. Say which with --date-order"):
        parse("01/02/2024", "03/04/2024")
    assert parse("02/03/2024", date_order="mdy") == parse("24/02/03", date_order="ymd") == [DAYS[0]]


@pytest.mark.parametrize("odd", ["01/31/2024", "30/02/2024", "soon", "May", "10:30", "", None])
def test_what_is_no_date_like_the_others_is_named(odd):
    with pytest.raises(UsageError, match=r"day has .* row 3"):
        parse("31/01/2024", "25/01/2024", odd)
