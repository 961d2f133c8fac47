"""Binds Airflow to the sandbox at the moment that anything imports it."""

import functools
import gc
import logging
import sys
import traceback
from types import ModuleType
from typing import Any

from dagtest.adapter.database import MetadataDatabase
from dagtest.adapter.serving import is_serving
from dagtest.errors import DagtestError
from dagtest.patching import after_import
from dagtest.sandbox.files.home import AirflowHome

_LOOKUPS = {"airflow.models.variable", "airflow.models.connection", "airflow.secrets.metastore"}


class Startup:
    """An import finder that finds nothing: it is only there to hear of `import airflow` before it happens."""

    def __init__(self, home: AirflowHome, database: MetadataDatabase) -> None:
        self._home, self._database = home, database
        self._log_handlers: list[logging.Handler] = []
        sys.meta_path.insert(0, self)
        after_import("airflow", self._after_import)
        # Airflow's import makes a million objects that never die. Looking through them again and again is slow.
        gc.set_threshold(500_000, 10, 5)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> None:
        if name == "airflow":
            from sqlalchemy import event
            from sqlalchemy.engine import Engine

            self._home.enforce()  # A conftest may have named a database of its own.
            self._log_handlers, logging.root.handlers = logging.root.handlers, []
            if not event.contains(Engine, "do_connect", self._connect):
                event.listen(Engine, "do_connect", self._connect)

    def _connect(self, dialect: Any, record: Any, args: list[Any], options: dict[str, Any]) -> Any:
        """Airflow refuses in-memory URLs, so it is given a file's, and the file is swapped here."""
        if args[:1] != [str(self._home.database_path)]:
            return None
        self._database.own  # noqa: B018
        record.info["is_metadata"] = True
        connection = dialect.connect(self._database.uri, **options | {"uri": True, "check_same_thread": False})
        self._database.prepare(connection)
        return connection

    def _after_import(self, airflow: ModuleType) -> None:
        from sqlalchemy import event
        from sqlalchemy.pool import Pool

        # Airflow's console handler would keep writing to one test's captured output.
        logging.root.handlers[:] = self._log_handlers
        event.listen(Pool, "checkout", self._check_out)

    def _check_out(self, connection: Any, record: Any, proxy: Any) -> None:
        if not record.info.get("is_metadata"):
            return
        self._database.used = True
        if self._database.is_barred() and not is_serving():
            # Airflow sends these to the API server wherever a worker's modules are loaded.
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if _LOOKUPS.isdisjoint(callers):
                raise RuntimeError("Direct database access via the ORM is not allowed in Airflow 3.0")

    def verify(self) -> None:
        from airflow import settings

        if settings.engine is None or settings.engine.url.database != str(self._home.database_path):
            raise DagtestError("Airflow has been bound to a database that is not dagtest's, so nothing will run.")


@functools.cache
def settle_collector() -> None:
    """Once the imports are over, put what they made out of the garbage collector's sight, and let it work as usual."""
    gc.freeze()
    gc.set_threshold(5_000, 5, 10)


def refuse_if_imported() -> None:
    if "airflow.settings" in sys.modules:
        raise DagtestError(
            "Airflow was imported before dagtest, so it is bound to another home and database, and nothing will run. "
            'In a DAG file, move the `if __name__ == "__main__":` block above the Airflow imports. '
            "Under pytest, turn off the plugin that imports Airflow, with `-p no:NAME`."
        )
