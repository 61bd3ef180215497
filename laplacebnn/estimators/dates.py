"""Dates that are written as text, and their time zones."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from dateutil import parser
from numpy import ndarray

DATE = "datetime64[ms]"

_YEAR = r"(?<!\d)(1[6-9]|2[01])\d\d(?!\d)"
_MONTH = r"(0?[1-9]|1[0-2])"
_DAY = r"\d\d?(?!\d)(st|nd|rd|th)?"
_MONTH_NAME = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?"
    r"|dec(ember)?)"
)
_WEEKDAY = r"(mon|tue|wed|thu|fri|sat|sun|(mon|tues|wednes|thurs|fri|satur|sun)day)"
# Other names of zones are ambiguous, as IST is, and dateutil reads GMT+3 as three hours behind.
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?( ?(z|utc|gmt)(?![-+])| ?[-+]\d\d:?\d\d)?"
_WORDS = rf"(?=.*{_MONTH_NAME})(?=.*{_YEAR})({_TIME}|{_YEAR}|{_DAY}|{_MONTH_NAME}|{_WEEKDAY}|of|at|[ ,./-])+"
_YEAR_FIRST = rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}([ T]{_TIME})?"

#: The spellings that have one reading. The end of a week, as pandas writes it after a slash, is not needed.
ISO = re.compile(r"(\d{4}-\d\d-\d\d(?:[ T].+)?|\d{4}-W\d\d(?:-\d)?)(?:/\d{4}-\d\d-\d\d)?")
SPELLED = re.compile(rf"{_WORDS}|{_YEAR_FIRST}|{_YEAR}[-/]{_MONTH}|{_MONTH}[-/]{_YEAR}", re.IGNORECASE)
QUARTER = re.compile(rf"{_YEAR}[- ]?Q[1-4]|Q[1-4][- /]?{_YEAR}", re.IGNORECASE)
#: The spellings that are dates but have no certain reading, by the cause.
UNCERTAIN = {
    "the order of day and month is not certain": r"\d{1,4}([/-])\d\d?\1\d{1,4}([ T,].+)?|\d\d?\. ?\d\d?\. ?\d{4}( .+)?",
    "it is not certain which number is the year, or in which century": (
        rf"(\d\d?[-/ ]?)?{_MONTH_NAME}\.?[-/ ]?(\d\d?,? )?'?\d\d( {_TIME})?|\d\d\.\d\d\.\d\d( {_TIME})?"
    ),
    "only English names of months, and zones as offsets, are read": (
        rf"\d\d?\.?[-/ ](de )?[^\W\d]{{3,}}\.?[-/ ](de )?{_YEAR}(,? \d\d?:.+)?|{_WORDS} [a-z]{{3,4}}([-+][\d:]+)?"
    ),
}


def _tidy(text: str) -> str:
    return " ".join(text.split())


def is_date(text: str) -> bool:
    """Return whether the text is spelled as a date, a week, a month or a quarter, in a way that has one reading."""
    return len(text) < 100 and any(pattern.fullmatch(_tidy(text)) for pattern in (ISO, SPELLED, QUARTER))


def is_span_of_years(text: str) -> bool:
    """Return whether the text may be a season, as 2010-11 is."""
    match = re.fullmatch(r"\d\d(\d\d)[-/](\d\d)", text.strip())
    return match is not None and (int(match[1]) + 1) % 100 == int(match[2])


def why_uncertain(text: str) -> str | None:
    """Return why this date cannot be read, or None if it can, or is no date."""
    if len(text) >= 100 or is_date(text):
        return None
    return next((cause for cause, form in UNCERTAIN.items() if re.fullmatch(form, _tidy(text), re.IGNORECASE)), None)


def parse_date(text: str) -> datetime.datetime:
    """Return the time at which a date, a week, a month or a quarter begins."""
    text = _tidy(text)
    if match := ISO.fullmatch(text):
        return datetime.datetime.fromisoformat(match[1])
    if QUARTER.fullmatch(text):
        year, quarter = sorted(map(int, re.findall(r"\d+", text)), reverse=True)
        return datetime.datetime(year, 3 * quarter - 2, 1)
    if is_date(text):
        return parser.parse(text, default=datetime.datetime(2000, 1, 1))
    if cause := why_uncertain(text):
        raise ValueError(f"in {text!r} {cause}")
    return datetime.datetime.fromisoformat(text)


def as_dates(name: str, items: Sequence[Any]) -> tuple[ndarray, bool]:
    """Return column `name`'s dates, with NaT for None, and whether they had time zones, for which they are in UTC."""
    zones = {getattr(item, "tzinfo", None) is not None for item in items if item is not None}
    if len(zones) > 1:
        raise ValueError(f"Column {name!r} of X holds times with a time zone and times without. Give them all one.")
    if True in zones:
        items = [item and item.astimezone(datetime.UTC).replace(tzinfo=None) for item in items]
    return np.array(items, dtype=DATE), True in zones
