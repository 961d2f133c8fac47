"""One request through a pool of urllib3-future, whose connections are not those of http.client."""

import http.client
import io
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

from dagtest.fixtures.exchange import Reply, Sent, on_the_wire
from dagtest.services.http.call import Call
from dagtest.services.http.vcr_stubs import body_bytes, header_text


class PoolExchange:
    """Takes the arguments of the pool's `_make_request`."""

    def __init__(self, call: Call, urllib3: ModuleType, pool: Any, connection: Any, *args: str, **options: Any) -> None:
        self._call, self._urllib3, self._pool, self._options = call, urllib3, pool, options
        self._args = pool, connection, *args
        self._method, self._target = args

    def run(self, send: Any) -> Any:
        with self._playing() as reply:
            if not reply:
                real = send(*self._args, **self._real_options)
                if not self._call.is_recorded:
                    return self._passed_on(real)
                reply = self._recorded(real, real.data)
        return self._response(self._urllib3.HTTPResponse, reply)

    async def run_async(self, send: Any) -> Any:
        if hasattr(body := self._options.get("body"), "__aiter__"):
            self._options["body"] = body_bytes([piece async for piece in body])  # type: ignore[union-attr]
        with self._playing() as reply:
            if not reply:
                real = await send(*self._args, **self._real_options)
                if not self._call.is_recorded:
                    return self._passed_on(real)
                reply = self._recorded(real, await real.data)
        response = self._response(self._urllib3.AsyncHTTPResponse, reply)
        if self._options["preload_content"]:
            await response.read(cache_content=True)
        return response

    @contextmanager
    def _playing(self) -> Iterator[Reply | None]:
        """Gives None if the real request may go out."""
        pool, options, errors = self._pool, self._options, self._urllib3.exceptions
        host = f"[{pool.host}]" if ":" in pool.host else pool.host
        origin = f"{pool.scheme}://{host}{f':{pool.port}' if pool.port else ''}" * self._target.startswith("/")
        headers = [(header_text(name), header_text(value)) for name, value in (options.get("headers") or {}).items()]
        body = None if options.get("body") is None else body_bytes(options["body"])
        self._sent = Sent(self._method.upper(), origin + self._target, headers, body or b"")
        raw = {"preload_content": True, "decode_content": False} if self._call.is_recorded else {}
        self._real_options = options | raw | {"body": body, "multiplexed": False}
        with self._call:
            if (reply := self._call.play(self._sent)) and reply.error == "timeout":
                raise errors.ReadTimeoutError(pool, self._target, "Read timed out.")
            if reply and reply.error:
                raise ConnectionResetError("Connection reset by peer")
            try:
                yield reply
            except (OSError, errors.HTTPError) as error:
                is_timeout = isinstance(error, TimeoutError | errors.ReadTimeoutError)
                self._call.record(self._sent, Reply(error="timeout" if is_timeout else "reset"))
                raise

    def _passed_on(self, real: Any) -> Any:
        return self._call.overhear(real)

    def _recorded(self, real: Any, body: bytes | None) -> Reply:
        self._call.record(
            self._sent, reply := Reply(real.status, real.reason or "", [*real.headers.items()], body or b"")
        )
        return reply

    def _response(self, kind: Any, reply: Reply) -> Any:
        reply, message = on_the_wire(reply, self._sent.method), http.client.HTTPMessage()
        for name, value in reply.headers:
            message[name] = value
        reading = {name: self._options[name] for name in ("preload_content", "decode_content", "retries")}
        reading |= {"request_method": self._method, "request_url": self._target, "pool": self._pool}
        response = kind(io.BytesIO(reply.body), reply.headers, reply.status, 11, reply.reason, **reading)
        # requests reads cookies from there.
        response._original_response = SimpleNamespace(msg=message, isclosed=lambda: True, close=lambda: None)
        return response
