"""Puts off slow imports that no run needs, until something does need them."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

from dagtest.patching import Patch, Target, after_import


def _put_off(target: Target, library: str, *classes: str) -> tuple[Patch, str, tuple[str, ...]]:
    """`target` is what its module makes of the library. `classes` are only named there, and get placeholders."""
    return Patch(target, f"It imports {library}, which no run uses.", is_shortcut=True), library, classes


_FLASK = _put_off(
    {(2,): "airflow.utils.json:AirflowJsonProvider.__bases__", (3,): None}, "flask.json.provider", "JSONProvider"
)
_TABLE = [
    _FLASK,
    _put_off({(2,): "airflow.utils.jwt_signer:jwt", (3,): "airflow.api_fastapi.auth.tokens:jwt"}, "jwt"),
    _put_off({(3,): "fastapi.openapi.models:EmailStr"}, "email_validator"),
    _put_off(
        {(3, 4): "airflow.api_fastapi.common.db.dags:SortParam"},
        "airflow.api_fastapi.common.parameters",
        *("BaseParam", "RangeFilter", "SortParam"),
    ),
]


class _Placeholder(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


def _withdraw(placeholder: ModuleType, *_: Any) -> None:
    if sys.modules.get(placeholder.__name__) is placeholder:
        del sys.modules[placeholder.__name__]


class LazyImports:
    """An import finder that finds nothing, and only listens."""

    def __init__(self) -> None:
        self._by_importer = {str(each[0].target).partition(":")[0]: each for each in _TABLE if each[0].is_wanted}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> None:
        if (entry := self._by_importer.pop(name, None)) and entry[1] not in sys.modules:
            _, library, classes = entry
            sys.modules[library] = placeholder = _Placeholder(library)
            vars(placeholder).update({each: type(each, (), {}) for each in classes})
            after_import(name, partial(_withdraw, placeholder))
            if entry is _FLASK:  # The web server needs the real base class.
                after_import(name, lambda _: after_import(library, _rebase))


def _rebase(flask: ModuleType) -> None:
    if found := _FLASK[0].find():
        setattr(*found, (flask.JSONProvider,))
