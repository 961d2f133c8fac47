"""Watches DAG code ask for variables and connections."""

import os
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dagtest.adapter.database import MetadataDatabase
from dagtest.fixtures.values import CONNECTION, VARIABLE, from_environ, to_environ
from dagtest.patching import PatchGroup, Target, mends
from dagtest.project import Project
from dagtest.sandbox.own_work import unguarded

_BACKEND = "airflow.secrets.environment_variables:EnvironmentVariablesBackend"
_PATCHES = PatchGroup()


class Lookup(NamedTuple):
    kind: str  # Either variable or connection.
    key: str

    @property
    def env_name(self) -> str:
        return to_environ((VARIABLE if self.kind == "variable" else CONNECTION) + self.key.upper())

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
        self.deleted: set[str] = set()  # The variables of the environment that the current test has deleted.
        self.wanted_types: dict[str, str] = {}  # For a missing connection, the type of the hook that asked for it.
        _PATCHES.apply(self, on_import=True)

    @contextmanager
    def noted(self, seen: Seen) -> Iterator[Seen]:
        self._listeners.append(seen)
        try:
            yield seen
        finally:
            self._listeners.pop()

    def value(self, lookup: Lookup) -> str | None:
        return self._stored(lookup) or self._in_environment(lookup)

    def _in_environment(self, lookup: Lookup) -> str | None:
        text = os.environ.get(lookup.env_name)
        return None if text is None or lookup.env_name in self.deleted else from_environ(text)

    def stored_variables(self) -> dict[str, tuple[Any, ...]]:
        rows = (
            self._database.own.execute("SELECT key, val, is_encrypted FROM variable") if self._database.filled else []
        )
        return {row[0]: row for row in rows}

    def store_variables(self, rows: Iterable[tuple[Any, ...]]) -> None:
        for row in rows:
            with unguarded():  # It is no effect of a task.
                self._database.own.execute("REPLACE INTO variable (key, val, is_encrypted) VALUES (?, ?, ?)", row)
            self._database.used = True

    def forget_changes(self, names: Collection[str]) -> None:
        """These names in the environment are about to get a test's values, which earlier runs must not hide."""
        self.deleted -= set(names)
        for key in self.stored_variables() if names else ():
            if Lookup("variable", key).env_name in names:
                self._database.own.execute("DELETE FROM variable WHERE key = ?", [key])
                self._database.used = True

    def _move_to_database(self, change: Any, *args: Any, **options: Any) -> Any:
        """Only a variable in the database can be updated or deleted, and a fixture's is in the environment."""
        lookup = Lookup(
            "variable", str(options.get("key") or next(each for each in args if not isinstance(each, type)))
        )
        if (value := self._in_environment(lookup)) is not None:
            self.store_variables([] if self._stored(lookup) else [(lookup.key, value, False)])
            self.deleted.add(lookup.env_name)
        return change(*args, **options)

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
        if self._stored(lookup) or lookup.env_name in self.deleted:
            return None
        return (value := get(backend, to_environ(key.upper()), *args, **options)) and from_environ(value)

    @mends(f"{_BACKEND}.get_conn_value", _PATCHES)
    def _get_connection(self, get: Any, backend: Any, conn_id: str, *args: Any, **options: Any) -> Any:
        """A file must be parsed again when a connection that it read changes."""
        self._note(lookup := Lookup("connection", str(conn_id)))
        for frame, _ in traceback.walk_stack(None) if lookup.env_name not in os.environ else ():
            hook = frame.f_locals.get("cls") if frame.f_code.co_name == "get_connection" else None
            if isinstance(kind := getattr(hook, "conn_type", None), str):
                self.wanted_types[lookup.key] = kind
        return (value := get(backend, to_environ(conn_id.upper()), *args, **options)) and from_environ(value)


_SDK_DELETE: Target = {(3,): "airflow.sdk.definitions.variable:Variable.delete"}
for _target in ("airflow.models.variable:Variable.update", "airflow.models.variable:Variable.delete", _SDK_DELETE):
    mends(_target, _PATCHES)(Lookups._move_to_database)


def advice_for(text: str, seen: Seen, project: Project) -> list[str]:
    """How to supply each missing value that the error `text` speaks of."""
    return [lookup.advice(project) for lookup, value in seen.items() if value is None and lookup.key in text]
