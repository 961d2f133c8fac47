"""Patches for the process in which `dagtest check` imports DAG files."""

import signal
from collections.abc import Callable
from typing import Any

from dagtest.patching import PatchGroup, mends, speeds_up

WHILE_CHECKING = PatchGroup()
_sound_schemas: set[str] = set()


@speeds_up("jsonschema:Draft202012Validator.check_schema", WHILE_CHECKING)
def _check_schema_once(check: Callable[..., None], cls: type, schema: Any, *args: Any, **options: Any) -> None:
    """Each look at a param checks its schema anew, which can be most of the time that a DAG takes."""
    if (key := repr(schema)) not in _sound_schemas:
        check(cls, schema, *args, **options)
        _sound_schemas.add(key)


@mends("signal:signal", WHILE_CHECKING)
def _let_it_crash(set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
    """Airflow 3 handles SIGSEGV in Python, so a file that crashes would spin until it timed out."""
    return number == signal.SIGSEGV or set_handler(number, handler)
