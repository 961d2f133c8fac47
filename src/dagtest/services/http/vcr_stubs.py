"""Plays and records one request through vcrpy's stubs. The only module that imports vcrpy, which is slow to load.

vcrpy's own cassettes and global patches are not used: each stub gets a cassette for one request, backed by a `Call`.
"""

import contextlib
import functools
import http.client
import io
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import urlencode

import vcr
from vcr.stubs import VCRConnection, VCRHTTPResponse, httpx_stubs

from dagtest.fixtures.exchange import Headers, Reply, Sent, header, inflated, on_the_wire, without
from dagtest.services.http.call import Call


class _Cassette:
    """What vcrpy's stubs ask of a cassette."""

    write_protected = False

    def __init__(
        self, call: Call | None, timeout: type = TimeoutError, reset: type = ConnectionResetError, unpacks: bool = False
    ) -> None:
        """Takes the client's own errors, and whether it unpacks bodies before the stub sees them."""
        self.call, self._timeout, self._reset, self._unpacks = call, timeout, reset, unpacks
        self._real: Sent | None = None

    def _try_play_response(self, request: Any) -> dict[str, Any] | None:
        if self.call is None:
            return None
        if (reply := self.call.play(sent := _sent(request))) is None:
            self._real = sent
            return None
        if reply.error:
            raise self._timeout("timed out") if reply.error == "timeout" else self._reset("Connection reset by peer")
        reply = on_the_wire(reply, sent.method)
        plain = inflated(reply.body, header(reply.headers, "content-encoding")) if self._unpacks else None
        headers: dict[str, list[str]] = {}
        for name, value in reply.headers:
            headers.setdefault(name, []).append(value)
        status = {"code": reply.status, "message": reply.reason.encode("ascii", "replace").decode()}
        return {"status": status, "headers": headers, "body": {"string": plain or reply.body}}

    def append(self, request: Any, response: dict[str, Any]) -> None:
        status, body = response["status"], response["body"].get("string") or b""
        headers = without(_pairs(response["headers"]), *["content-encoding"] * self._unpacks)
        if self.call:
            self.call.record(_sent(request), Reply(status["code"], status["message"] or "", headers, body))

    _append_filtered_request = append

    def filter_request(self, request: Any) -> Any:
        """None makes a stub hand over the real response untouched."""
        return request if self.call and self.call.is_recorded else None

    def find_requests_with_most_matches(self, request: Any) -> list[tuple[Any]]:
        return [(request,)]  # Following a redirect, vcrpy would settle for the most similar request.

    @contextlib.contextmanager
    def noting(self, timeouts: Any = TimeoutError, resets: Any = OSError) -> Iterator[None]:
        """A real request that gets no reply is recorded as such."""
        with self.call or contextlib.nullcontext():
            try:
                yield
            except Exception as error:
                if self.call and self._real and isinstance(error, timeouts | resets):
                    self.call.record(self._real, Reply(error="timeout" if isinstance(error, timeouts) else "reset"))
                raise


class Connection(VCRConnection):
    """Stands in for a connection of http.client or of urllib3, and so serves urllib, httplib2, requests and boto3."""

    is_verified = True

    def __init__(self, real: Any, open_call: Callable[[], Call | None], urllib3: ModuleType | None = None) -> None:
        scheme = "https" if real.default_port == 443 else "http"
        self.__dict__.update(real_connection=real, _sock=None, _protocol=scheme, _open_call=open_call, _urllib3=urllib3)

    def _real_host(self) -> str:
        host: str = super()._real_host()
        return f"[{host}]" if ":" in host and "[" not in host else host

    def connect(self) -> None:
        self._deferred_connect: object = ((), {})

    def request(self, method: str, url: str, body: Any = None, headers: Any = None, **options: Any) -> None:
        super().request(method, url, None if body is None else body_bytes(body), headers, **options)

    def request_chunked(self, method: str, url: str, body: Any = None, headers: Any = None) -> None:
        """urllib3 1 calls this. The body is whole by now, so it goes out with its length."""
        self.request(method, url, body, dict(without([*(headers or {}).items()], "transfer-encoding")))

    def getresponse(self) -> Any:
        call, real, options = self._open_call(), self.real_connection, self._vcr_request_kwargs
        self._request_cassette = cassette = _Cassette(call)
        # To record, vcrpy drops the request's options and lets urllib3 unpack the body.
        raw = {"preload_content": True, "decode_content": False} if "decode_content" in options else {}
        real.request = functools.partial(type(real).request, real, **options | raw)
        errors = self._urllib3.exceptions if self._urllib3 else None
        timeouts = TimeoutError | errors.ReadTimeoutError if errors else TimeoutError
        try:
            with cassette.noting(timeouts, OSError | (errors.HTTPError if errors else http.client.HTTPException)):
                response = super().getresponse()
        finally:
            del real.request
        if isinstance(response, VCRHTTPResponse):
            return self._genuine(response.recorded_response, options)
        if call:
            call.overhear(response)
        return response

    def _genuine(self, played: dict[str, Any], options: dict[str, Any]) -> Any:
        """vcrpy's look-alike response unpacks nothing and streams badly, so the client parses the reply itself."""
        method, status = self._vcr_request.method, played["status"]
        lines = [f"HTTP/1.1 {status['code']} {status['message']}", *map(": ".join, _pairs(played["headers"])), "", ""]
        head = "\r\n".join(lines)
        wire = head.encode("latin-1" if max(head) <= "\xff" else "utf-8") + played["body"]["string"]
        socket: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(io.BytesIO(wire)))
        response = http.client.HTTPResponse(socket, method=method)
        response.begin()
        if not self._urllib3 or "decode_content" not in options:  # urllib3 1 wraps it by itself.
            return response
        reading = {name: options[name] for name in ("preload_content", "decode_content", "enforce_content_length")}
        reading |= {"reason": response.reason, "original_response": response, "request_method": method}
        parts = response, response.getheaders(), response.status, response.version
        return self._urllib3.HTTPResponse(*parts, request_url=self._url(self._vcr_request.uri), **reading)


@contextlib.contextmanager
def _httpx_cassette(call: Call, httpx: ModuleType) -> Iterator[_Cassette]:
    cassette = _Cassette(call, httpx.ReadTimeout, httpx.ReadError)
    with cassette.noting(httpx.TimeoutException, httpx.TransportError):
        yield cassette


def send_httpx(call: Call, httpx: ModuleType, send: Callable[..., Any], request: Any) -> Any:
    with _httpx_cassette(call, httpx) as cassette:
        return httpx_stubs.vcr_handle_request(lambda: cassette, lambda _, sent: send(sent), httpx)(None, request)


async def send_httpx_async(call: Call, httpx: ModuleType, send: Callable[..., Any], request: Any) -> Any:
    with _httpx_cassette(call, httpx) as cassette:
        handle = httpx_stubs.vcr_handle_async_request(lambda: cassette, lambda _, sent: send(sent), httpx)
        return await handle(None, request)


async def send_aiohttp(open_call: Callable[[], Any], session: Any, send: Any, *args: Any, **options: Any) -> Any:
    import aiohttp
    from vcr.stubs import aiohttp_stubs

    unpacks = session.auto_decompress if options.get("auto_decompress") is None else options["auto_decompress"]

    def new_cassette() -> _Cassette:
        return _Cassette(open_call(), aiohttp.ServerTimeoutError, aiohttp.ServerDisconnectedError, unpacks)

    if not hasattr(session, "_middlewares"):  # aiohttp before 3.12
        if options.get("json") is not None:
            options["data"] = aiohttp.JsonPayload(options.pop("json"), dumps=session.json_serialize)
        with (cassette := new_cassette()).noting(resets=aiohttp.ClientConnectionError):
            stub = aiohttp_stubs.vcr_request(lambda: cassette, lambda _, *a, **k: send(*a, **k))
            return await stub(session, args[0], session._build_url(args[1]), **options)

    # As the last middleware, so that redirects, forms, cookies and auth are aiohttp's own work, not vcrpy's copy of it.
    async def middleware(sent: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        body = await sent.body.as_bytes() if sent.body else b""
        request = vcr.Request(sent.method, str(sent.url), body, sent.headers)
        with (cassette := new_cassette()).noting(resets=aiohttp.ClientConnectionError):
            if (played := cassette._try_play_response(request)) is None:
                await aiohttp_stubs.record_response(cassette, request, response := await handler(sent))
                return response
        response = aiohttp_stubs.build_response(request, played, [])
        response._raw_cookie_headers = tuple(response.headers.getall("Set-Cookie", ()))
        response.json = functools.partial(aiohttp.ClientResponse.json, response)  # vcrpy's skips the type check.
        return response

    others = session._middlewares if options.get("middlewares") is None else options["middlewares"]
    return await send(*args, **options | {"middlewares": (*(others or ()), middleware)})


def _sent(request: Any) -> Sent:
    headers = [(header_text(name), header_text(value)) for name, value in request.headers.items()]
    return Sent(request.method.upper(), request.uri, headers, body_bytes(request._body))


def _pairs(headers: dict[str, list[str]]) -> Headers:
    def one_line(value: str) -> str:  # aiohttp gives bytes that are not UTF-8 as surrogates, which YAML cannot hold.
        return re.sub(r"[\r\n]+[ \t]*", " ", re.sub("[\udc80-\udcff]", lambda byte: chr(ord(byte[0]) & 0xFF), value))

    return [(name, one_line(value)) for name, values in headers.items() for value in values]


def header_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def body_bytes(body: Any) -> bytes:
    """A request body in any of the forms that clients take: text, a buffer, a file, or an iterable of pieces."""
    if hasattr(body, "read"):
        return body_bytes(body.read())
    if isinstance(body, str):
        return body.encode()
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    if isinstance(body, Mapping):
        return urlencode(body, doseq=True).encode()
    if isinstance(body, Iterable):
        return b"".join(map(body_bytes, body))
    return body_bytes(getattr(body, "_value", b""))  # One of aiohttp's payloads.
