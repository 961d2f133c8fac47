"""What differs between two runs of the same code: ids, temporary paths and readings of the clock."""

import functools
import json
import re
from datetime import UTC, datetime
from typing import Any

from dagtest.report.records import Record

JITTER_SECONDS = 30

_MOMENT = r"\d{4}-?\d\d-?\d\d[T _-]?\d\d[:_-]?\d\d[:_-]?\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?"
_EPOCH = r"[12]\d{9}(?:\d{3}){0,3}(?:\.\d+)?"
_TEMPORARY = r"/tmp/[\w.-]*(?![\d_]{8})[a-z\d_]{8}(?![\w-])"
# These may be noise or not: only the other side's value tells.
_DOUBTFUL = re.compile(rf"({_TEMPORARY}|(?<![\d.])(?:{_MOMENT}|{_EPOCH})(?!\d))")
_MASKS = {
    rf"(?:manual|scheduled|backfill|[a-z]{{5,8}}_triggered)__{_MOMENT}(?:_[A-Za-z\d]{{8}}\b)?": "<run id>",
    r"(?i)[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}": "<id>",
    r"(?<![\da-f])[\da-f]{12}4[\da-f]{3}[89ab][\da-f]{15}(?![\da-f])": "<id>",
    r"(?<=--)(?:[\da-f]{32}|<id>)": "<boundary>",
    r"(?<= at )0x[\da-f]+": "<address>",
    r"\b(localhost|127\.0\.0\.1):[3-6]\d{4}\b": r"\1:<port>",
    r"/tmp/pytest-of-[^/]+/pytest-\d+(?:/popen-gw\d+)?/[\w.-]+": "<tmp>",
    r"\btmp(?:\.[A-Za-z\d]{10}|[a-z\d_]{8})\b": "<tmp>",
}
_as_json = json.JSONEncoder(sort_keys=True, ensure_ascii=False).encode


def steady(value: Any) -> str:
    """`value` as one line of JSON, with its ids and temporary names masked."""
    return _masked(_as_json(value))


@functools.cache  # A value is compared several times, and the masks take nearly all of a diff's time.
def _masked(text: str) -> str:
    for pattern, mask in _MASKS.items():
        text = re.sub(pattern, mask, text)
    return text


def outline(value: Any) -> str:
    """`value` without anything that could be noise. Values that are `alike` have the same outline."""
    return _DOUBTFUL.sub("", steady(value))


def alike(a: Any, b: Any, runs: tuple[Record, Record] | None = None) -> bool:
    """Whether only noise tells two values apart."""
    if _as_json(a) == _as_json(b):  # Not `a == b`, to which 1 is True.
        return True
    left, right = (_DOUBTFUL.split(steady(value)) for value in (a, b))
    if runs is None or left[::2] != right[::2]:
        return left == right
    return all(old == new or _is_noise(old, new, runs) for old, new in zip(left[1::2], right[1::2], strict=True))


def _is_noise(old: str, new: str, runs: tuple[Record, Record]) -> bool:
    if "/" in old + new:  # tempfile ends a name with eight random characters.
        return old[:-8] == new[:-8] and sum(map(str.__eq__, old[-8:], new[-8:])) <= 3
    first, second = _clock_reading(old, runs[0]), _clock_reading(new, runs[1])
    return first is not None and second is not None and abs(first - second) <= JITTER_SECONDS


def _clock_reading(text: str, run: Record) -> float | None:
    """The time that `text` gives, as a date or as seconds or less since 1970, if it lies within the run."""
    digits, zone = re.sub(r"\D", "", text), re.search(r"[+-]\d\d:\d\d$", text)
    try:
        moment = datetime.strptime(digits[:14], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
        readings = [(datetime.fromisoformat(text) if zone else moment).timestamp()]
    except ValueError:
        readings = []
    start = int(datetime.fromisoformat(run["started"]).timestamp())
    return next((each for each in [*readings, int(digits[:10])] if 0 <= each - start <= run["elapsed"] + 2), None)
