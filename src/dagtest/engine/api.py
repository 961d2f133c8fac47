"""Airflow 3's execution API, with its own route functions called directly.

The stock in-process server builds every past version of the API, and sends each request through two other threads.
A request that this shortcut cannot serve goes to that server instead.
"""

import functools
import inspect
import json
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

from dagtest.engine import comms
from dagtest.engine.routes import Routes

_ATTEMPT = "X-Airflow-In-Process-Attempt-Id"


class NoShortcut(Exception):
    pass


@functools.cache
def server() -> "Server":
    return Server()


class Server:
    def __init__(self) -> None:
        from airflow.sdk.api import client

        self._httpx = getattr(client, "httpx2", None) or client.httpx
        self._state = SimpleNamespace(dag_bag=None)
        self._answer: Callable[..., Any] = lambda _, serve: serve()
        self.fallbacks = 0
        self._routes = Routes()

    @contextmanager
    def using(self, scheduler_bag: Any, answer: Callable[..., Any]) -> Iterator[None]:
        from airflow.api_fastapi.common.dagbag import create_dag_bag

        self._routes.find("PATCH", "/task-instances/")  # Every run needs these, so they are imported with the rest.
        bag = scheduler_bag if hasattr(scheduler_bag, "get_dag_for_run") else create_dag_bag()
        with patch.object(self._state, "dag_bag", bag), patch.object(self, "_answer", answer):
            yield

    def client(self, attempt_id: Any) -> Any:
        client = _client_class()(base_url=None, token="", dry_run=True, transport=self, trust_env=False)
        client.base_url = "http://in-process.invalid./"
        if attempt_id:
            client.headers[_ATTEMPT] = str(attempt_id)
        return client

    def handle_request(self, sent: Any) -> Any:
        """As an httpx transport."""
        from starlette.exceptions import HTTPException

        with comms.serving():
            try:
                status, body, headers = self._answer(sent, lambda: self._serve(sent))
            except HTTPException as error:
                status, headers = error.status_code, {}
                body = json.dumps({"detail": error.detail}, default=str).encode()
            except NoShortcut:
                self.fallbacks += 1
                with patch.object(comms, "all_threads_serve", True):
                    return _stock_transport().handle_request(sent)
        return self._httpx.Response(status, content=body, headers={**headers, "content-type": "application/json"})

    def close(self) -> None:
        """As an httpx transport."""

    def _serve(self, sent: Any) -> tuple[int, bytes, Any]:
        from starlette.requests import Request
        from starlette.responses import Response

        if not (found := self._routes.find(sent.method, sent.url.path)):
            raise NoShortcut
        route = found[0].analysed
        scope = {
            "type": "http",
            "method": sent.method,
            "path_params": found[1],
            "query_string": sent.url.query,
            "headers": [(name.lower(), value) for name, value in sent.headers.raw],
            "app": SimpleNamespace(state=self._state),
        }
        body = json.loads(content) if (content := sent.read()) else None
        response = Response(status_code=route.status_code or 200)
        with ExitStack() as stack:
            answer = _Solver(Request(scope), response, body, stack).call(route.dependant)
            if isinstance(answer, Response):
                return answer.status_code, bytes(answer.body), answer.headers
            return response.status_code, _encode(route, answer), response.headers


def _encode(route: Any, answer: Any) -> bytes:
    from fastapi.routing import serialize_response

    if route.status_code == 204:
        return b""
    options = {"field": route.response_field, "exclude_unset": route.response_model_exclude_unset}
    return json.dumps(_finish(serialize_response(response_content=answer, **options))).encode()


class _Solver:
    """Gives a route its arguments, with FastAPI's own validation."""

    def __init__(self, request: Any, response: Any, body: Any, stack: ExitStack) -> None:
        self._request, self._response, self._body, self._stack = request, response, body, stack
        self._solved: dict[Any, Any] = {}

    def call(self, dependant: Any) -> Any:
        name = getattr(dependant.call, "__name__", type(dependant.call).__name__)
        if name in ("require_auth", "JWTBearer"):
            return self._token()
        if name == "_container":  # It holds only what signs tokens.
            return None
        if name == "_get_async_session":
            return self._stack.enter_context(_async_session())
        arguments = self._arguments(dependant)
        if inspect.isgeneratorfunction(dependant.call):
            return self._stack.enter_context(contextmanager(dependant.call)(**arguments))
        if inspect.isasyncgenfunction(dependant.call):
            raise NoShortcut
        answer = dependant.call(**arguments)
        return _finish(answer) if inspect.iscoroutine(answer) else answer

    def _arguments(self, dependant: Any) -> dict[str, Any]:
        from fastapi import HTTPException
        from fastapi.dependencies.utils import request_body_to_args, request_params_to_args

        arguments, request = {}, self._request
        for each in dependant.dependencies:
            if each.call not in self._solved:
                self._solved[each.call] = self.call(each)
            arguments[each.name] = self._solved[each.call]
        sources = (
            (dependant.path_params, "path_params"),
            (dependant.query_params, "query_params"),
            (dependant.header_params, "headers"),
        )
        parts = [request_params_to_args(fields, getattr(request, source)) for fields, source in sources if fields]
        if dependant.body_params:
            if len(dependant.body_params) > 1 or getattr(dependant.body_params[0].field_info, "embed", False):
                raise NoShortcut
            parts.append(_finish(request_body_to_args(dependant.body_params, self._body, embed_body_fields=False)))
        for values, errors in parts:
            if errors:
                raise HTTPException(422, errors)
            arguments |= values
        arguments |= {dependant.request_param_name: request, dependant.response_param_name: self._response}
        arguments.pop(None, None)
        return arguments

    def _token(self) -> Any:
        from airflow.api_fastapi.execution_api.datamodels import token

        given = self._request.path_params.get("task_instance_id") or self._request.headers.get(_ATTEMPT)
        self._request.scope["airflow_in_process_non_ti_caller"] = not given
        claims = token.TIClaims(scope="execution") if hasattr(token, "TIClaims") else {}
        return token.TIToken(id=uuid.UUID(given) if given else uuid.UUID(int=0), claims=claims)


def _finish(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that has nothing to wait for, as is so when its session is on the in-memory database."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    except RuntimeError as error:
        if "no running event loop" not in str(error):
            raise
    coroutine.close()
    raise NoShortcut


@contextmanager
def _async_session() -> Iterator[Any]:
    from airflow.utils.session import create_session
    from sqlalchemy.ext.asyncio import AsyncSession

    with create_session(scoped=False) as session:
        yield AsyncSession(sync_session_class=cast(Any, lambda **_: session))


@functools.cache
def _client_class() -> Any:
    from airflow.sdk.api.client import Client

    class Once(Client):
        """An error in this process does not pass with time, so there is no use in sending again."""

        def request(self, *args: Any, **kwargs: Any) -> Any:
            kwargs.pop("retry", None)
            if kwargs.get("content") is not None:
                kwargs["headers"] = {"content-type": "application/json", **(kwargs.get("headers") or {})}
            return super(Client, self).request(*args, **kwargs)

    return Once


@functools.cache
def _stock_transport() -> Any:
    from airflow.api_fastapi.common.dagbag import create_dag_bag, dag_bag_from_app
    from airflow.sdk.execution_time.supervisor import in_process_api_server

    stock = in_process_api_server()
    stock.app.dependency_overrides[dag_bag_from_app] = create_dag_bag
    return stock.transport
