"""Hooks each HTTP client where it sends, once that client is imported. Outside DAG code the hooks do nothing."""

import functools
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

import wrapt

from dagtest.recording.exchange import Reply, Sent


class Call(Protocol):
    """One request of DAG code. A real request is let out from `play` until the context is left."""

    is_recorded: bool

    def __enter__(self) -> object: ...
    def __exit__(self, *error: object) -> None: ...
    def note_request(self, request: Sent) -> None: ...
    def note_status(self, status: int) -> None: ...
    def play(self, request: Sent) -> Reply | None: ...
    def record(self, request: Sent, reply: Reply) -> None: ...


def wrap_when_imported(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes what wrapt gives: the original, its instance, and the call's args and kwargs."""

    def wrap(imported: ModuleType) -> None:
        try:
            original = operator.attrgetter(name)(imported)
        except AttributeError:
            return
        if "." in name or isinstance(original, type):
            wrapt.wrap_function_wrapper(imported, name, wrapper)
        else:  # wrapt's proxy cannot be pickled or copied, as `pool.map(os.system, ...)` needs.
            function = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, None, args, kwargs))
            function.__module__, function.__qualname__ = module, name
            setattr(imported, name, function)

    wrapt.register_post_import_hook(wrap, module)


def _stubs() -> Any:
    from dagtest.recording import stubs

    return stubs


def hook(open_call: Callable[[], Call | None]) -> None:
    """`open_call` gives None unless DAG code is asking."""

    def new_connection(cls: type, *args: Any, **kwargs: Any) -> Any:
        real: Any = object.__new__(cls)
        # vcrpy copies this method to its own classes, and urllib3 is hooked at its pools.
        if not hasattr(cls, "default_port") or hasattr(cls, "_new_conn") or not (args or kwargs) or not open_call():
            return real
        real.__init__(*args, **kwargs)
        return _stubs().Connection(real, open_call)

    def make_request(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
        if open_call() and hasattr(args[0], "_tunnel_host") and not hasattr(args[0], "real_connection"):
            args = (_stubs().Connection(args[0], open_call, sys.modules["urllib3"]), *args[1:])
        return wrapped(*args, **kwargs)

    def prepare_proxy(wrapped: Any, pool: Any, args: Any, kwargs: Any) -> Any:
        # It would connect to the proxy before the request is known.
        return wrapped(_stubs().Connection(args[0], open_call) if open_call() else args[0])

    def httpx_sender(library: str, stub: str) -> Callable[..., Any]:
        def send(wrapped: Any, transport: Any, args: Any, kwargs: Any) -> Any:
            if call := open_call():
                return getattr(_stubs(), stub)(call, sys.modules[library], wrapped, *args, *kwargs.values())
            return wrapped(*args, **kwargs)

        return send

    def aiohttp_request(wrapped: Any, session: Any, args: Any, kwargs: Any) -> Any:
        if open_call():
            return _stubs().send_aiohttp(open_call, session, wrapped, *args, **kwargs)
        return wrapped(*args, **kwargs)

    def stubbed_request(wrapped: Any, mock: Any, args: Any, kwargs: Any) -> Any:
        """A request that no stub of `responses` matches goes on to the recording. One that matches is listed."""
        if not (call := open_call()):
            return wrapped(*args, **kwargs)
        request, prefixes, before = args[1], mock.passthru_prefixes, len(mock.calls)
        mock.passthru_prefixes = ("",)
        try:
            return wrapped(*args, **kwargs)
        finally:
            mock.passthru_prefixes = tuple(prefix for prefix in prefixes if prefix)
            for made in mock.calls[before:]:
                if made.request is request and "retries" not in kwargs:
                    body = request.body.encode() if isinstance(request.body, str) else request.body
                    call.note_request(Sent(request.method, request.url, [], body if isinstance(body, bytes) else b""))
                    if not isinstance(made.response, BaseException):
                        call.note_status(made.response.status_code)

    wrapt.register_post_import_hook(
        lambda module: setattr(module.HTTPConnection, "__new__", staticmethod(new_connection)), "http.client"
    )
    wrap_when_imported("urllib3.connectionpool", "HTTPConnectionPool._make_request", make_request)
    wrap_when_imported("urllib3.connectionpool", "HTTPSConnectionPool._prepare_proxy", prepare_proxy)
    # Only the transports that use the network: Airflow 3 talks to itself through others.
    for name in ("httpx", "httpx2"):
        wrap_when_imported(name, "HTTPTransport.handle_request", httpx_sender(name, "send_httpx"))
        wrap_when_imported(name, "AsyncHTTPTransport.handle_async_request", httpx_sender(name, "send_httpx_async"))
    wrap_when_imported("aiohttp.client", "ClientSession._request", aiohttp_request)
    wrap_when_imported("responses", "RequestsMock._on_request", stubbed_request)
