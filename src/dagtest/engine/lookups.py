"""Watches DAG code ask for variables and connections."""

import os
from typing import Any, NamedTuple

from wrapt import wrap_function_wrapper

from dagtest.engine.binding import after_import
from dagtest.project import Project
from dagtest.sandbox.database import MemoryDatabase
from dagtest.sandbox.environment import CONNECTION, VARIABLE


class Lookup(NamedTuple):
    kind: str
    """Either variable or connection."""
    key: str

    @property
    def env_name(self) -> str:
        return (VARIABLE if self.kind == "variable" else CONNECTION) + self.key.upper()

    def advice(self, project: Project) -> str:
        file = project.relative(project.fixtures / f"{self.kind}s.yaml")
        example = '"..."' if self.kind == "variable" else '"https://example.com"'
        return (
            f"The {self.kind} {self.key!r} is not set. Add the line `{self.key}: {example}` to {file}, "
            f"or give it to the run: {self.kind}s={{{self.key!r}: {example}}}."
        )


Seen = dict[Lookup, str | None]


class _Noting(NamedTuple):
    listeners: list[Seen]
    seen: Seen

    def __enter__(self) -> Seen:
        self.listeners.append(self.seen)
        return self.seen

    def __exit__(self, *_: object) -> None:
        self.listeners.pop()


class Lookups:
    def __init__(self, database: MemoryDatabase) -> None:
        self._database = database
        self._listeners: list[Seen] = []
        after_import("airflow.secrets.environment_variables")(self._wrap)

    def noted(self, seen: Seen) -> "_Noting":
        """A scope, which may be entered many times, in which lookups are noted in `seen`."""
        return _Noting(self._listeners, seen)

    def value(self, lookup: Lookup) -> str | None:
        return self._stored(lookup) or os.environ.get(lookup.env_name)

    def _stored(self, lookup: Lookup) -> str | None:
        if not self._database.filled:
            return None
        ask = "SELECT 'stored:' || val FROM variable WHERE key = ?"
        if lookup.kind == "connection":
            ask = "SELECT 'stored' FROM connection WHERE conn_id = ?"
        return next((value for [value] in self._database.own.execute(ask, [lookup.key])), None)

    def _wrap(self, module: Any) -> None:
        """Mends: a value in the environment hides a later `Variable.set`, which fixtures must not do."""
        for kind, method, argument in (
            ("variable", "get_variable", "key"),
            ("connection", "get_conn_value", "conn_id"),
        ):

            def look_up(real: Any, _: Any, args: Any, kwargs: Any, kind: str = kind, argument: str = argument) -> Any:
                lookup = Lookup(kind, str(args[0] if args else kwargs[argument]))
                for seen in self._listeners:
                    seen[lookup] = self.value(lookup)
                return None if kind == "variable" and self._stored(lookup) else real(*args, **kwargs)

            wrap_function_wrapper(module.EnvironmentVariablesBackend, method, look_up)


def advice_for(text: str, seen: Seen, project: Project) -> list[str]:
    """How to supply each missing value that the error `text` speaks of."""
    return [lookup.advice(project) for lookup, value in seen.items() if value is None and lookup.key in text]
