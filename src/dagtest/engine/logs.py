"""Takes what DAG code logs and prints, and drops what Airflow says about itself."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, ClassVar, TextIO
from unittest.mock import patch

from dagtest.engine.tracebacks import own_traceback
from dagtest.sandbox.waits import in_debugger

_MACHINERY = r"(airflow|dagtest|sqlalchemy|fastapi|starlette|cadwyn\w*|pydantic)\."
_CHATTY = re.compile(r"^(vcr|alembic)\.|secrets_masker")

Destination = Callable[[bool], list[str] | None]
"""Gives the log of the task whose own code is running, if any. With True, also while Airflow works for that task."""


@contextmanager
def captured(destination: Destination = lambda _: None, *, echo: bool = False) -> Iterator[None]:
    """With `echo`, DAG code's records also reach the handlers that were there, such as pytest's caplog."""
    handler = _Handler(destination, echo)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_MACHINERY)  # A warning about DAG code is put down to that code.
        stack.enter_context(patch.object(logging.root, "handlers", [handler]))
        stack.enter_context(patch.multiple(logging.getLogger("airflow.task"), handlers=[], propagate=True))
        if structlog := sys.modules.get("structlog"):
            # In place, since the loggers that exist already hold this list.
            processors = structlog.get_config()["processors"]
            processors.insert(0, handler.take_event)
            stack.callback(processors.remove, handler.take_event)
        yield


@contextmanager
def quiet_airflow() -> Iterator[None]:
    """Import Airflow, and hide its own records and its warnings about itself."""
    logging.disable(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import airflow.models.dagrun  # noqa: F401
    finally:
        logging.disable(logging.NOTSET)
    with captured():
        yield


class _Handler(logging.Handler):
    def __init__(self, destination: Destination, echo: bool) -> None:
        super().__init__()
        self._destination, self._echo = destination, echo
        self.replaced: list[logging.Handler] = [
            each for old in logging.root.handlers for each in getattr(old, "replaced", [old])
        ]

    def emit(self, record: logging.LogRecord) -> None:
        # An error with no traceback is often all that Airflow says of why it has failed a task.
        if (log := self._destination(record.levelno >= logging.ERROR and not record.exc_info)) is None:
            return
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # As in logging itself, a bad format fails no task.
            message = f"{record.msg} {record.args}"
        # "::" starts the marks at which Airflow's web pages fold a log.
        if not message.startswith("::") and not _CHATTY.search(record.name):
            if record.exc_info and record.exc_info[1]:
                message += f"\n{own_traceback(record.exc_info[1])}"
            log.append(f"{record.levelname + ' ' if record.levelno > logging.INFO else ''}{message}\n")
            for handler in self.replaced if self._echo else []:
                handler.handle(record)

    def take_event(self, logger: Any, method: str, event: MutableMapping[str, Any]) -> Any:
        if self._destination(method == "error") is not None and method != "debug":
            message, error = str(event.pop("event", "")), event.pop("exc_info", None)
            name, args = event.pop("logger_name", getattr(logger, "name", "task")), event.pop("positional_args", ())
            fields = "".join(f" {key}={value!r}" for key, value in event.items())
            level = logging.getLevelNamesMapping().get(method.upper(), logging.ERROR)
            exc_info = (type(error), error, None) if isinstance(error, BaseException) else error and sys.exc_info()
            self.emit(logging.LogRecord(name, level, "", 0, message + fields, args, exc_info))
        raise sys.modules["structlog"].DropEvent


class Printed:
    """A fiber's scope in which `print` goes to the task's log, as on a worker."""

    _in_use: ClassVar[tuple[Any, Any] | None] = None

    @classmethod
    def take_back(cls) -> None:
        """pytest puts its own streams in place when its debugger lets go."""
        if cls._in_use:
            sys.stdout, sys.stderr = cls._in_use

    def __init__(self, log: list[str], *, echo: bool) -> None:
        self._log, self._echo = log, echo
        self._stack = ExitStack()
        self._own: tuple[Any, Any] | None = None

    def __enter__(self) -> None:
        out, err = self._own or (_Stream(stream, self._log, self._echo) for stream in (sys.stdout, sys.stderr))
        Printed._in_use = out, err
        self._stack.enter_context(redirect_stdout(out))
        self._stack.enter_context(redirect_stderr(err))

    def __exit__(self, *_: object) -> None:
        self._own, Printed._in_use = (sys.stdout, sys.stderr), None
        self._stack.close()


class _Stream:
    def __init__(self, real: TextIO, log: list[str], echo: bool) -> None:
        self._real, self._log, self._echo = real, log, echo

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if in_debugger(sys._getframe()):
            return self._real.write(text)
        self._log.append(text)
        return self._real.write(text) if self._echo else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
