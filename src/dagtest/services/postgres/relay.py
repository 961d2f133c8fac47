"""Passes a client's messages to the server and back. All drivers send the same ones, so here each statement is seen.

The messages are those of https://www.postgresql.org/docs/current/protocol-message-formats.html.
"""

import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Protocol

from dagtest.errors import DagtestError

_CANCEL = struct.pack("!I", 80877102)


class Listener(Protocol):
    def socket_for(self, settings: dict[str, str]) -> str:
        """Get the server ready for a client that starts with these settings."""

    def vet(self, sql: str) -> str:
        """What to run in its place."""

    def running(self, sql: str, hang_up: Callable[[], None]) -> None: ...

    def still_running(self, seconds: float) -> None: ...

    def explain(self, code: str, message: str) -> str:
        """The text that the client gets for an error."""


class Relay:
    """One client. When its session on the server has been ended, its next message starts another.

    So a connection that a DAG file keeps is as good as new in each task and test, as it is in a new worker process.
    """

    def __init__(self, client: socket.socket, listener: Listener) -> None:
        self._client, self._listener = client, listener
        self._server: socket.socket | None = None
        self._prepared: dict[bytes, tuple[str, bytes]] = {}
        self._in_transaction = self._is_waiting = False

    def serve(self) -> None:
        with self._client, suppress(OSError, struct.error):
            size = self._client.recv(4, socket.MSG_WAITALL)
            self._greeting = size + self._client.recv(struct.unpack("!I", size)[0] - 4, socket.MSG_WAITALL)
            try:
                if self._greeting[4:8] != _CANCEL:
                    self._call(b"", replies_to_hide=0)
                    for batch in _batches(self._client):
                        if batch[0][:1] == b"X":
                            break
                        (self._server or self._call_again()).sendall(b"".join(map(self._request, batch)))
            except DagtestError as error:
                self._client.sendall(_message(b"E", b"SFATAL", b"C08004", b"M" + str(error).encode(), b""))
        self.hang_up()

    def hang_up(self) -> None:
        server, self._server = self._server, None
        if server:
            with suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
                if self._is_waiting:
                    self._client.shutdown(socket.SHUT_RDWR)

    def _call(self, more: bytes, replies_to_hide: int) -> socket.socket:
        words = self._greeting[8:].decode(errors="replace").split("\0")
        path = self._listener.socket_for(dict(zip(words[::2], words[1::2], strict=False)))
        self._server = server = socket.socket(socket.AF_UNIX)
        server.settimeout(None)
        server.connect(path)
        server.sendall(self._greeting + more)
        threading.Thread(target=self._pass_replies, args=[server, replies_to_hide], daemon=True).start()
        return server

    def _call_again(self) -> socket.socket:
        prepared = b"".join(message for name, (_, message) in self._prepared.items() if name) + _message(b"S")
        return self._call(prepared + _message(b"Q", b"BEGIN" * self._in_transaction), replies_to_hide=3)

    def _request(self, message: bytes) -> bytes:
        kind, body = message[:1], message[5:]
        if kind == b"Q":
            sql = body[:-1].decode(errors="surrogateescape")
            message = _message(kind, self._listener.vet(sql).encode(errors="surrogateescape"))
        elif kind == b"P":
            name, text, types = body.split(b"\0", 2)
            sql = text.decode(errors="surrogateescape")
            message = _message(kind, name, self._listener.vet(sql).encode(errors="surrogateescape"), tail=types)
            self._prepared[name] = sql, message
        elif kind == b"B":
            sql = self._prepared.get(body.split(b"\0", 2)[1], [""])[0]
        if kind in b"QB":
            self._is_waiting = True
            self._listener.running(sql, self.hang_up)
        return message

    def _pass_replies(self, server: socket.socket, to_hide: int) -> None:
        with server, suppress(OSError):
            for batch in _batches(
                server, lambda seconds: self._listener.still_running(seconds) if self._is_waiting else None
            ):
                shown = []
                for message in batch:
                    if to_hide:
                        to_hide -= message[:1] == b"Z"
                        continue
                    if message[:1] == b"Z":
                        self._is_waiting, self._in_transaction = False, message[5:] != b"I"
                    shown.append(self._explained(message) if message[:1] == b"E" else message)
                if server is self._server:
                    self._client.sendall(b"".join(shown))
        if server is self._server:  # It was the server that hung up.
            self._is_waiting = True
            self.hang_up()

    def _explained(self, message: bytes) -> bytes:
        fields = {each[:1]: each[1:].decode(errors="surrogateescape") for each in message[5:-2].split(b"\0")}
        fields[b"M"] = self._listener.explain(fields[b"C"], fields[b"M"])
        return _message(b"E", *(kind + text.encode(errors="surrogateescape") for kind, text in fields.items()), b"")


def _message(kind: bytes, *texts: bytes, tail: bytes = b"") -> bytes:
    body = b"".join(text + b"\0" for text in texts) + tail
    return kind + struct.pack("!I", len(body) + 4) + body


def _batches(source: socket.socket, silent_for: Callable[[float], None] | None = None) -> Iterator[list[bytes]]:
    """The whole messages that have come, until the other side hangs up."""
    data, step, poll = bytearray(), 0.05, select.poll()
    poll.register(source, select.POLLIN)
    while True:
        while silent_for and not poll.poll(step * 1000):
            silent_for(step)
        if not (more := source.recv(1 << 16)):
            return
        data += more
        batch, at = [], 0
        while at + 5 <= len(data) and (end := at + 1 + int.from_bytes(data[at + 1 : at + 5])) <= len(data):
            batch.append(bytes(data[at:end]))
            at = end
        del data[:at]
        if batch:
            yield batch
