"""The in-memory SQLite database that stands in for Airflow's."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, ClassVar

from dagtest.adapter import schema
from dagtest.errors import DagtestError

Content = dict[str, list[tuple[Any, ...]]]  # The rows of each table that has any.


def stored_time(moment: datetime) -> str:
    """As SQLAlchemy keeps a time in SQLite."""
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"


def read_time(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


class MetadataDatabase:
    """Filled on first use, so a test that needs no database pays for none."""

    current: ClassVar["MetadataDatabase"]  # A process has only one.

    def __init__(self, empty: Callable[[], sqlite3.Connection]) -> None:
        MetadataDatabase.current, self._empty = self, empty
        self._listeners: dict[str, Callable[..., Any]] = {}
        self._kept: sqlite3.Connection | None = None
        self._kept_content: Content = {}
        self._kept_schema = -1  # The schema's version when it was last the same as the kept one.
        self.uri = "file:dagtest?mode=memory&cache=shared"
        self.is_barred: Callable[[], bool] = lambda: False  # Whether the code that is running may not use it.
        self.used = False  # Whether it may differ from what was last kept.
        self.touched: defaultdict[str, dict[int, None]] = defaultdict(dict)
        """The rows of watched tables that have changed, in order."""

    @cached_property
    def own(self) -> sqlite3.Connection:
        """A connection for plain SQL. The database lives as long as it stays open."""
        self._kept = self._empty()
        self._kept.isolation_level = None
        schema.adapt(self._kept)
        connection = sqlite3.connect(self.uri, uri=True, check_same_thread=False, isolation_level=None)
        self._kept.backup(connection)
        connection.execute("PRAGMA foreign_keys=ON")
        self.prepare(connection)
        return connection

    @cached_property
    def _unchecked(self) -> sqlite3.Connection:
        """A connection that checks no foreign key, and whose changes nobody hears of."""
        connection = sqlite3.connect(self.uri, uri=True, check_same_thread=False, isolation_level=None)
        connection.create_function("dagtest", -1, lambda *_: None)
        return connection

    @property
    def filled(self) -> bool:
        return self._kept is not None

    def prepare(self, connection: Any) -> None:
        # Airflow reads in one session while it writes in another, and a database in memory has no WAL to allow that.
        connection.cursor().execute("PRAGMA read_uncommitted=ON")
        # The scheduler asks the database what time it is.
        connection.create_function("current_timestamp", 0, lambda: stored_time(datetime.now(UTC)))
        connection.create_function("dagtest", -1, self._tell)

    def _tell(self, name: str, *values: Any) -> None:
        if call := self._listeners.get(name):
            call(*values)

    def has(self, rows: str, *values: Any) -> bool:
        """Whether there are any such rows, as in `xcom WHERE key = ?`."""
        return self.own.execute(f"SELECT 1 FROM {rows} LIMIT 1", values).fetchone() is not None

    def listen(self, event: str, call: Callable[..., object], *values: str) -> None:
        """Until `restore`, call with these SQL values after each such event, as in `INSERT ON variable`."""
        name = re.sub(r"\W", "_", event)
        self._listeners[name] = call
        action = f"SELECT dagtest('{name}', {', '.join(values)})"
        for each in filter(None, (self.own, self._kept)):
            each.execute(f"CREATE TRIGGER IF NOT EXISTS dagtest_{name} AFTER {event} BEGIN {action}; END")

    def watch(self, table: str, *columns: str) -> None:
        """Until `restore`, note in `touched` each row of `table` that comes, goes, or changes in one of `columns`."""
        for event, row in {"INSERT": "NEW", "DELETE": "OLD", f"UPDATE OF {', '.join(columns)}": "NEW"}.items():
            self.listen(f"{event} ON {table}", lambda rowid: self.touched[table].setdefault(rowid), f"{row}.rowid")

    def content(self) -> Content:
        return {table: self.own.execute(f'SELECT * FROM "{table}"').fetchall() for table in self._tables_in_use()}

    def fill(self, content: Content) -> None:
        """Put it in place of all that is there."""
        self.used = True
        with self._unchecked as connection:
            connection.execute("BEGIN IMMEDIATE")
            for table in self._tables_in_use():
                connection.execute(f'DELETE FROM "{table}"')
            for table, rows in content.items():
                connection.executemany(f'REPLACE INTO "{table}" VALUES ({", ".join("?" * len(rows[0]))})', rows)

    def _tables_in_use(self) -> list[str]:
        tables = self.own.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_stat1'")
        have_rows = (f"""SELECT '{name}' WHERE EXISTS (SELECT 1 FROM "{name}")""" for [name] in tables)
        return [name for [name] in self.own.execute(" UNION ALL ".join(have_rows))]

    def _schema_version(self) -> int:
        return self.own.execute("PRAGMA schema_version").fetchone()[0]

    def keep(self) -> None:
        """Make the present content what `restore` goes back to."""
        if self.used and self._kept:
            self.own.backup(self._kept)
            self._kept_content, self._kept_schema = self.content(), self._schema_version()
        self.used = False

    def restore(self) -> None:
        self._listeners.clear()
        if self.used and self._kept:
            from sqlalchemy.orm import close_all_sessions

            close_all_sessions()
            try:
                if self._schema_version() == self._kept_schema:
                    self.fill(self._kept_content)
                else:  # After a whole copy, SQLite must read the schema and compile every statement again.
                    self._kept.backup(self.own)
                    self._kept_content, self._kept_schema = self.content(), self._schema_version()
            except sqlite3.OperationalError as error:
                raise DagtestError(f"The test left a transaction open on Airflow's database: {error}") from None
        self.used = False
