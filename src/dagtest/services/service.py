"""What a stand-in is, and what dagtest offers it. docs/services.md says how to add one."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from dagtest.errors import DagtestError
from dagtest.fixtures.exchange import Reply, Sent
from dagtest.sandbox.guard import current_guard

KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|[spf]k|seq)s?$)|[a-z]Id$")
"""A name that suggests a key."""


class Connection(NamedTuple):
    """One of the project's connections, as Airflow reads it."""

    conn_id: str
    conn_type: str
    host: str | None
    port: int | None
    schema: str | None
    login: str | None
    password: str | None
    extra: dict[str, Any]


class TableRows(list[dict[str, Any]]):
    """A table in a snapshot."""

    generated: frozenset[str] = frozenset()  # The columns that a sequence fills.
    foreign_keys: frozenset[str] = frozenset()


@dataclass
class Surroundings:
    """What all services share. dagtest keeps it current."""

    data: Path = Path()  # The folder fixtures/data.
    connections: dict[str, Connection] = field(default_factory=dict)  # Those of the current test, by lower-case id.
    now: Callable[[], datetime | None] = lambda: None  # The run's clock. None between runs.
    in_a_run: bool = False
    opened_by_test: bool = False  # Whether the test has used its `services` fixture.


class Service:
    """Stands in for one kind of outside system. A process has one of each, made when a connection first has its type.

    Keep `__init__` and `start` light: import and start the real engine when DAG code or the test first uses it.
    """

    def __init__(self, surroundings: Surroundings) -> None:
        self.surroundings = surroundings
        self.connection_types: set[str] = set()  # Those that its entry points claim.
        self.at_exit = ExitStack()  # Closed when the process ends.

    def start(self) -> None:
        """Begin to catch the clients, if that takes patches."""

    def open(self, connection: Connection) -> Any:
        """What `services[conn_id]` gives."""
        raise DagtestError(f"The stand-in for {connection.conn_id!r} holds no data. `run.effects` shows what it got.")

    def answer(self, request: Sent) -> Reply | None:
        """The reply to an HTTP request that no recording and no allowed host answers. None if it is for another."""
        return None

    def environment(self) -> dict[str, str | None]:
        """Environment variables for each run that has one of its connections."""
        return {}

    def stubbed(self, operator: Any, context: Any) -> None:
        """A task is rendered, and a stub is about to run in its place."""

    def reset(self) -> None:
        """Forget what the last test did. The next one starts from the fixtures."""

    def snapshot(self) -> dict[str, Any]:
        """The data that it holds now, by table or path, in a form that `==` compares."""
        return {}

    @property
    def connections(self) -> list[Connection]:
        return [each for each in self.surroundings.connections.values() if each.conn_type in self.connection_types]

    @property
    def is_asked(self) -> bool:
        """Whether the calling code is to get the stand-in: a run that is not live, or a test that has `services`."""
        guard = current_guard()
        return guard.mode == "replay" and self.surroundings.in_a_run if guard else self.surroundings.opened_by_test

    def data_folder(self, connection: Connection) -> Path | None:
        """fixtures/data/<conn_id>, if there is one."""
        folders = self.surroundings.data.glob("*/")
        return next((each for each in folders if each.name.lower() == connection.conn_id and each.is_dir()), None)


def refusal(message: str) -> DagtestError:
    """An error to raise for what a stand-in cannot do. It fails the test, whatever the task does with it."""
    if guard := current_guard():
        who = guard.caller().name
        guard.report(who, message, lambda: guard.scrubber.text(f"{who}: {message}"))
    return DagtestError(message)
