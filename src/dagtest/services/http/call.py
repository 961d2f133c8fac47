"""One HTTP request of DAG code: whether it is replayed, let out or refused."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from dagtest.errors import DagtestError
from dagtest.fixtures.exchange import Headers, Reply, Sent, as_text, charset, header, inflated
from dagtest.results import Request
from dagtest.sandbox.guard import Guard, note_effect, sending_http
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.playback import Playback
from dagtest.services.http.tidy import clean_request

_MOST_OVERHEARD = 256 * 1024  # Tokens come in short replies, and scrubbing a download would be slow.

_ACTIONS = {"GET": "read", "HEAD": "read", "OPTIONS": "read", "DELETE": "delete"}


class Call:
    """A real request is let out from `play` until the context is left."""

    def __init__(self, guard: Guard, playback: Playback, stand_in: Callable[[Sent], Reply | None]) -> None:
        self._guard, self._playback, self._stand_in = guard, playback, stand_in
        self.is_recorded = playback.mode == "record"

    def __enter__(self) -> None:
        self._was_sending = sending_http.get()

    def __exit__(self, *error: object) -> None:
        sending_http.set(self._was_sending)

    def note_request(self, request: Sent) -> None:
        self._caller = self._guard.caller()
        self._clean = clean = clean_request(request, self._guard.scrubber, learn=self._playback.live)
        body = (as_text(clean.body) or clean.body) if clean.body else None
        self._listed = Request(clean.method, clean.url, body, None, self._caller.task_id)
        self._caller.requests.append(self._listed)
        note_effect("http", _ACTIONS.get(clean.method, "send"), clean.url, method=clean.method)

    def note_reply(self, status: int | None, headers: Any = (), body: bytes | bytearray = b"") -> None:
        """`body` may still grow, as the client reads it."""
        self._listed.status = status
        self._listed.read_reply = functools.partial(_readable, body, [*headers], self._guard.scrubber)

    def play(self, request: Sent) -> Reply | None:
        """The recorded reply, or None if the real request may go out."""
        url = urlsplit(request.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        may_go_out = self._playback.live or self._guard.allowed.may_reach(url.hostname or "", port)
        reply = self._playback.play(request)
        if not (reply or may_go_out) and (stood_in := self._stand_in(request)):
            return stood_in  # The service has noted its own effect.
        self.note_request(request)
        if reply:
            self.note_reply(None if reply.error else reply.status, reply.headers, reply.body)
            return reply
        if not may_go_out:
            who, what = self._caller.name, f"{self._clean.method} {self._clean.url}"
            raise DagtestError(self._guard.report(who, what, lambda: self._playback.explain_miss(who, self._clean)))
        sending_http.set(True)
        if not self._playback.live:
            self._guard.scrubber.headers(request.headers, learn=True)
        return None

    def overhear(self, response: Any) -> Any:
        """Learn the tokens in a real reply that is not recorded. It may be endless, so only the client reads it."""
        scrubber, room, heard = self._guard.scrubber, _MOST_OVERHEARD, bytearray()
        self.note_reply(response.status, response.headers.items(), heard)

        def hear(data: Any, is_whole: bool = False) -> Any:
            nonlocal room
            if isinstance(data, bytes) and data and (is_whole or len(heard) <= _MOST_OVERHEARD):
                heard[0 if is_whole else len(heard) :] = data[: _MOST_OVERHEARD + 1]
            if isinstance(data, bytes) and (room := room - len(data)) >= 0:
                scrubber.body(data, [], learn=True)
            return data

        async def awaited(reading: Any) -> Any:
            return hear(await reading)

        def streamed(pieces: Iterator[bytes]) -> Iterator[bytes]:
            start = b""
            for piece in pieces:
                start += piece if len(start) <= _MOST_OVERHEARD else b""
                yield piece
            hear(start, is_whole=True)

        def tapped(read: Any) -> Any:
            def call(*args: Any, **options: Any) -> Any:
                got = read(*args, **options)
                return (awaited if inspect.isawaitable(got) else streamed if inspect.isgenerator(got) else hear)(got)

            return call

        def chunk(read: Any, size: int) -> bytes:
            """urllib3 1 reads chunks past `read`, each with a line end of its own, and closes after the last."""
            piece: bytes = read(size)
            chunks.extend(piece if piece != b"\r\n" and len(chunks) <= _MOST_OVERHEARD else b"")
            return piece

        if not self.is_recorded and getattr(response, "chunked", False) and hasattr(response, "_safe_read"):
            chunks, close = bytearray(), response.close
            response._safe_read = functools.partial(chunk, response._safe_read)
            response.close = lambda: (hear(bytes(chunks), is_whole=True), close())
        if not self.is_recorded:
            scrubber.headers([*response.headers.items()], learn=True)
            hear(getattr(response, "_body", None))  # urllib3 may have read it already.
            for name in ("read", "stream"):
                if callable(read := getattr(response, name, None)):
                    setattr(response, name, tapped(read))
        return response

    def record(self, request: Sent, reply: Reply) -> None:
        self.note_reply(None if reply.error else reply.status, reply.headers, reply.body)
        self._playback.record(request, reply)


def _readable(body: bytes | bytearray, headers: Headers, scrubber: Scrubber) -> str:
    """A reply's body for the report. A part of one cannot be scrubbed safely, so a download is left out."""
    plain = inflated(bytes(body), header(headers, "content-encoding").lower()) or bytes(body)
    length = "" if header(headers, "content-encoding") else header(headers, "content-length")
    is_whole = len(plain) <= _MOST_OVERHEARD and not (length.isdecimal() and 0 < len(plain) < int(length))
    text = as_text(scrubber.body(plain, headers), charset(headers)) if is_whole else None
    return "[Not shown: it is binary, over 256 KiB or not read to its end.]" if text is None else text


class OwnCall(Call):
    """A request of the test itself. A stand-in may answer it, and otherwise it goes out unseen."""

    def __init__(self, stand_in: Callable[[Sent], Reply | None]) -> None:
        self._stand_in, self.is_recorded = stand_in, False

    def play(self, request: Sent) -> Reply | None:
        return self._stand_in(request)

    def overhear(self, response: Any) -> Any:
        return response

    def record(self, request: Sent, reply: Reply) -> None:
        pass
