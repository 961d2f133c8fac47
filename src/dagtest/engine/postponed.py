"""Flask, which Airflow 2 imports only to subclass one class that no run uses. It waits until something needs it."""

import sys
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

IMPORTER, _LIBRARY = "airflow.utils.json", "flask.json.provider"


class _Base:
    """Holds the place of Flask's JSONProvider."""


def postpone_flask() -> None:
    """Call this just before `IMPORTER` is imported, and `withdraw` just after."""
    if "flask" not in sys.modules:
        sys.modules[_LIBRARY] = stand_in = ModuleType(_LIBRARY)
        vars(stand_in)["JSONProvider"] = _Base


def withdraw(importer: Any) -> None:
    if getattr(sys.modules.get(_LIBRARY), "JSONProvider", None) is _Base:
        del sys.modules[_LIBRARY]
        provider = importer.AirflowJsonProvider
        register_post_import_hook(lambda real: setattr(provider, "__bases__", (real.JSONProvider,)), _LIBRARY)
