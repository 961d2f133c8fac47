"""Airflow 3's channel from DAG code to its supervisor, made to behave in one process as it does between two."""

import functools
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

listener: Callable[[Any, Callable[[], Any]], Any] | None = None
"""Gets each message, and what sends it on. Gives the reply."""

all_threads_serve = False
"""Set while the stock server, which has threads of its own, handles a request."""

_serving = threading.local()
_one_at_a_time = threading.RLock()


def is_serving() -> bool:
    """Whether this thread is playing the supervisor or the API server just now."""
    return all_threads_serve or getattr(_serving, "depth", 0) > 0


@contextmanager
def serving() -> Iterator[None]:
    _serving.depth = getattr(_serving, "depth", 0) + 1
    try:
        yield
    finally:
        _serving.depth -= 1


def connect(task_runner: ModuleType) -> None:
    """Mends: with no channel, as in a parse or a unit test, `Variable.get` raises ImportError on 3.0."""

    class TaskRunner(ModuleType):
        @property
        def SUPERVISOR_COMMS(self) -> Any:
            # The server's side must not find the channel, or it would send each lookup back to itself.
            if is_serving() or "SUPERVISOR_COMMS" not in vars(self):
                raise AttributeError("SUPERVISOR_COMMS")
            return vars(self)["SUPERVISOR_COMMS"]

        @SUPERVISOR_COMMS.setter
        def SUPERVISOR_COMMS(self, channel: Any) -> None:
            vars(self)["SUPERVISOR_COMMS"] = channel

        @SUPERVISOR_COMMS.deleter
        def SUPERVISOR_COMMS(self) -> None:
            del vars(self)["SUPERVISOR_COMMS"]

    task_runner.__class__ = TaskRunner
    vars(task_runner).setdefault("SUPERVISOR_COMMS", Idle())


class Idle:
    """The channel of code that is no task: a parse, a unit test, a trigger or a DAG's callback."""

    def send(self, msg: Any) -> Any:
        if type(msg).__name__ == "MaskSecret":  # It is masked in this process already.
            return None
        import psutil
        import structlog

        with supervising(None, socket=False) as kind:
            identity = {"id": uuid.UUID(int=0), "pid": os.getpid(), "process": psutil.Process()}
            supervisor = kind(**identity, process_log=structlog.get_logger(), client=kind._api_client())
        supervisor.comms = _channel_class()(supervisor=supervisor)
        return supervisor.comms.send(msg)

    async def asend(self, msg: Any) -> Any:
        return self.send(msg)


@contextmanager
def supervising(attempt_id: Any, *, socket: bool) -> Iterator[Any]:
    """Gives Airflow's in-process supervisor class, talking to our server for this attempt."""
    from dagtest.engine import api

    _channel_class()
    kind = _supervisor_class(socket)
    kind.next_client = api.server().client(attempt_id)
    yield kind


@functools.cache
def _supervisor_class(socket: bool) -> Any:
    from airflow.sdk.execution_time.supervisor import InProcessTestSupervisor

    class Supervisor(InProcessTestSupervisor):
        @classmethod
        def _api_client(cls, *_: Any) -> Any:
            return cls.next_client

        def send_msg(self, msg: Any, request_id: int, error: Any = None, **dump_options: Any) -> None:
            """Mends: a real channel validates each reply anew, and only that turns some dates from text into dates."""
            reply = msg and type(msg).model_validate(msg.model_dump(**dump_options, warnings=False))
            super().send_msg(reply, request_id, error)

    if not socket:
        Supervisor._setup_subprocess_socket = lambda _: nullcontext()
    return Supervisor


@functools.cache
def _channel_class() -> Any:
    """Mends: the in-process channel has no `asend`, is not safe for threads, and lets server errors through raw."""
    from airflow.sdk.api.client import ServerResponseError
    from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
    from airflow.sdk.execution_time import supervisor
    from airflow.sdk.execution_time.comms import ErrorResponse

    def deliver(self: Any, msg: Any) -> Any:
        try:
            self.supervisor._handle_request(msg, self.log, 0)
        except ServerResponseError as error:
            reply = error.response
            detail = {"status_code": reply.status_code, "message": str(error), "detail": reply.json()}
            raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail=detail)) from None
        return self.messages.popleft()

    def send(self: Any, msg: Any) -> Any:
        with _one_at_a_time, serving():
            return listener(msg, lambda: deliver(self, msg)) if listener else deliver(self, msg)

    async def asend(self: Any, msg: Any) -> Any:
        return send(self, msg)

    supervisor.InProcessSupervisorComms.send, supervisor.InProcessSupervisorComms.asend = send, asend
    return supervisor.InProcessSupervisorComms
