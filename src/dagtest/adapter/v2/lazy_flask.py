"""Puts off the import of Flask until something needs it."""

import sys
from types import ModuleType
from typing import Any

from dagtest.patching import Patch, after_import

_IMPORTER, _LIBRARY = "airflow.utils.json", "flask.json.provider"
_REASON = "Airflow imports Flask only to subclass one class that no run uses."
_SHORTCUT = Patch(f"{_IMPORTER}:AirflowJsonProvider.__bases__", _REASON, is_shortcut=True)


class _Placeholder:
    """Holds the place of Flask's JSONProvider."""


class LazyFlask:
    """An import finder that finds nothing, and only listens."""

    def __init__(self) -> None:
        if _SHORTCUT.is_wanted:
            sys.meta_path.insert(0, self)
            after_import(_IMPORTER, self._withdraw)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> None:
        if name == _IMPORTER and "flask" not in sys.modules:
            sys.modules[_LIBRARY] = stand_in = ModuleType(_LIBRARY)
            vars(stand_in)["JSONProvider"] = _Placeholder

    def _withdraw(self, _: ModuleType) -> None:
        if getattr(sys.modules.get(_LIBRARY), "JSONProvider", None) is _Placeholder:
            del sys.modules[_LIBRARY]
            if found := _SHORTCUT.find():
                after_import(_LIBRARY, lambda real: setattr(*found, (real.JSONProvider,)))
