"""Airflow 3's channel from DAG code to its supervisor, made to behave in one process as it does between two."""

import functools
import os
import sys
import threading
import uuid
from contextlib import nullcontext
from types import ModuleType
from typing import Any

from dagtest.adapter.serving import is_serving, serving
from dagtest.adapter.v3 import api
from dagtest.patching import Patch, PatchGroup, mends, remembers, skips

TASK_RUNNER, SUPERVISOR = "airflow.sdk.execution_time.task_runner", "airflow.sdk.execution_time.supervisor"
BUNDLE = "dags-folder"
CHANNEL_PATCHES = PatchGroup()

_one_at_a_time = threading.RLock()


class _TaskRunner(ModuleType):
    @property
    def SUPERVISOR_COMMS(self) -> Any:
        if is_serving():  # The server's side would send each lookup back to itself.
            raise AttributeError("SUPERVISOR_COMMS")
        return vars(self)["SUPERVISOR_COMMS"]

    @SUPERVISOR_COMMS.setter
    def SUPERVISOR_COMMS(self, channel: Any) -> None:
        vars(self)["SUPERVISOR_COMMS"] = channel

    @SUPERVISOR_COMMS.deleter
    def SUPERVISOR_COMMS(self) -> None:
        self.SUPERVISOR_COMMS = IdleChannel()


def _with_a_channel(_: type) -> type:
    vars(sys.modules[TASK_RUNNER]).setdefault("SUPERVISOR_COMMS", IdleChannel())
    return _TaskRunner


async def _asend(channel: Any, msg: Any) -> Any:
    return channel.send(msg)


CHANNEL_PATCHES += [
    Patch(f"{TASK_RUNNER}:__class__", "A parse or a unit test has no channel for its lookups.", _with_a_channel),
    Patch(f"{SUPERVISOR}:InProcessSupervisorComms.asend", "A real channel has it.", lambda _: _asend, is_new=True),
    remembers(f"{TASK_RUNNER}:TypeAdapter", "It builds the same validator for each field of each task."),
]


@mends(f"{SUPERVISOR}:InProcessSupervisorComms.send", CHANNEL_PATCHES)
def _send(_: Any, channel: Any, msg: Any) -> Any:
    """It is not safe for threads, and lets the server's errors through raw."""
    from airflow.sdk.api.client import ServerResponseError
    from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
    from airflow.sdk.execution_time.comms import ErrorResponse

    with _one_at_a_time, serving():
        try:
            channel.supervisor._handle_request(msg, channel.log, 0)
        except ServerResponseError as error:
            reply = error.response
            detail = {"status_code": reply.status_code, "message": str(error), "detail": reply.json()}
            raise AirflowRuntimeError(ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail=detail)) from None
        return channel.messages.popleft()


@mends(f"{SUPERVISOR}:InProcessTestSupervisor.send_msg", CHANNEL_PATCHES)
def _reply(send: Any, supervisor: Any, msg: Any, request_id: int, error: Any = None, **dump_options: Any) -> None:
    """A real channel validates each reply anew, and only that turns some dates from text into dates."""
    validated = msg and type(msg).model_validate(msg.model_dump(**dump_options, warnings=False))
    send(supervisor, validated, request_id, error)


class IdleChannel:
    """The channel of code that is no task: a parse, a unit test, a trigger or a DAG's callback."""

    def send(self, msg: Any) -> Any:
        if type(msg).__name__ == "MaskSecret":  # It is masked in this process already.
            return None
        import psutil
        import structlog
        from airflow.sdk.execution_time.supervisor import InProcessSupervisorComms

        kind = supervisor_class(None, needs_socket=False)
        identity = {"id": uuid.UUID(int=0), "pid": os.getpid(), "process": psutil.Process()}
        supervisor = kind(**identity, process_log=structlog.get_logger(), client=kind._api_client())
        supervisor.comms = InProcessSupervisorComms(supervisor=supervisor)
        return supervisor.comms.send(msg)

    asend = _asend


_CLIENT = f"{SUPERVISOR}:InProcessTestSupervisor._api_client"
_SOCKET = f"{SUPERVISOR}:InProcessTestSupervisor._setup_subprocess_socket"
_OUR_CLIENT = Patch(_CLIENT, "Each try talks to our server.", lambda _: classmethod(lambda cls, *_: cls.next_client))
_NO_SOCKET = skips({(3, 1, 4): _SOCKET}, "Few tasks need it and its thread.", nullcontext(), is_shortcut=True)


def supervisor_class(attempt_id: Any, *, needs_socket: bool) -> Any:
    """Airflow's in-process supervisor. The next one that is made talks to our server, for this try."""
    kind = _subclass(needs_socket)
    kind.next_client = api.server().client(attempt_id)
    return kind


@functools.cache
def _subclass(needs_socket: bool) -> Any:
    from airflow.sdk.execution_time.supervisor import InProcessTestSupervisor

    kind = type("Supervisor", (InProcessTestSupervisor,), {})
    for patch in [_OUR_CLIENT] if needs_socket else [_OUR_CLIENT, _NO_SOCKET]:
        patch.apply(to=kind)
    return kind
