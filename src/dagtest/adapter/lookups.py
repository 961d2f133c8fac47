"""Watches DAG code ask for variables and connections."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dagtest.adapter.database import MetadataDatabase
from dagtest.fixtures.values import CONNECTION, VARIABLE
from dagtest.patching import PatchGroup, mends
from dagtest.project import Project

_BACKEND = "airflow.secrets.environment_variables:EnvironmentVariablesBackend"
_PATCHES = PatchGroup()


class Lookup(NamedTuple):
    kind: str  # Either variable or connection.
    key: str

    @property
    def env_name(self) -> str:
        return (VARIABLE if self.kind == "variable" else CONNECTION) + self.key.upper()

    def advice(self, project: Project) -> str:
        file = project.relative(project.fixtures / f"{self.kind}s.yaml")
        example = '"..."' if self.kind == "variable" else '"https://example.com"'
        ways = f"Add the line `{self.key}: {example}` to {file}, or give it to the run"
        return f"The {self.kind} {self.key!r} is not set. {ways}: {self.kind}s={{{self.key!r}: {example}}}."


Seen = dict[Lookup, str | None]


class Lookups:
    def __init__(self, database: MetadataDatabase) -> None:
        self._database = database
        self._listeners: list[Seen] = []
        _PATCHES.apply(self, on_import=True)

    @contextmanager
    def noted(self, seen: Seen) -> Iterator[Seen]:
        self._listeners.append(seen)
        try:
            yield seen
        finally:
            self._listeners.pop()

    def value(self, lookup: Lookup) -> str | None:
        return self._stored(lookup) or os.environ.get(lookup.env_name)

    def _stored(self, lookup: Lookup) -> str | None:
        if not self._database.filled:
            return None
        ask = "SELECT 'stored:' || val FROM variable WHERE key = ?"
        if lookup.kind == "connection":
            ask = "SELECT 'stored' FROM connection WHERE conn_id = ?"
        return next((value for [value] in self._database.own.execute(ask, [lookup.key])), None)

    def _note(self, lookup: Lookup) -> None:
        for seen in self._listeners:
            seen[lookup] = self.value(lookup)

    @mends(f"{_BACKEND}.get_variable", _PATCHES)
    def _get_variable(self, get: Any, backend: Any, key: str, *args: Any, **options: Any) -> Any:
        """A value in the environment hides a later `Variable.set`, which fixtures must not do."""
        self._note(lookup := Lookup("variable", str(key)))
        return None if self._stored(lookup) else get(backend, key, *args, **options)

    @mends(f"{_BACKEND}.get_conn_value", _PATCHES)
    def _get_connection(self, get: Any, backend: Any, conn_id: str, *args: Any, **options: Any) -> Any:
        """A file must be parsed again when a connection that it read changes."""
        self._note(Lookup("connection", str(conn_id)))
        return get(backend, conn_id, *args, **options)


def advice_for(text: str, seen: Seen, project: Project) -> list[str]:
    """How to supply each missing value that the error `text` speaks of."""
    return [lookup.advice(project) for lookup, value in seen.items() if value is None and lookup.key in text]
