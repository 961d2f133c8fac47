"""A session of fakesnow's, and what `services[conn_id]` gives for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.services.sql.database import Database, Table, quote

_TABLES = """select database_name, schema_name, table_name from duckdb_tables()
    where not temporary and database_name != '_fs_global' and schema_name != '_fs_information_schema' order by all"""


def new_account() -> Any:
    from fakesnow.instance import FakeSnow

    account = FakeSnow()
    # DuckDB opens sockets in C, where the guard does not see them.
    account.duck_conn.execute("set autoinstall_known_extensions = false; set autoload_known_extensions = false")
    account.duck_conn.execute("set global ieee_floating_point_ops = false")  # Else 1 / 0 is infinity.
    return account


def open_session(account: Any, /, database: str | None = None, schema: str | None = None, **options: Any) -> Any:
    """With no schema named, it is PUBLIC."""
    parameters = {name.upper(): value for name, value in (options.get("session_parameters") or {}).items()}
    known = {name: options[name] for name in ("paramstyle", "autocommit") if options.get(name) is not None}
    session = account.connect(database or None, schema or ("PUBLIC" if database else None), **known)
    session.statement_count = int(parameters.get("MULTI_STATEMENT_COUNT", 1))
    return session


class SnowflakeDatabase(Database):
    dialect = "snowflake"

    def __init__(self, conn_id: str, session: Any) -> None:
        super().__init__(conn_id)
        self._session, self._home = session, (session.database, session.schema)

    def _run(self, sql: str, parameters: Any = None) -> list[dict[str, Any]]:
        from snowflake.connector import DictCursor, Error

        try:
            return self._session.cursor(DictCursor).execute(sql, parameters, num_statements=0).fetchall()
        except Error as error:
            raise DagtestError(error.raw_msg) from None

    def _run_file(self, path: Path, text: str) -> None:
        """CREATE SCHEMA and USE move the session, but only until the end of the file."""
        super()._run_file(path, text)
        if all(self._home):
            self._run(f"use database {self._home[0]}; use schema {self._home[1]}")

    def _tables(self) -> dict[str, str]:
        return {".".join(names): quote(*names) for names in self._session._duck_conn.execute(_TABLES).fetchall()}

    def _sequences(self) -> tuple[list[Any], list[Any], set[int]]:
        ask, table = self._session._duck_conn.execute, "concat_ws('.', database_name, schema_name, table_name)"
        filled = ask(
            f"select {table}, column_name from duckdb_columns() where column_default like 'nextval%'"
        ).fetchall()
        foreign = f"select {table}, unnest(constraint_column_names) from duckdb_constraints() "
        foreign += "where constraint_type = 'FOREIGN KEY'"
        return (
            filled,
            ask(foreign).fetchall(),
            {last for [last] in ask("select last_value from duckdb_sequences()").fetchall()},
        )

    def _qualified(self, name: str) -> str:
        return ".".join([*map(str, self._home[: 2 - name.count(".")]), name])

    def _describe(self, quoted: str) -> Table:
        return Table(quoted, dict(row[:2] for row in self._session._duck_conn.execute(f"describe {quoted}").fetchall()))

    def _insert(self, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Straight into DuckDB, since translating thousands of values takes long."""
        import duckdb

        self._run("select 1")  # It sets the clock that defaults read.
        values = ",".join([f"({','.join('?' * len(columns))})"] * len(rows))
        try:
            sql = f"insert into {table.name} ({', '.join(map(quote, columns))}) values {values}"
            self._session._duck_conn.execute(sql, [value for row in rows for value in row])
        except duckdb.Error as error:
            raise DagtestError(str(error).partition("\n")[0]) from None
