"""Airflow 3's execution API, with its own route functions called directly.

The stock in-process server builds every past version of the API, and sends each request through two other threads.
A request that this shortcut cannot serve goes to that server instead.
"""

import copy
import functools
import inspect
import json
import uuid
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, cast

from dagtest.adapter.serving import serving
from dagtest.adapter.v3.routes import Routes
from dagtest.patching import mends, swapped
from dagtest.versions import since

_ATTEMPT = "X-Airflow-In-Process-Attempt-Id"


class NoShortcut(Exception):
    """The request must go to Airflow's own server."""


class Server:
    def __init__(self) -> None:
        from airflow.sdk.api import client

        self._httpx = client.httpx2 if since(3, 4) else client.httpx
        self._state = SimpleNamespace(dag_bag=None)
        self._blank_client = client.Client(base_url=None, token="", dry_run=True, transport=self, trust_env=False)
        self._blank_client.base_url = "http://in-process.invalid./"
        self.fallbacks = 0
        self.routes = Routes()

    def using(self, scheduler_bag: Any) -> AbstractContextManager[None]:
        return swapped(self._state, dag_bag=scheduler_bag if since(3, 1) else None)

    def client(self, attempt_id: Any) -> Any:
        client = copy.copy(self._blank_client)
        _send_once.apply(self, client, {_ATTEMPT: str(attempt_id)} if attempt_id else {}, to=client)
        return client

    def handle_request(self, sent: Any) -> Any:
        """As an httpx transport."""
        from starlette.exceptions import HTTPException

        with serving():
            try:
                status, body, headers = self._serve(sent)
            except HTTPException as error:
                status, headers = error.status_code, {}
                body = json.dumps({"detail": error.detail}, default=str).encode()
            except NoShortcut:
                self.fallbacks += 1
                with serving(on_all_threads=True):  # The stock server has threads of its own.
                    return _stock_transport().handle_request(sent)
        return self._httpx.Response(status, content=body, headers={**headers, "content-type": "application/json"})

    def close(self) -> None:
        """As an httpx transport."""

    def _serve(self, sent: Any) -> tuple[int, bytes, Any]:
        from starlette.requests import Request
        from starlette.responses import Response

        if not (found := self.routes.find(sent.method, sent.url.path)):
            raise NoShortcut
        route = found[0].analysed
        scope = {"type": "http", "method": sent.method, "path_params": found[1], "query_string": sent.url.query}
        scope["headers"] = [(name.lower(), value) for name, value in sent.headers.raw]
        if self._state.dag_bag is None:
            self._state.dag_bag = _new_dag_bag()
        scope["app"] = SimpleNamespace(state=self._state)
        body = json.loads(content) if (content := sent.read()) else None
        response = Response(status_code=route.status_code or 200)
        with ExitStack() as stack:
            answer = _Solver(Request(scope), response, body, stack).call(route.dependant)
            if isinstance(answer, Response):
                return answer.status_code, bytes(answer.body), answer.headers
            return response.status_code, _encode(route, answer), response.headers


server = functools.cache(Server)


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
        sources = {"path_params": dependant.path_params, "query_params": dependant.query_params}
        sources["headers"] = dependant.header_params
        parts = [request_params_to_args(fields, getattr(request, name)) for name, fields in sources.items() if fields]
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
        claims = token.TIClaims(scope="execution") if since(3, 2, 1) else {}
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


@mends("airflow.sdk.api.client:Client.request")
def _send_once(server: Server, client: Any, identity: dict[str, str], _: Any, *args: Any, **options: Any) -> Any:
    """It sends again after a server error, which in this process does not pass with time."""
    headers = {"content-type": "application/json", **identity, **(options.get("headers") or {})}
    parts = {name: options.get(name) for name in ("content", "json", "params")}
    reply = server.handle_request(sent := client.build_request(*args, headers=headers, **parts))
    reply.request = sent
    reply.read()
    for check in client.event_hooks["response"]:
        check(reply)
    return reply


def _new_dag_bag() -> Any:
    from airflow.api_fastapi.common.dagbag import create_dag_bag

    return create_dag_bag()


@functools.cache
def _stock_transport() -> Any:
    from airflow.api_fastapi.common.dagbag import dag_bag_from_app
    from airflow.sdk.execution_time.supervisor import in_process_api_server

    stock = in_process_api_server()
    stock.app.dependency_overrides[dag_bag_from_app] = _new_dag_bag
    return stock.transport
