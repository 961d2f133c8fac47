"""While DAG code is parsed or run, its HTTP is played or recorded, and anything else that it tries is stopped."""

import contextvars
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple, Self
from urllib.parse import urlsplit

from dagtest.errors import DagtestError
from dagtest.recording import clients
from dagtest.recording.exchange import Reply, Sent, as_text
from dagtest.recording.scrub import Scrubber
from dagtest.recording.tape import Tape
from dagtest.recording.tidy import clean_request
from dagtest.results import Request
from dagtest.sandbox import children, guard
from dagtest.sandbox.environment import set_environ
from dagtest.sandbox.hosts import AllowedHosts, show

_PROXY_VARIABLES = [case(f"{kind}_proxy") for kind in ("http", "https", "all", "no") for case in (str.lower, str.upper)]


class Caller(NamedTuple):
    name: str
    task_id: str | None
    requests: list[Request]


_entered: list["Traffic"] = []
# A thread that DAG code started stays DAG code: in a later run, and when it outlives its own.
_dag_threads: weakref.WeakKeyDictionary[threading.Thread, "Traffic"] = weakref.WeakKeyDictionary()
_sending_http = contextvars.ContextVar("sending_http", default=False)


def _current() -> "Traffic | None":
    thread = threading.current_thread()
    for traffic in _entered[-1:]:
        return None if thread in traffic.bystanders else traffic
    return _dag_threads.get(thread)


def _guarding() -> "Traffic | None":
    traffic = _current()
    return None if traffic is None or (traffic.tape.live and traffic.tape.taken is None) else traffic


@functools.cache
def install_hooks() -> None:
    """They stay for the life of the process. Call this before a test can mock what they wrap."""
    clients.hook(lambda: _Call(traffic) if (traffic := _current()) else None)
    guard.hook(_guarding)
    children.hook(lambda: traffic.new_warden() if (traffic := _guarding()) else None)
    os.register_at_fork(before=lambda: traffic.expect_fork() if (traffic := _guarding()) else None)


class Traffic:
    def __init__(
        self, tape: Tape, *, scrubber: Scrubber, allow_hosts: Sequence[str], caller: Callable[[], Caller]
    ) -> None:
        self.tape, self.scrubber, self.caller = tape, scrubber, caller
        self.allowed = AllowedHosts(allow_hosts)
        self.bystanders: set[threading.Thread] = set()
        self.violations: list[str] = []
        self._reported: set[tuple[str, str]] = set()
        self._pid = os.getpid()
        self._from_forks: IO[bytes] | None = None

    def __enter__(self) -> Self:
        install_hooks()
        others = {thread for thread in threading.enumerate() if thread not in _dag_threads}
        self.bystanders = (_entered[-1].bystanders if _entered else others) - {threading.current_thread()}
        self._known_threads = others
        self._proxies = {name: os.environ.get(name) for name in _PROXY_VARIABLES}
        if not self.tape.live:
            set_environ(dict.fromkeys(_PROXY_VARIABLES) | {"no_proxy": "*"})
        _entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        _entered.remove(self)
        set_environ(self._proxies)
        for thread in set(threading.enumerate()) - self._known_threads:
            _dag_threads[thread] = self
        if file := self._from_forks:
            self._from_forks = None
            with file:
                file.seek(0)
                self.violations += dict.fromkeys(file.read().decode().split("\0")[:-1])

    def expect_fork(self) -> None:
        """A fork keeps these guards, but needs a way to tell of what they stop."""
        if self in _entered and not self._from_forks:
            self._from_forks = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115

    def new_warden(self) -> children.Warden:
        report = functools.partial(self.refuse, self.caller().name, through="a child process")
        return children.Warden(self.allowed, report, lambda: self not in _entered)

    def check_lookup(self, host: str, port: int | None) -> None:
        # asyncio looks names up on other threads, so while recording there is no telling which are for HTTP.
        if not (self.tape.live or _sending_http.get() or self.allowed.may_look_up(host)):
            raise DagtestError(self.refuse(self.caller().name, show(host, port)))

    def check_connection(self, host: str, port: int | None, through: str = "") -> None:
        if not (_sending_http.get() or self.allowed.may_reach(host, port)):
            raise DagtestError(self.refuse(self.caller().name, show(host, port), through))

    def refuse(self, who: str, address: str, through: str = "") -> str:
        return self.report(
            who,
            address,
            lambda: self.scrubber.text(
                f"{who} tried to reach {address}{f' through {through}' * bool(through)}, and was stopped.\n"
                "Only HTTP from Python is replayed or recorded. Mock the call, or give the task a result with `stubs`. "
                f"If this is a service for tests, add {address} to dagtest_allow_hosts."
            ),
        )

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


class _Call:
    """One HTTP request of DAG code."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._tape = traffic, traffic.tape
        self.is_recorded = self._tape.taken is not None

    def __enter__(self) -> None:
        self._was_sending = _sending_http.get()

    def __exit__(self, *error: object) -> None:
        _sending_http.set(self._was_sending)

    def note_request(self, request: Sent) -> None:
        self._caller = self._traffic.caller()
        self._clean = clean = clean_request(request, self._traffic.scrubber, learn=self._tape.live)
        body = (as_text(clean.body) or clean.body) if clean.body else None
        self._listed = Request(clean.method, clean.url, body, None, self._caller.task_id)
        self._caller.requests.append(self._listed)

    def note_status(self, status: int) -> None:
        self._listed.status = status

    def play(self, request: Sent) -> Reply | None:
        """The recorded reply, or None if the real request may go out."""
        self.note_request(request)
        if reply := self._tape.play(request):
            self._listed.status = None if reply.error else reply.status
            return reply
        url = urlsplit(request.url)
        port = url.port or (443 if url.scheme == "https" else 80)
        if not (self._tape.live or self._traffic.allowed.may_reach(url.hostname or "", port)):
            who, what = self._caller.name, f"{self._clean.method} {self._clean.url}"
            raise DagtestError(self._traffic.report(who, what, lambda: self._tape.explain_miss(who, self._clean)))
        _sending_http.set(True)
        return None

    def record(self, request: Sent, reply: Reply) -> None:
        self._listed.status = None if reply.error else reply.status
        self._tape.record(request, reply)
