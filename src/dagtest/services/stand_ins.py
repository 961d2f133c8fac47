"""The services of a process. A connection's type picks one, by the entry points of the group `dagtest.services`."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures.exchange import Reply, Sent
from dagtest.patching import swapped
from dagtest.sandbox.environment import laid_over
from dagtest.services.containers import Containers
from dagtest.services.email import EmailService
from dagtest.services.http.clients import HttpService
from dagtest.services.service import Connection, Service, Surroundings


@functools.cache
def _claims() -> dict[str, EntryPoint]:
    """By connection type. Another package's claim beats ours."""
    found = sorted(entry_points(group="dagtest.services"), key=lambda each: not each.module.startswith("dagtest."))
    return {each.name: each for each in found}


def _close(service: Service, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has only a copy.
        service.at_exit.close()


class StandIns:
    def __init__(self) -> None:
        self.surroundings = Surroundings()
        self._services: dict[type[Service], Service] = {}
        self.http = self._start(HttpService)
        self.http.stand_in = self._answer
        self._start(EmailService)
        self._start(Containers)

    def _start(self, kind: type[Service]) -> Any:
        if kind not in self._services:
            self._services[kind] = service = kind(self.surroundings)
            service.start()
            atexit.register(_close, service, os.getpid())
        return self._services[kind]

    def meet(self, connections: dict[str, Connection], data: Path) -> None:
        """Have a service ready for each of these connections whose type is claimed."""
        self.surroundings.data = data
        self.surroundings.connections |= connections
        for conn_type in sorted({each.conn_type for each in connections.values()}):
            if claim := _claims().get(conn_type):
                self._start(claim.load()).connection_types.add(conn_type)

    @contextmanager
    def serving(self, now: Callable[[], datetime]) -> Iterator[None]:
        """For the length of one run that is neither live nor being recorded."""
        in_use = (service for service in self._services.values() if service.connections)
        environment = {name: value for service in in_use for name, value in service.environment().items()}
        with swapped(self.surroundings, now=now, in_a_run=True), laid_over(environment):
            yield

    def open(self, conn_id: str) -> Any:
        known = self.surroundings.connections
        if not (connection := known.get(str(conn_id).lower())):
            raise DagtestError(f"There is no connection {conn_id!r} in the fixtures. {did_you_mean(conn_id, known)}")
        if connection.conn_type not in _claims():
            raise DagtestError(
                f"The connection {conn_id!r} has the type {connection.conn_type!r}, and there is no stand-in for that. "
                f"There are: {', '.join(sorted(_claims()))}."
            )
        self.surroundings.opened_by_test = True
        return self._services[_claims()[connection.conn_type].load()].open(connection)

    def _answer(self, request: Sent) -> Reply | None:
        asked = (service for service in self._services.values() if service.connections and service.is_asked)
        return next(filter(None, (service.answer(request) for service in asked)), None)

    def stubbed(self, operator: Any, context: Any) -> None:
        for service in self._services.values():
            service.stubbed(operator, context)

    def snapshot(self) -> dict[str, Any]:
        held = ((kind.__name__.lower(), service.snapshot()) for kind, service in self._services.items())
        return {f"{service} {name}": value for service, values in held for name, value in values.items()}

    def reset(self) -> None:
        for service in self._services.values():
            service.reset()
        self.surroundings.connections, self.surroundings.opened_by_test = {}, False
