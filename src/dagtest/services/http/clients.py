"""Catches each HTTP client where it sends. Outside DAG code the clients work as usual."""

import importlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from dagtest.fixtures.exchange import Reply, Sent
from dagtest.patching import Patch, PatchGroup, mends
from dagtest.sandbox.guard import Guard, current_guard
from dagtest.sandbox.own_work import unguarded
from dagtest.services.http.call import Call, OwnCall
from dagtest.services.http.playback import Playback
from dagtest.services.service import Service

_CLIENTS = PatchGroup()


class HttpService(Service):
    stand_in: Callable[[Sent], Reply | None]  # Asks the other services.

    def start(self) -> None:
        self.playbacks: weakref.WeakKeyDictionary[Guard, Playback] = weakref.WeakKeyDictionary()
        """What answers the DAG code under each guard."""
        _CLIENTS.apply(self, on_import=True)

    def open_call(self) -> Call | None:
        """None unless DAG code is asking, or a test that has used `services`."""
        if not (guard := current_guard()):
            return OwnCall(self.stand_in) if self.surroundings.opened_by_test else None
        return Call(guard, self.playbacks[guard], self.stand_in) if guard in self.playbacks else None


def _vcr() -> Any:
    return importlib.import_module("dagtest.services.http.vcr_stubs")  # vcrpy is slow to import.


def _connection_maker(http: HttpService, _: Any) -> Any:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        real: Any = object.__new__(cls)
        # vcrpy copies this method to its own classes, and urllib3 is caught at its pools.
        is_plain = hasattr(cls, "default_port") and not hasattr(cls, "_new_conn")
        if not (is_plain and (args or kwargs) and http.open_call()):
            return real
        real.__init__(*args, **kwargs)
        return _vcr().Connection(real, http.open_call)

    return staticmethod(new)


_CLIENTS.append(Patch("http.client:HTTPConnection.__new__", "Replays urllib and httplib2.", _connection_maker))


def _request(http: HttpService, send: Any, pool: Any, connection: Any, *args: Any, **options: Any) -> Any:
    """Replays urllib3, requests and boto3, and niquests with its fork of urllib3."""
    if (call := http.open_call()) and "multiplexed" in options:  # Only urllib3-future has that.
        exchange = importlib.import_module("dagtest.services.http.future_pools").PoolExchange
        exchange = exchange(call, sys.modules[send.__module__.partition(".")[0]], pool, connection, *args, **options)
        return (exchange.run_async if inspect.iscoroutinefunction(send) else exchange.run)(send)
    if call and hasattr(connection, "_tunnel_host") and not hasattr(connection, "real_connection"):
        connection = _vcr().Connection(connection, http.open_call, sys.modules["urllib3"])
    return send(pool, connection, *args, **options)


def _prepare_proxy(http: HttpService, prepare: Callable[..., Any], pool: Any, connection: Any) -> Any:
    """It would connect to the proxy before the request is known."""
    return prepare(pool, _vcr().Connection(connection, http.open_call) if http.open_call() else connection)


# urllib3-future takes the place of urllib3, or stands beside it under its own name.
for _package in ("urllib3", "urllib3_future"):
    mends(f"{_package}.connectionpool:HTTPConnectionPool._make_request", _CLIENTS)(_request)
    mends(f"{_package}._async.connectionpool:AsyncHTTPConnectionPool._make_request", _CLIENTS)(_request)
    mends(f"{_package}.connectionpool:HTTPSConnectionPool._prepare_proxy", _CLIENTS)(_prepare_proxy)


def _catch_httpx(library: str, method: str, stub: str) -> None:
    @mends(f"{library}:{method}", _CLIENTS)
    def send(http: HttpService, send: Callable[..., Any], transport: Any, request: Any) -> Any:
        """Replays the transports that use the network. Airflow 3 talks to itself through others."""
        if call := http.open_call():
            return getattr(_vcr(), stub)(call, sys.modules[library], lambda sent: send(transport, sent), request)
        return send(transport, request)


for _library in ("httpx", "httpx2"):
    _catch_httpx(_library, "HTTPTransport.handle_request", "send_httpx")
    _catch_httpx(_library, "AsyncHTTPTransport.handle_async_request", "send_httpx_async")


@mends("aiohttp.client:ClientSession._request", _CLIENTS)
def _aiohttp_request(http: HttpService, send: Any, session: Any, *args: Any, **options: Any) -> Any:
    """Replays aiohttp."""
    if http.open_call():
        return _vcr().send_aiohttp(http.open_call, session, send.__get__(session), *args, **options)
    return send(session, *args, **options)


@mends("fsspec.asyn:get_loop", _CLIENTS)
def _fsspec_loop(http: HttpService, get_loop: Callable[[], Any]) -> Any:
    """s3fs and its like share a loop on a thread. Asleep on the run's clock, it would not hear of the next request."""
    with _on_the_real_clock.apply():
        return get_loop()


@mends("asyncio:new_event_loop")
def _on_the_real_clock(new_loop: Callable[[], Any]) -> Any:
    """Only the loop is made as dagtest's own. Its thread is DAG code."""
    with unguarded():
        return new_loop()


@mends("responses:RequestsMock._on_request", _CLIENTS)
def _stubbed_request(http: HttpService, send: Any, mock: Any, adapter: Any, request: Any, **options: Any) -> Any:
    """A request that no stub of `responses` matches goes on to the recording. One that matches is listed."""
    if not (current_guard() and (call := http.open_call())):
        return send(mock, adapter, request, **options)
    prefixes, before = mock.passthru_prefixes, len(mock.calls)
    mock.passthru_prefixes = ("",)
    try:
        return send(mock, adapter, request, **options)
    finally:
        mock.passthru_prefixes = tuple(prefix for prefix in prefixes if prefix)
        for made in mock.calls[before:]:
            if made.request is request and "retries" not in options:
                body = request.body.encode() if isinstance(request.body, str) else request.body
                call.note_request(Sent(request.method, request.url, [], body if isinstance(body, bytes) else b""))
                if not isinstance(made.response, BaseException):
                    stubbed = getattr(getattr(made.response.raw, "_fp", None), "getvalue", bytes)()
                    call.note_reply(made.response.status_code, made.response.headers.items(), stubbed)
