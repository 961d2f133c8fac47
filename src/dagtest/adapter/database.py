"""The in-memory SQLite database that stands in for Airflow's."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from dagtest.errors import DagtestError

_WRITTEN_BY_TASKS = [(table, column) for table in ("xcom", "xcom_v2") for column in ("key", "value")]
_WRITTEN_BY_TASKS += [("task_instance", "rendered_map_index"), ("variable", "key"), ("dag_run", "run_id")]


def stored_time(moment: datetime) -> str:
    """As SQLAlchemy keeps a time in SQLite."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"


def read_time(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def _limit_lengths(database: sqlite3.Connection) -> None:
    """SQLite stores text of any length. PostgreSQL keeps to a column's, and takes no NUL in JSON."""
    for table, column in _WRITTEN_BY_TASKS:
        types = {name: kind for _, name, kind, *_ in database.execute(f"PRAGMA table_info({table})")}
        if length := re.search(r"\d+", types.get(column, "")):
            is_bad, what = f"length(NEW.{column}) > {length[0]}", f"text of over {length[0]} characters"
        elif types.get(column) == "JSON":
            is_bad, what = rf"instr(replace(NEW.{column}, '\\', ''), '\u0000')", "a NUL character"
        else:
            continue
        for event in ("INSERT", f"UPDATE OF {column}"):
            database.execute(
                f"CREATE TRIGGER dagtest_{table}_{column}_{event[:6]} BEFORE {event} ON {table} WHEN {is_bad} "
                f"BEGIN SELECT RAISE(ABORT, 'PostgreSQL refuses {what} in {table}.{column}'); END"
            )


class MetadataDatabase:
    """Filled on first use, so a test that needs no database pays for none."""

    def __init__(self, empty: Callable[[], sqlite3.Connection]) -> None:
        self._empty = empty
        self._listeners: dict[str, Callable[..., Any]] = {}
        self._kept: sqlite3.Connection | None = None
        self.uri = "file:dagtest?mode=memory&cache=shared"
        self.is_barred: Callable[[], bool] = lambda: False  # Whether the code that is running may not use it.
        self.used = False  # Whether it may differ from what was last kept.
        self.touched: defaultdict[str, dict[int, None]] = defaultdict(dict)
        """The rows of watched tables that have changed, in order."""

    @cached_property
    def own(self) -> sqlite3.Connection:
        """A connection for plain SQL. The database lives as long as it stays open."""
        self._kept = self._empty()
        _limit_lengths(self._kept)
        connection = sqlite3.connect(self.uri, uri=True, check_same_thread=False, isolation_level=None)
        self._kept.backup(connection)
        connection.execute("PRAGMA foreign_keys=ON")
        self.prepare(connection)
        return connection

    @property
    def filled(self) -> bool:
        return self._kept is not None

    def prepare(self, connection: Any) -> None:
        # Airflow reads in one session while it writes in another, and a database in memory has no WAL to allow that.
        connection.cursor().execute("PRAGMA read_uncommitted=ON")
        # The scheduler asks the database what time it is.
        connection.create_function("current_timestamp", 0, lambda: stored_time(datetime.now(UTC)))
        connection.create_function("dagtest", -1, lambda name, *values: self._listeners[name](*values))

    def listen(self, event: str, call: Callable[..., object], *values: str) -> None:
        """From now on, call with these SQL values after each such event, as in `INSERT ON variable`."""
        name = re.sub(r"\W", "_", event)
        self._listeners[name] = call
        action = f"SELECT dagtest('{name}', {', '.join(values)})"
        self.own.execute(f"CREATE TRIGGER IF NOT EXISTS dagtest_{name} AFTER {event} BEGIN {action}; END")

    def watch(self, table: str, *columns: str) -> None:
        """From now on, note in `touched` each row of `table` that comes, goes, or changes in one of `columns`."""
        for event, row in {"INSERT": "NEW", "DELETE": "OLD", f"UPDATE OF {', '.join(columns)}": "NEW"}.items():
            self.listen(f"{event} ON {table}", lambda rowid: self.touched[table].setdefault(rowid), f"{row}.rowid")

    def keep(self) -> None:
        """Make the present content what `restore` goes back to."""
        if self.used and self._kept:
            self.own.backup(self._kept)
        self.used = False

    def restore(self) -> None:
        if self.used and self._kept:
            from sqlalchemy.orm import close_all_sessions

            close_all_sessions()
            try:
                self._kept.backup(self.own)
            except sqlite3.OperationalError as error:
                raise DagtestError(f"The test left a transaction open on Airflow's database: {error}") from None
        self.used = False
