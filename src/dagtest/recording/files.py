"""The recording format: reading it, with errors that name the line, and writing it."""

import base64
import json
import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import responses as reasons
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from dagtest.errors import DagtestError, did_you_mean
from dagtest.recording.exchange import Exchange, Headers, Reply, Sent, as_text, charset, header, without
from dagtest.scalars import Bare, looks_typed, typed

VERSION = 1
MAX_MEGABYTES = 50
MAX_DEPTH = 100

_BODY_KEYS = ("json", "layout", "text", "base64")
_CONTENT_TYPES = {"json": "application/json", "text": "text/plain; charset=utf-8"}
_LAYOUTS: dict[str, dict[str, Any]] = {
    "spaced": {},
    "compact": {"separators": (",", ":")},
    "indent2": {"indent": 2},
    "indent4": {"indent": 4},
}


@dataclass
class Recording:
    exchanges: list[Exchange]
    recorded_at: datetime | None = None


class _Fields(dict[str, Any]):
    line = 1


class _Malformed(Exception):
    """Takes the line and the cause."""


def read(path: Path, shown: str) -> Recording:
    try:
        if path.stat().st_size > MAX_MEGABYTES * 2**20:
            raise DagtestError(f"{shown} is larger than {MAX_MEGABYTES} MB, the limit for a recording.")
        return _recording(_parse(path.read_bytes()), shown)
    except _Malformed as error:
        line, cause = error.args
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        since = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = " Put a URL in quotes." if "flow mapping" in since else " Use no tabs." * (b"\t" in path.read_bytes())
        cause = f"this is not valid YAML: {error.problem}{since}.{hint}"
    except yaml.reader.ReaderError as error:
        line, cause = path.read_bytes()[: error.position].count(b"\n") + 1, f"{error.reason}. Save the file as UTF-8."
    except OSError as error:
        raise DagtestError(f"{shown} cannot be read: {error.strerror}.") from None
    raise DagtestError(f"{shown}, line {line}: {cause}")


def _parse(source: bytes) -> Any:
    """Builds from the parser's events, so that depth and aliases are refused before they cost anything."""
    documents: list[Any] = []
    stack: list[tuple[list[Any], int]] = [(documents, 1)]
    for event in yaml.parse(source, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.ScalarEvent):
            stack[-1][0].append(Bare(event.value) if event.implicit[0] else event.value)
        elif isinstance(event, yaml.CollectionStartEvent | yaml.AliasEvent):
            stack.append(([], line := event.start_mark.line + 1 if event.start_mark else 0))
            if isinstance(event, yaml.AliasEvent):
                raise _Malformed(line, f"a recording takes no aliases. Write *{event.anchor} out.")
            if len(stack) > MAX_DEPTH:
                raise _Malformed(line, f"this is nested more than {MAX_DEPTH} deep.")
        elif isinstance(event, yaml.CollectionEndEvent):
            items, line = stack.pop()
            stack[-1][0].append(_pair_up(items, line) if isinstance(event, yaml.MappingEndEvent) else items)
    documents = [document for document in documents if document]
    if documents[1:]:
        raise _Malformed(getattr(documents[1], "line", 1), "a recording is one YAML document, and this is a second.")
    return documents[0] if documents else _Fields()


def _pair_up(items: list[Any], line: int) -> _Fields:
    fields = _Fields()
    fields.line = line
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str) or key in fields:
            raise _Malformed(line, f"{key!r} is given twice." if isinstance(key, str) else "a key must be text.")
        fields[str(key)] = value
    return fields


def _fields(value: Any, what: str, line: int, keys: tuple[str, ...]) -> _Fields:
    if not isinstance(value, _Fields):
        raise _Malformed(line, f"expected {what}: a mapping with keys such as {keys[0]!r} and {keys[1]!r}.")
    for key in value:
        if key not in keys:
            hint = "A body is `json`, `text` or `base64`." if key == "body" else did_you_mean(key, keys)
            raise _Malformed(value.line, f"{what} takes no {key!r}. {hint}")
    return value


def _scalar(fields: _Fields, key: str, default: str, pattern: str = "(?s).*", expected: str = "text") -> str:
    value = fields.get(key, default)
    if not isinstance(value, str) or not re.fullmatch(pattern, value):
        raise _Malformed(fields.line, f"`{key}` must be {expected}, not {value!r:.60}.")
    return str(value)


def _recording(document: Any, shown: str) -> Recording:
    if isinstance(document, _Fields):
        version = int(_scalar(document, "version", "1", r"[1-9]\d{0,8}", "a whole number"))
        if version > VERSION:
            raise _Malformed(document.line, f"format version {version} is newer than this dagtest reads. Upgrade it.")
    top = _fields(document, "a recording", 1, ("version", "exchanges", "recorded_at"))
    if not isinstance(entries := top.get("exchanges") or [], list):
        raise _Malformed(getattr(entries, "line", 1), "`exchanges` must be a list: start each with `- request:`.")
    exchanges = [_exchange(entry, top.line, shown) for entry in entries]
    if not (stamp := _scalar(top, "recorded_at", "")):
        return Recording(exchanges)
    try:
        moment = datetime.fromisoformat(stamp)
    except ValueError:
        raise _Malformed(top.line, f"`recorded_at` must be like 2025-03-01T09:30:00Z, not {stamp!r}.") from None
    return Recording(exchanges, moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC))


def _exchange(entry: Any, line: int, shown: str) -> Exchange:
    entry = _fields(entry, "an exchange", line, ("request", "response", "times"))
    asked = _fields(entry.get("request"), "a `request`", entry.line, ("method", "url", *_BODY_KEYS))
    keys = ("status", *_BODY_KEYS, "headers", "reason", "error")
    given = _fields(entry.get("response"), "a `response`", entry.line, keys)
    url = _scalar(asked, "url", "", r"(?i)\s*https?://[^/\s].*\s*", "a whole URL, from http:// or https://").strip()
    method = _scalar(asked, "method", "GET", "[A-Za-z-]+", "a word such as GET").upper()
    try:
        urlsplit(url).port  # noqa: B018
    except ValueError as error:
        raise _Malformed(asked.line, f"`url` cannot be read: {error}.") from None
    times = int(_scalar(entry, "times", "1", r"[1-9]\d{0,8}", "a whole number above 0"))
    return Exchange(Sent(method, url, [], _body(asked, [])), _reply(given), times, f"{shown}, line {entry.line}")


def _reply(given: _Fields) -> Reply:
    if "error" in given:
        if len(given) > 1:
            raise _Malformed(given.line, "a response with `error` takes nothing else.")
        return Reply(error=_scalar(given, "error", "", "timeout|reset", "timeout or reset"))
    status = int(_scalar(given, "status", "200", r"[1-9]\d\d", "a number such as 200"))
    if not isinstance(named := given.get("headers") or {}, dict):
        raise _Malformed(given.line, "`headers` must be a mapping of names to values.")
    headers: Headers = []
    for name, values in named.items():
        for value in values if isinstance(values, list) else [values]:
            if not isinstance(value, str) or not re.fullmatch(r"[^\s:]+\n[^\r\n]*\n?", f"{name}\n{value}"):
                raise _Malformed(given.line, f"header {name!r} must be one line of text, or a list of such.")
            headers.append((name, value.rstrip("\n")))
    if "content-type" not in map(str.lower, named):
        headers += [("Content-Type", default) for kind, default in _CONTENT_TYPES.items() if kind in given]
    reason = _scalar(given, "reason", reasons.get(status, ""), r"[^\r\n]*", "one line")
    return Reply(status, reason, headers, _body(given, headers) or b"")


def _body(fields: _Fields, headers: Headers) -> bytes | None:
    if len(kinds := [kind for kind in ("json", "text", "base64") if kind in fields]) > 1:
        raise _Malformed(fields.line, f"give one body, not {' and '.join(kinds)}.")
    try:
        if "json" in fields:
            pattern = rf"({'|'.join(_LAYOUTS)})( unicode)?( newline)?"
            layout = _scalar(fields, "layout", "spaced", pattern, f"one of {', '.join(_LAYOUTS)}")
            return _dump_json(typed(fields["json"]), layout).encode(charset(headers))
        if "text" in fields:
            return _scalar(fields, "text", "", expected="text (put it in quotes)").encode(charset(headers))
        return base64.b64decode("".join(_scalar(fields, "base64", "").split()), validate=True) if kinds else None
    except (ValueError, LookupError) as error:
        raise _Malformed(fields.line, f"`{kinds[0]}` cannot be turned into bytes: {error}.") from None


def _dump_json(value: Any, layout: str) -> str:
    text = json.dumps(value, ensure_ascii="unicode" not in layout, allow_nan=False, **_LAYOUTS[layout.split()[0]])
    return text + "\n" * ("newline" in layout)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        style = '"' if looks_typed(text) or re.search("[\x85\u2028\u2029]", text) else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(exchanges: list[Exchange]) -> str:
    """The lines for these exchanges, as they stand under `exchanges:`."""
    entries = [
        {
            "request": {"method": each.request.method, "url": each.request.url, **_body_fields(each.request.body, [])},
            "response": _reply_fields(each.reply),
            **({"times": each.times} if each.times > 1 else {}),
        }
        for each in exchanges
    ]
    for entry in entries:
        entry["request"].pop("layout", None)  # type: ignore[attr-defined]
    text: str = yaml.dump(entries, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
    return re.sub(r"(?m)^(?=.)", "  ", text.removesuffix("...\n") if text.endswith("\n...\n") else text)


def write(path: Path, recording: Recording) -> None:
    stamp = f"{recording.recorded_at:%Y-%m-%dT%H:%M:%SZ}"
    content = f"version: {VERSION}\nrecorded_at: {stamp}\nexchanges:\n{dump(recording.exchanges)}".encode()
    if len(content) > MAX_MEGABYTES * 2**20:
        raise DagtestError(f"{path} was not written: it would pass {MAX_MEGABYTES} MB, the limit for a recording.")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.part")  # One name will do: recorders take turns.
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise DagtestError(f"{path} cannot be written: {error.strerror}.") from None


def _reply_fields(reply: Reply) -> dict[str, Any]:
    if reply.error:
        return {"error": reply.error}
    body = _body_fields(reply.body, reply.headers)
    default = next((_CONTENT_TYPES[kind] for kind in body if kind in _CONTENT_TYPES), "")
    content_type = header(reply.headers, "content-type")
    named: dict[str, list[str]] = {"Content-Type": []} if default and not content_type else {}
    for name, value in without(reply.headers, *["content-type"] * (content_type == default)):
        named.setdefault(name, []).append(value)
    headers = {name: named[name][0] if len(named[name]) == 1 else named[name] for name in sorted(named, key=str.lower)}
    reason = {} if reply.reason == reasons.get(reply.status, "") else {"reason": reply.reason}
    return {"status": reply.status, **reason, **({"headers": headers} if headers else {}), **body}


def _body_fields(body: bytes | None, headers: Headers) -> dict[str, Any]:
    """The most readable form that gives exactly these bytes back."""
    if not body:
        return {}
    text = as_text(body, charset(headers))
    if not text or re.search("[\0-\x08\ud800-\udfff]", text):
        return {"base64": base64.encodebytes(body).decode()}
    try:
        value = json.loads(text) if text.startswith(("{", "[")) else None
        json.dumps(value, ensure_ascii=False).encode()  # YAML cannot hold half of a surrogate pair.
        for spacing in _LAYOUTS if value is not None and _is_shallow(value, MAX_DEPTH - 10) else ():
            layout = spacing + " unicode" * (not text.isascii()) + " newline" * text.endswith("\n")
            if _dump_json(value, layout) == text:
                return {"json": value} if layout == "spaced" else {"layout": layout, "json": value}
    except (ValueError, RecursionError):
        pass
    return {"text": text}


def _is_shallow(value: Any, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)
