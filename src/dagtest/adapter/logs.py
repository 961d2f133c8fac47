"""Takes what DAG code logs and prints, and drops what Airflow says about itself."""

import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from dagtest.patching import swapped
from dagtest.tracebacks import own_traceback

_FRAMEWORKS = r"(airflow|dagtest|sqlalchemy|fastapi|starlette|cadwyn\w*|pydantic)\."
_CHATTY = re.compile(r"^(vcr|alembic)\.|secrets_masker")
_RETURNED, _LONGEST_RESULT = "Done. Returned value was:", 100_000

Destination = Callable[[bool], list[str] | None]
"""Gives the log of the task whose own code is running, if any. With True, also while Airflow works for that task."""


@contextmanager
def captured(destination: Destination = lambda _: None, *, echo: bool = False) -> Iterator[None]:
    """With `echo`, DAG code's records also reach the handlers that were there, such as pytest's caplog."""
    handler = _Handler(destination, echo)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=_FRAMEWORKS)  # A warning about DAG code is put down to that code.
        stack.enter_context(swapped(logging.root, handlers=[handler]))
        stack.enter_context(swapped(logging.getLogger("airflow.task"), handlers=[], propagate=True))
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
        self.replaced: list[Any] = [each for old in logging.root.handlers for each in getattr(old, "replaced", [old])]

    def emit(self, record: logging.LogRecord) -> None:
        # An error with no traceback is often all that Airflow says of why it has failed a task.
        if (log := self._destination(record.levelno >= logging.ERROR and not record.exc_info)) is None:
            return
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # As in logging itself, a bad format fails no task.
            message = f"{record.msg} {record.args}"
        if len(message) > _LONGEST_RESULT and message.startswith(_RETURNED):  # Scrubbing it would take long.
            message = f"{_RETURNED} {len(message):,} characters, which are left out here."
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
