"""Puts off slow imports that few runs need, until something does need them."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

from dagtest.patching import Patch, Target, after_import


def _put_off(target: Target, library: str, *classes: str) -> tuple[Patch, str, tuple[str, ...]]:
    """`target` is what its module makes of the library. `classes` are only named there, and get placeholders."""
    return Patch(target, f"It imports {library}, which few runs use.", is_shortcut=True), library, classes


_REMOVER = "airflow.{}.decorators:_TaskDecoratorRemover.__bases__".format
_TABLE = [
    _put_off(
        {(2,): "airflow.utils.json:AirflowJsonProvider.__bases__", (3,): None}, "flask.json.provider", "JSONProvider"
    ),
    _put_off({(3,): _REMOVER("utils"), (3, 1): _REMOVER("sdk.definitions._internal")}, "libcst", "CSTTransformer"),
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
            patch, library, classes = entry
            sys.modules[library] = placeholder = _Placeholder(library)
            vars(placeholder).update({each: type(each, (), {}) for each in classes})
            after_import(name, partial(_withdraw, placeholder))
            if str(patch.target).endswith(".__bases__"):
                after_import(name, lambda _: after_import(library, partial(_rebase, patch, classes[0])))


def _rebase(patch: Patch, base: str, library: ModuleType) -> None:
    """The class that was made on a placeholder gets its real base."""
    if found := patch.find():
        setattr(*found, (getattr(library, base),))
