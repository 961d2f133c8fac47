"""pytest 9.2 imports a warning filter's class before any plugin, which would bind Airflow to the user's real home.

`dagtest.pth` calls this when Airflow is about to be imported under pytest, and there is no sandbox yet.
"""

import importlib.util
import os
import sys
import traceback
from importlib.machinery import ModuleSpec

from dagtest import plugin


def find_airflow() -> ModuleSpec | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    config = next((f.f_locals["self"] for f in frames if f.f_code.co_name == "_catch_configured_warnings"), None)
    if not config or config.pluginmanager.is_blocked("dagtest") or os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        return None
    if not config.pluginmanager.is_registered(plugin):
        config.pluginmanager.register(plugin, "dagtest")
    # The sandbox adds finders of its own, which must hear of this import.
    return importlib.util.find_spec("airflow") if plugin.wake_in_a_project(config) else None
