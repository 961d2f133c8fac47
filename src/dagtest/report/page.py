"""The data that the page's script shows."""

import base64
import gzip
import json
import re
from typing import Any

from dagtest.report.records import Record

LONGEST_TEXT, LONGEST_UNPACKED = 50_000, 4_000_000


def embedded(data: Record) -> str:
    """JSON that no text in it can break out of. A large report is gzipped, so that it stays easy to pass on."""
    text = json.dumps(_prepared(data), separators=(",", ":"))
    if len(text) > LONGEST_UNPACKED:
        return json.dumps(base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode())
    return text.replace("<", "\\u003c")


def printable(text: str) -> str:
    """Without colour codes, and with each other control character spelt out."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    return re.sub(r"[\0-\x08\x0b\x0c\x0e-\x1f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def _prepared(value: Any, key: str = "") -> Any:
    """Users' values become text, and what is keyed by their names a list: JavaScript would round and reorder them."""
    if key in ("output", "conf"):
        return None if value is None else _shown(value or json.dumps(value))
    if key in ("xcoms", "rendered", "detail"):
        unset: Any = (None, "", [], {}) if key == "rendered" else ()
        return [[_shown(name), _shown(each)] for name, each in value.items() if each not in unset]
    if key == "tasks":
        return [{"id": task_id, **_prepared(task)} for task_id, task in value.items()]
    if isinstance(value, dict):
        return {name: _prepared(each, name) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_prepared, value)]
    return _shown(value) if isinstance(value, str) else value


def _shown(value: Any) -> str:
    indent = 2 if len(repr(value)) > 100 else None
    text = printable(value if isinstance(value, str) else json.dumps(value, indent=indent, ensure_ascii=False))
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - LONGEST_TEXT:,} more characters are in runs.json]\n{text[-half:]}"
