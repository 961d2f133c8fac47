"""One execution of a project's file, and what a test has patched in it since."""

import os
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from dagtest.adapter.lookups import Seen
from dagtest.adapter.mocks import is_from_a_test
from dagtest.adapter.structure import arguments
from dagtest.imports import Stamp


@dataclass
class ModuleRecord:
    """One execution of a file, and everything that its result depends on."""

    module: ModuleType
    path: Path
    stamp: Stamp
    mocked_lookups: list[int]
    called_a_mock: bool = False
    stored: list[Any] = field(default_factory=list)  # The variables that it set.
    env: dict[str, str | None] = field(default_factory=dict)
    lookups: Seen = field(default_factory=dict)
    requested: bool = False
    clock_readers: set[Path] = field(default_factory=set)  # The files that read the clock while it ran.
    moment: datetime | None = None
    imported: list["ModuleRecord"] = field(default_factory=list)
    dags: list[Any] = field(default_factory=list)
    names: dict[str, Any] = field(default_factory=dict)
    task_functions: dict[str, Any] = field(default_factory=dict)  # The function inside each `@task`, by name.
    classes: dict[type, dict[str, Any]] = field(default_factory=dict)

    def patches(self) -> dict[str, Any]:
        """The names that were bound anew since the file ran."""
        return {name: value for name, value in vars(self.module).items() if self.names.get(name, value) is not value}

    def replaced_functions(self) -> dict[int, Any]:
        """By the original's id. An operator holds its function itself, so a patch of the name would pass it by."""
        patches = self.patches()
        replaced = {id(self.names[name]): value for name, value in patches.items() if callable(self.names[name])}
        for name, function in self.task_functions.items():
            replaced[id(function)] = patches.get(name, self.names[name].function)
        return replaced


def _active_patches() -> list[Any]:
    return mock._patch._active_patches  # type: ignore[attr-defined]


def patch_on_an_object(record: ModuleRecord) -> str | None:
    """A patch that sits on an object which running the file again would replace."""
    for kind, attributes in record.classes.items():
        for name, value in vars(kind).items():
            if kind.__module__ == record.module.__name__ and attributes.get(name, value) is not value:
                return f"{kind.__name__}.{name}"
    made = [value for value in record.names.values() if not isinstance(value, ModuleType | type)]
    made += [each for dag in record.dags for each in (dag, *dag.tasks)]
    for each in _active_patches():
        target = each.in_dict if hasattr(each, "in_dict") else each.target
        if any(target is value for value in made) and target is not os.environ:
            return f"{getattr(each, 'attribute', 'the items')} of {type(target).__name__}"
    # `with mock.patch` and monkeypatch keep no list of their patches, so those are known by what they put in.
    for owner in (each for dag in record.dags for each in (dag, *dag.tasks)):
        for name, value in arguments(owner).items():
            if is_from_a_test(value) and not (
                record.called_a_mock or record.mocked_lookups or any(value is each for each in made)
            ):
                return f"{name} of {type(owner).__name__}"
    return None
