"""Finds what a test has mocked, since a parse that saw a mock holds only for as long as the mock does."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

from dagtest.patching import mends

_HOMES = ["models", "models.variable", "models.connection", "hooks.base", "providers.common.compat.sdk", "sdk"]
_HOMES += ["sdk.definitions.variable", "sdk.definitions.connection", "sdk.bases.hook"]
_LOOKUPS = ("get", "get_connection", "get_connection_from_secrets")


@mends("unittest.mock:CallableMixin._increment_mock_call")
def hear_mock_calls(hear: Callable[[Any], object], count: Any, called: Any, /, *args: Any, **options: Any) -> None:
    """A file that calls a mock must be parsed again without it, and chaos cannot judge work that a mock has taken."""
    hear(called)
    count(called, *args, **options)


def mocked_lookups() -> list[int]:
    """The ids of whatever stands in for Airflow's ways to get a variable or a connection."""
    homes = filter(None, (sys.modules.get(f"airflow.{name}") for name in _HOMES))
    classes = {
        id(each): each
        for home in homes
        for name in ("Variable", "Connection", "BaseHook")
        if (each := vars(home).get(name))
    }
    return sorted(id(each) for kind in classes.values() for each in _with_lookups(kind) if is_from_a_test(each))


def _with_lookups(kind: Any) -> Iterator[Any]:
    yield kind
    if isinstance(kind, type):
        yield from map(vars(kind).get, _LOOKUPS)
        for below in list[type](type.__subclasses__(kind)):
            yield from _with_lookups(below)


def is_from_a_test(value: Any) -> bool:
    if issubclass(type(value), staticmethod | classmethod):
        value = value.__func__
    if issubclass(type(value), mock.NonCallableMock):
        return True
    if not issubclass(type(value), FunctionType | type):
        return False
    is_a_mock = isinstance(vars(value).get("mock"), mock.NonCallableMock)  # As `autospec` makes it.
    # pytest rewrites the asserts in test modules and conftests, and leaves this name there.
    return is_a_mock or "@pytest_ar" in getattr(sys.modules.get(value.__module__), "__dict__", ())
