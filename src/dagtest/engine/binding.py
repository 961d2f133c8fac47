"""Binds Airflow to the sandbox at the moment that anything imports it."""

import atexit
import functools
import gc
import inspect
import logging
import sqlite3
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from dagtest.engine import comms, postponed
from dagtest.engine.versions import is_airflow_3
from dagtest.errors import DagtestError
from dagtest.sandbox.clock import divert_time
from dagtest.sandbox.database import MemoryDatabase
from dagtest.sandbox.environment import Environment

entering: ContextVar[bool] = ContextVar("entering", default=False)
"""Tells our own call of `dag.test()` from one in a user's test."""


def after_import(module: str) -> Callable[[Callable[[Any], None]], None]:
    """Decorator: call the function with `module` as soon as that is imported."""
    return lambda hook: register_post_import_hook(hook, module)


class Binding:
    """A finder that finds nothing: it is only there to hear of `import airflow` before it happens."""

    def __init__(
        self, environment: Environment, database: MemoryDatabase, dag_test: Callable[[Any, dict[str, Any]], Any]
    ) -> None:
        self._environment, self._database, self._dag_test = environment, database, dag_test
        self._log_handlers: list[logging.Handler] = []
        divert_time()
        sys.meta_path.insert(0, self)
        after_import("airflow")(self._settle)
        after_import(postponed.IMPORTER)(postponed.withdraw)
        after_import("airflow.sdk.definitions.dag" if is_airflow_3() else "airflow.models.dag")(self._divert_dag_test)
        after_import("airflow.sdk.execution_time.task_runner")(comms.connect)
        # Airflow's import makes a million objects that never die. Looking through them again and again is slow.
        gc.set_threshold(30_000, 10, 5)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> None:
        if name == postponed.IMPORTER and not is_airflow_3():
            postponed.postpone_flask()
        if name == "airflow":
            from sqlalchemy import event
            from sqlalchemy.engine import Engine

            self._environment.enforce()  # A conftest may have named a database of its own.
            self._log_handlers, logging.root.handlers = logging.root.handlers, []
            if not event.contains(Engine, "do_connect", self._connect):
                event.listen(Engine, "do_connect", self._connect)

    def _connect(self, dialect: Any, record: Any, args: list[Any], options: dict[str, Any]) -> Any:
        """Airflow refuses in-memory URLs, so it is given a file's, and the file is swapped here."""
        if args[:1] != [str(self._environment.database_path)]:
            return None
        self._database.own  # noqa: B018
        self._database.used = True
        connection = dialect.connect(self._database.uri, **options | {"uri": True, "check_same_thread": False})
        self._database.prepare(connection)
        return connection

    def _settle(self, airflow: ModuleType) -> None:
        from sqlalchemy import event
        from sqlalchemy.pool import QueuePool

        # Airflow's console handler would keep writing to one test's captured output.
        logging.root.handlers[:] = self._log_handlers
        if not is_airflow_3():  # It would connect anew for each session, and SQLite would read the schema each time.
            airflow.settings.configure_orm(pool_class=QueuePool)
            atexit.unregister(airflow.settings.dispose_orm)  # It imports the web server, only to close its sessions.
        event.listen(QueuePool, "checkout", lambda *_: setattr(self._database, "used", True))

    def _divert_dag_test(self, module: Any) -> None:
        """A test's own `dag.test()` gets the sandbox and the corrections too."""

        def test(real: Any, dag: Any, args: Any, kwargs: Any) -> Any:
            if entering.get():
                return real(*args, **kwargs)
            return self._dag_test(dag, dict(inspect.signature(real).bind(*args, **kwargs).arguments))

        wrap_function_wrapper(module.DAG, "test", test)

    def verify(self) -> None:
        from airflow import settings

        if settings.engine is None or settings.engine.url.database != str(self._environment.database_path):
            raise DagtestError("Airflow has been bound to a database that is not dagtest's, so nothing will run.")

    def reset_database(self) -> None:
        if self._database.used:
            from sqlalchemy.orm import close_all_sessions

            close_all_sessions()
            try:
                self._database.restore()
            except sqlite3.OperationalError as error:
                raise DagtestError(f"The test left a transaction open on Airflow's database: {error}") from None


@functools.cache
def settle_collector() -> None:
    """Once the imports are over, put what they made out of the collector's sight, and let it work as usual."""
    gc.collect(1)
    gc.freeze()
    gc.set_threshold(5_000, 5, 10)


def refuse_if_imported() -> None:
    if "airflow.settings" in sys.modules:
        raise DagtestError(
            "Airflow was imported before dagtest, so it is bound to another home and database, and nothing will run. "
            'In a DAG file, move the `if __name__ == "__main__":` block above the Airflow imports. '
            "Under pytest, turn off the plugin that imports Airflow, with `-p no:NAME`."
        )
