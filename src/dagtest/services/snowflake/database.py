"""A connection of fakesnow's, and what `services[conn_id]` gives for it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.services.sql.database import Database, Table, quote

_TABLES = r"""select database_name, schema_name, table_name from duckdb_tables()
    where not temporary and not regexp_matches(database_name || ' ' || schema_name, '(?i)\b_fs_') order by all"""


def new_account() -> Any:
    from fakesnow.engine import FakeSnow

    duckdb = (account := FakeSnow())._backend.conn
    # DuckDB opens sockets in C, where the guard does not see them.
    duckdb.execute("set autoinstall_known_extensions = false; set autoload_known_extensions = false")
    duckdb.execute("set global ieee_floating_point_ops = false")  # Else 1 / 0 is infinity.
    return account


def connect_to(account: Any, /, database: str | None = None, schema: str | None = None, **options: Any) -> Any:
    """With no schema named, it is PUBLIC."""
    from fakesnow.dbapi import connect_dbapi

    parameters = {name.upper(): value for name, value in (options.get("session_parameters") or {}).items()}
    known = {name: options[name] for name in ("paramstyle", "autocommit") if options.get(name) is not None}
    client = connect_dbapi(account, database or None, schema or ("PUBLIC" if database else None), **known)
    client.session.statement_count = int(parameters.get("MULTI_STATEMENT_COUNT", 1))
    return client


class SnowflakeDatabase(Database):
    dialect = "snowflake"

    def __init__(self, conn_id: str, client: Any) -> None:
        super().__init__(conn_id)
        self._client, self._duckdb, self._home = client, client.session._duck.raw, (client.database, client.schema)

    def _ask(self, sql: str) -> list[list[Any]]:
        """Of DuckDB itself, in which fakesnow has its own spelling for a name's small letters."""
        from fakesnow.backend import decode_ident

        rows = self._duckdb.execute(sql).fetchall()
        return [[decode_ident(value) if isinstance(value, str) else value for value in row] for row in rows]

    def _run(self, sql: str, parameters: Any = None) -> list[dict[str, Any]]:
        from snowflake.connector import DictCursor, Error

        try:
            return self._client.cursor(DictCursor).execute(sql, parameters, num_statements=0).fetchall()
        except Error as error:
            raise DagtestError(error.raw_msg) from None

    def _run_file(self, path: Path, text: str) -> None:
        """CREATE SCHEMA and USE move the session, but only until the end of the file."""
        super()._run_file(path, text)
        if all(self._home):
            self._run(f"use database {self._home[0]}; use schema {self._home[1]}")

    def _tables(self) -> dict[str, str]:
        return {".".join(names): quote(*names) for names in self._ask(_TABLES)}

    def _sequences(self) -> tuple[list[Any], list[Any], set[int]]:
        table = "concat_ws('.', database_name, schema_name, table_name)"
        filled = self._ask(f"select {table}, column_name from duckdb_columns() where column_default like 'nextval%'")
        return filled, [], {last for [last] in self._ask("select last_value from duckdb_sequences()")}

    def _qualified(self, name: str) -> str:
        return ".".join([*map(str, self._home[: 2 - name.count(".")]), name])

    def _describe(self, quoted: str) -> Table:
        from fakesnow.backend import encode_ident

        return Table(quoted, {name: kind for name, kind, *_ in self._ask(f"describe {encode_ident(quoted)}")})

    def _insert(self, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Straight into DuckDB, since translating thousands of values takes long."""
        import duckdb
        from fakesnow.backend import decode_ident, encode_ident

        self._run("select 1")  # It sets the clock that defaults read.
        values = ",".join([f"({','.join('?' * len(columns))})"] * len(rows))
        try:
            target = encode_ident(f"{table.name} ({', '.join(map(quote, columns))})")
            sql = f"insert into {target} values {values}"
            self._duckdb.execute(sql, [value for row in rows for value in row])
        except duckdb.Error as error:
            raise DagtestError(decode_ident(str(error)).partition("\n")[0]) from None
