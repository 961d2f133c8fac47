"""Knows whether DAG code is running and whose it is, and keeps what it was stopped from doing."""

import contextvars
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Literal, Self

from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.results import Effect, Email, Request
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.hosts import METADATA_ADDRESS, NO_CLOUD_PROBES, AllowedHosts, show
from dagtest.sandbox.own_work import is_own_work
from dagtest.sandbox.writable import Change, Writable
from dagtest.scrubbing.scrubber import Scrubber

Mode = Literal["replay", "record", "live"]

_PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]
_SHELLS_PROBES = {name: os.environ.get(name) for name in NO_CLOUD_PROBES}
_entered: list["Guard"] = []
# A thread that DAG code started stays DAG code: in a later run, and when it outlives its own.
_dag_threads: weakref.WeakKeyDictionary[threading.Thread, "Guard"] = weakref.WeakKeyDictionary()

lasting_violations: dict[Path, dict[str, None]] = {}
"""For each project's root, those of the code that Airflow imports only once. Every later parse and run has them."""

sending_http = contextvars.ContextVar("sending_http", default=False)
"""Set while a real HTTP request is under way that may go out."""


@dataclass
class Caller:
    """A task, a callback or a parse, with the lists in which what it does is noted."""

    name: str
    task_id: str | None = None
    requests: list[Request] = field(default_factory=list)
    emails: list[Email] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)


def current_guard() -> "Guard | None":
    """None unless this thread runs DAG code."""
    if is_own_work():
        return None
    thread = threading.current_thread()
    for guard in _entered[-1:]:
        return None if thread in guard.bystanders else guard
    return _dag_threads.get(thread)


def network_guard() -> "Guard | None":
    """None also in a live run, which may reach and change anything."""
    return guard if (guard := current_guard()) and guard.mode != "live" else None


def note_effect(service: str, action: str, target: str, **detail: Any) -> None:
    """Add to the effects of the DAG code that is running, if any is."""
    if guard := current_guard():
        caller, scrub = guard.caller(), guard.scrubber
        caller.effects.append(
            Effect(caller.task_id, datetime.now(UTC), service, action, scrub.text(target), scrub.data(detail))
        )


class Guard:
    """Entered round one parse or one run."""

    def __init__(self, mode: Mode, scrubber: Scrubber, project: Project, caller: Callable[[], Caller]) -> None:
        self.mode, self.scrubber, self.caller = mode, scrubber, caller
        self.allowed = AllowedHosts(project.allow_hosts)
        self.bystanders: set[threading.Thread] = set()  # The threads that were there before, which are the test's own.
        self.violations: list[str] = []
        self.is_for_good = False  # Whether its violations are lasting ones.
        self._project = project
        self._reported: set[tuple[str, str]] = set()
        self._pid = os.getpid()
        self._from_forks: IO[bytes] | None = None

    def __enter__(self) -> Self:
        self._known_threads = {thread for thread in threading.enumerate() if thread not in _dag_threads}
        self.bystanders = (_entered[-1].bystanders if _entered else self._known_threads) - {threading.current_thread()}
        self.is_for_good = any(outer.is_for_good for outer in _entered)
        offline = dict.fromkeys(_PROXY_VARIABLES) | {"no_proxy": "*"}
        # Real requests may need the credentials of the machine's cloud role.
        online = {name: value for name, value in _SHELLS_PROBES.items() if name not in self._project.env}
        self._environ = laid_over(offline if self.mode == "replay" else online)
        self._environ.__enter__()
        _entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.remove(self)
        self._environ.__exit__(None, None, None)
        for thread in set(threading.enumerate()) - self._known_threads:
            _dag_threads[thread] = self
        if file := self._from_forks:
            self._from_forks = None
            with file:
                file.seek(0)
                self.violations += dict.fromkeys(file.read().decode().split("\0")[:-1])
        lasting = lasting_violations.setdefault(self._project.root, {})
        if self.is_for_good:
            lasting |= dict.fromkeys(self.violations)
            self.violations.clear()
        elif not _entered:
            self.violations[:0] = lasting

    @functools.cached_property
    def writable(self) -> Writable:
        return Writable(self._project)

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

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

    def check_change(self, change: Change) -> None:
        if path := self.writable.refused(change):
            raise DagtestError(self.refuse_change(self.caller().name, change.verb, path))

    def refuse_change(self, who: str, verb: str, path: Path, through: str = "") -> str:
        folder = path if os.path.isdir(path) or not path.parent.name else path.parent  # noqa: PTH112
        message = (
            f"{who} tried to {verb} {path}{f' through {through}' * bool(through)}, and was stopped.\n"
            f"DAG code may change files only in the project and the temporary folder. Add `{folder} = {folder}` to "
            f"dagtest_paths to let it change the real folder, or `{folder}` for an empty scratch folder in its place."
        )
        return self.report(who, str(path), lambda: self.scrubber.text(message))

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
        if METADATA_ADDRESS.search(what):
            message = (
                f"{who} tried to reach {self.scrubber.text(what)}, and was stopped.\n"
                "That is a cloud's metadata service, where a client looks for real credentials when it has none. "
                "Give its connection made-up credentials in your fixtures, or give the task a result with `stubs`."
            )
        elif len(self._reported) <= 5:
            message = explain()
        self.violations.append(message)
        if self._from_forks and self.is_forked:
            self._from_forks.write(message.encode(errors="replace") + b"\0")
        return message


os.register_at_fork(before=lambda: guard.expect_fork() if (guard := current_guard()) else None)
