"""Finds the reply to a request. Where a recording says REDACTED, any value matches."""

import contextlib
import difflib
import functools
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlsplit

from dagtest.fixtures.exchange import Exchange, Sent, inflated
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.scrubbing.secrets import REDACTED

_BODY = "\nbody:\n"


def plain_url(url: str) -> str:
    """`url` without what never reaches a server's routing: credentials, a default port, a fragment."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(":443" if parts.scheme == "https" else ":80")
    return parts._replace(netloc=host, path=parts.path or "/", fragment="").geturl()


def plain_body(body: bytes) -> bytes:
    """`body` without what a client makes up anew each time: a gzip header, a multipart boundary."""
    body = inflated(body) or body
    boundary = re.match(rb"--([^\r\n]{1,80})\r\n", body)
    return body.replace(b"--" + boundary[1], b"--boundary") if boundary else body


def outline(request: Sent) -> str:
    """All that matters of a request, one field a line. Two requests match if their outlines are equal."""
    address, _, query = plain_url(request.url).partition("?")
    head = "\n".join([f"{request.method} {unquote(address, errors='backslashreplace')}", *_form_lines(query)])
    if request.body is None:
        return head
    text = plain_body(request.body).decode(errors="backslashreplace")
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(text, parse_float=lambda digits: int(n) if (n := float(digits)).is_integer() else n)
        return head + _BODY + json.dumps(value, sort_keys=True, indent=0, ensure_ascii=False)
    is_form = re.fullmatch(r"[\w.%\[\]+-]+=\S*\n?", text)
    return head + _BODY + ("\n".join(_form_lines(text.strip())) if is_form else text.rstrip("\n"))


def _form_lines(query: str) -> list[str]:
    pairs = parse_qsl(query, keep_blank_values=True, errors="backslashreplace")
    return [f"{name}={value}".replace("\n", "\\n") for name, value in sorted(pairs)]


@dataclass
class _Queue:
    """The replies to one request."""

    exchanges: list[Exchange] = field(default_factory=list)
    position: int = 0
    plays: int = 0

    def take(self) -> Exchange:
        if self.plays >= self.exchanges[self.position].times and self.position + 1 < len(self.exchanges):
            self.position, self.plays = self.position + 1, 0
        self.plays += 1
        return self.exchanges[self.position]


class Player:
    """Plays the replies to each request in order, and repeats the last."""

    def __init__(self, exchanges: Iterable[Exchange]) -> None:
        self._queues: dict[str, _Queue] = {}
        with_blanks: list[tuple[str, _Queue]] = []
        self._has_bodies: dict[str, bool] = {}  # By method.
        by_name = Scrubber()
        for exchange in exchanges:
            request = exchange.request
            self._has_bodies[request.method] = self._has_bodies.get(request.method) or request.body is not None
            if (key := outline(request)) not in self._queues:
                self._queues[key] = _Queue()
                body = request.body and by_name.body(request.body, [])
                blanked = outline(replace(request, url=by_name.text(request.url), body=body))
                # A blank may stand for a JSON number, or for part of a host, which is in lower case.
                blanked = blanked.replace(f'"{REDACTED}"', REDACTED).replace(REDACTED.lower(), REDACTED)
                with_blanks += [(blanked, self._queues[key])] * (REDACTED in blanked)
            self._queues[key].exchanges.append(exchange)
        # Each is filed under its rarest part, so that a request is compared with few.
        counts = Counter(part for blanked, _ in with_blanks for part in _parts(blanked))
        self._blanks: dict[str, list[tuple[str, _Queue]]] = {}
        for entry in with_blanks:
            self._blanks.setdefault(min(_parts(entry[0]), key=counts.__getitem__), []).append(entry)

    def take(self, request: Sent) -> Exchange | None:
        if request.method not in self._has_bodies:
            return None
        # The outline of a large upload takes seconds.
        whole = outline(request if self._has_bodies[request.method] else replace(request, body=None))
        for key in (whole, whole.partition(_BODY)[0]):
            if queue := self._queues.get(key) or self._fill_blanks(key):
                return queue.take()
        return None

    def _fill_blanks(self, key: str) -> _Queue | None:
        fits = [entry for part in _parts(key) for entry in self._blanks.get(part, ()) if _fits(entry[0], key)]
        return max(fits, key=lambda entry: (len(entry[0]), entry[0]))[1] if fits else None

    def unplayed(self) -> list[Exchange]:
        return [each for q in self._queues.values() for each in q.exchanges[q.position + bool(q.plays) :]]


def _parts(key: str) -> set[str]:
    return {part for part in [*key.split("\n"), *re.findall(r"\w+", key)] if REDACTED not in part}


def _fits(pattern: str, key: str) -> bool:
    expected, actual = pattern.split("\n"), key.split("\n")
    return len(expected) == len(actual) and all(map(_line_fits, expected, actual))


def _line_fits(expected: str, actual: str) -> bool:
    return expected == actual or (REDACTED in expected and bool(_line_pattern(expected).fullmatch(actual)))


@functools.lru_cache(maxsize=1024)
def _line_pattern(line: str) -> re.Pattern[str]:
    first, *middle, last = map(re.escape, line.split(REDACTED))
    return re.compile(first + "".join(f"(?>.*?{part})" for part in middle) + f".*{last}")


def nearest(request: Sent, exchanges: list[Exchange]) -> Exchange:
    lines = set(outline(request).split("\n"))
    words = set(re.findall(r"\w+", outline(replace(request, body=None))))

    def likeness(exchange: Exchange) -> tuple[float, int]:
        head, _, body = outline(exchange.request).partition(_BODY)
        theirs = set(re.findall(r"\w+", head))
        return len(words & theirs) / len(words | theirs), len(lines.intersection(body.split("\n")))

    return max(exchanges, key=likeness)


def differences(request: Sent, known: Sent) -> list[str]:
    asked = outline(replace(request, body=None) if known.body is None else request).split("\n")
    recorded, found = outline(known).split("\n"), []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, recorded[:2000], asked[:2000]).get_opcodes():
        if tag != "equal" and not _fits("\n".join(recorded[a:b]), "\n".join(asked[c:d])):
            found += [f"recorded:  {line:.200}" for line in recorded[a:b][:5]]
            found += [f"requested: {line:.200}" for line in asked[c:d][:5]]
    return found[:20]
