"""Guards the project's code that Airflow imports by itself: the plugins folder and airflow_local_settings."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from dagtest.adapter.base import GuardParse
from dagtest.errors import DagtestError
from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.guard import current_guard, lasting_violations

GUARD_SITE_CODE = PatchGroup()


@contextmanager
def _guarded(guard_parse: GuardParse, file: str) -> Iterator[None]:
    with guard_parse(Path(file)):
        if guard := current_guard():
            guard.is_for_good = True
        yield


@mends("importlib.util:spec_from_loader", GUARD_SITE_CODE)
def _load_plugin(guard_parse: GuardParse, make_spec: Callable[..., Any], name: str, loader: Any, **options: Any) -> Any:
    """Airflow runs every file in the plugins folder, at a moment when no guard may be up."""
    folder, file = os.environ.get("AIRFLOW__CORE__PLUGINS_FOLDER"), getattr(loader, "__dict__", {}).get("path")
    if folder and isinstance(file, str) and Path(file).is_relative_to(folder):
        execute = loader.exec_module

        def guarded(module: ModuleType) -> None:
            with _guarded(guard_parse, file):
                execute(module)

        loader.exec_module = guarded
    return make_spec(name, loader, **options)


@mends("airflow.settings:import_local_settings", GUARD_SITE_CODE)
def _load_local_settings(guard_parse: GuardParse, load: Callable[[], None]) -> None:
    """Airflow runs this file as it is imported, when no guard may be up."""
    if not ((spec := importlib.util.find_spec("airflow_local_settings")) and spec.origin):
        return load()
    try:
        with _guarded(guard_parse, spec.origin):
            load()
    except DagtestError as error:  # Airflow cannot be imported a second time, so a violation is told of later.
        if not any(str(error) in each for each in lasting_violations.values()):
            raise
    return None
