"""Values as people type them in YAML: `NO`, `0150`, `12:30` and `2024-01-01` stay text."""

import json
import re
from typing import Any

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class Bare(str):
    """A value written without quotes. It is text, unless it is part of something that becomes JSON."""


def looks_typed(text: str) -> bool:
    return text.lower() in _WORDS or _JSON_NUMBER.fullmatch(text) is not None


def typed(value: Any) -> Any:
    """`value`, with JSON's types for whatever was written as JSON writes a number, a boolean or null."""
    if isinstance(value, dict):
        return {key: typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Bare):
        return value
    if not _JSON_NUMBER.fullmatch(value):
        return _WORDS.get(value.lower(), str(value))
    number = json.loads(value)
    return str(value) if abs(number) == float("inf") else number  # Such as the commit 123e4567.
