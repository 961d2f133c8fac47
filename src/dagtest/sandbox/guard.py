"""Knows whether DAG code is running and whose it is, and keeps what it was stopped from doing."""

import contextvars
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Literal, Self

from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.results import Email, Request
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.hosts import AllowedHosts, show
from dagtest.scrubbing.scrubber import Scrubber

Mode = Literal["replay", "record", "live"]

_PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]
_entered: list["Guard"] = []
# A thread that DAG code started stays DAG code: in a later run, and when it outlives its own.
_dag_threads: weakref.WeakKeyDictionary[threading.Thread, "Guard"] = weakref.WeakKeyDictionary()

sending_http = contextvars.ContextVar("sending_http", default=False)
"""Set while a real HTTP request is under way that may go out."""


@dataclass
class Caller:
    """A task, a callback or a parse, with the lists in which what it does is noted."""

    name: str
    task_id: str | None = None
    requests: list[Request] = field(default_factory=list)
    emails: list[Email] = field(default_factory=list)


def current_guard() -> "Guard | None":
    """None unless this thread runs DAG code."""
    thread = threading.current_thread()
    for guard in _entered[-1:]:
        return None if thread in guard.bystanders else guard
    return _dag_threads.get(thread)


def network_guard() -> "Guard | None":
    """None also in a live run, which may reach anything."""
    return guard if (guard := current_guard()) and guard.mode != "live" else None


class Guard:
    """Entered round one parse or one run."""

    def __init__(self, mode: Mode, scrubber: Scrubber, project: Project, caller: Callable[[], Caller]) -> None:
        self.mode, self.scrubber, self.caller = mode, scrubber, caller
        self.allowed = AllowedHosts(project.allow_hosts)
        self.bystanders: set[threading.Thread] = set()  # The threads that were there before, which are the test's own.
        self.violations: list[str] = []
        self._reported: set[tuple[str, str]] = set()
        self._pid = os.getpid()
        self._from_forks: IO[bytes] | None = None

    def __enter__(self) -> Self:
        self._known_threads = {thread for thread in threading.enumerate() if thread not in _dag_threads}
        self.bystanders = (_entered[-1].bystanders if _entered else self._known_threads) - {threading.current_thread()}
        self._proxies = laid_over(dict.fromkeys(_PROXY_VARIABLES) | {"no_proxy": "*"} if self.mode == "replay" else {})
        self._proxies.__enter__()
        _entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.remove(self)
        self._proxies.__exit__(None, None, None)
        for thread in set(threading.enumerate()) - self._known_threads:
            _dag_threads[thread] = self
        if file := self._from_forks:
            self._from_forks = None
            with file:
                file.seek(0)
                self.violations += dict.fromkeys(file.read().decode().split("\0")[:-1])

    @property
    def is_over(self) -> bool:
        return self not in _entered

    def expect_fork(self) -> None:
        """A fork keeps this guard, but needs a way to tell of what it stops."""
        if not self.is_over and not self._from_forks:
            self._from_forks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def check_lookup(self, host: str, port: int | None) -> None:
        # asyncio looks names up on other threads, so while recording there is no telling which are for HTTP.
        if not (self.mode == "record" or sending_http.get() or self.allowed.may_look_up(host)):
            raise DagtestError(self.refuse(self.caller().name, show(host, port)))

    def check_connection(self, host: str, port: int | None, through: str = "") -> None:
        if not (sending_http.get() or self.allowed.may_reach(host, port)):
            raise DagtestError(self.refuse(self.caller().name, show(host, port), through))

    def refuse(self, who: str, address: str, through: str = "") -> str:
        message = (
            f"{who} tried to reach {address}{f' through {through}' * bool(through)}, and was stopped.\n"
            "Only HTTP from Python is replayed or recorded. Mock the call, or give the task a result with `stubs`. "
            f"If this is a service for tests, add {address} to dagtest_allow_hosts."
        )
        return self.report(who, address, lambda: self.scrubber.text(message))

    def report(self, who: str, what: str, explain: Callable[[], str]) -> str:
        """A retry or a poll says nothing new, so each violation is listed once, and only the first few in full."""
        message = f"{who} was stopped from reaching {self.scrubber.text(what)}."
        if (who, what) in self._reported or len(self._reported) >= 30:
            return message
        self._reported.add((who, what))
        self.violations.append(message := explain() if len(self._reported) <= 5 else message)
        if self._from_forks and os.getpid() != self._pid:
            self._from_forks.write(message.encode(errors="replace") + b"\0")
        return message


os.register_at_fork(before=lambda: guard.expect_fork() if (guard := current_guard()) else None)
