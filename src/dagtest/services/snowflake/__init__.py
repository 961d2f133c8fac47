"""Snowflake: fakesnow, which translates each statement for DuckDB."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.fixtures.exchange import Reply, Sent
from dagtest.patching import PatchGroup, mends, swapped
from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.sandbox.own_work import unguarded
from dagtest.services.service import Connection, refusal
from dagtest.services.snowflake import dialect
from dagtest.services.snowflake.database import SnowflakeDatabase, connect_to, new_account
from dagtest.services.sql.service import SqlService, when_task_ends
from dagtest.services.sql.statements import split

_CLIENTS = PatchGroup()
_IS_RENAMED = any(Path(folder, "airflow/providers/snowflake/hooks/sql_api.py").exists() for folder in sys.path)
_SQL_API = "sql_api" if _IS_RENAMED else "snowflake_sql_api"
_KEY_FIELDS = ("private_key_file", "private_key_content")


def _field(connection: Connection, name: str) -> str:
    return str(connection.extra.get(name) or connection.extra.get(f"extra__snowflake__{name}") or "")


def _account(name: object) -> str:
    return str(name or "").lower().partition(".")[0]  # The rest is its region.


def _cannot(what: str) -> DagtestError:
    return refusal(f"The snowflake stand-in cannot {what}. If Snowflake can, give the task a result with `stubs`.")


def _refuse_missing(_: Any, __: Any, fake: Any, name: str) -> Any:
    """What only the real connector has, which Snowpark needs too, is no fault of the task's."""
    real = sys.modules["snowflake.connector"]
    is_cursor = "_session" in vars(fake)
    kind = real.cursor.SnowflakeCursor if is_cursor else real.connection.SnowflakeConnection
    is_method = name[0] != "_" and callable(getattr(kind, name, None))
    session = vars(fake).get("_session" if is_cursor else "session")
    if (is_method or name == "_session_parameters") and hasattr(session, "stand_in"):
        raise _cannot(f"serve the connector's `{name}`" if is_method else "run Snowpark")
    raise AttributeError(name)


for _fake in ("Connection", "Cursor"):
    mends(f"fakesnow.dbapi:FakeSnowflake{_fake}.__getattr__", _CLIENTS, is_new=True)(_refuse_missing)


class Snowflake(SqlService):
    dialect, needs = "snowflake", ("fakesnow",)

    def start(self) -> None:
        self._accounts: dict[str, Any] = {}
        self._opened: dict[str, SnowflakeDatabase] = {}
        self._filled: set[tuple[str, ...]] = set()
        _CLIENTS.apply(self, on_import=True)

    def key(self, connection: Connection) -> tuple[str, str, str]:
        """Fixtures are run in their connection's schema. The schemas of an account all see each other."""
        return (
            _account(_field(connection, "account")),
            _field(connection, "database").upper(),
            (connection.schema or "").upper(),
        )

    def open(self, connection: Connection) -> SnowflakeDatabase:
        self.require_extra()
        account = self.key(connection)[0]
        with unguarded():
            self._accounts[account] = self._accounts.get(account) or new_account()
            for each in (each for each in self.connections if self.key(each)[0] == account):
                if each.conn_id not in self._opened:
                    client = connect_to(self._accounts[account], *self.key(each)[1:])
                    database = SnowflakeDatabase(each.conn_id, client)
                    self._opened[each.conn_id] = client.session.stand_in = database
                    if self.key(each) not in self._filled:
                        self._fill(database, self.key(each))
        return self._opened[connection.conn_id]

    def _fill(self, database: SnowflakeDatabase, key: tuple[str, str, str]) -> None:
        self._filled.add(key)
        try:
            with swapped(self.surroundings, now=lambda: None):  # The real clock, whichever run needs them first.
                database.seed(self.seed_files(key))
        except BaseException:
            self.reset()  # So that a retry does not find half of the data.
            raise

    def reset(self) -> None:
        for account in self._accounts.values():
            account.close()
        self._accounts, self._opened, self._filled = {}, {}, set()

    def snapshot(self) -> dict[str, Any]:
        databases = {
            self.key(each)[0]: self._opened[each.conn_id] for each in self.connections if each.conn_id in self._opened
        }
        return {
            f"{account}/{table}": rows for account, each in databases.items() for table, rows in each.snapshot().items()
        }

    def answer(self, request: Sent) -> Reply | None:
        endpoints = [_field(each, "token_endpoint") for each in self.connections]
        if request.url in endpoints or request.url.endswith(".snowflakecomputing.com/oauth/token-request"):
            return Reply(200, body=b'{"access_token": "made-up-for-the-stand-in", "expires_in": 600}')
        if ".snowflakecomputing.com/api/" in request.url:
            raise _cannot("serve Snowflake's REST APIs")
        return None

    def _serving(self, account: object, database: object = None) -> Connection | None:
        own = [each for each in self.connections if self.key(each)[0] == _account(account)]
        own.sort(key=lambda each: (self.key(each)[1] != str(database).upper(), not self.data_folder(each)))
        for each in own[: self.is_asked]:
            address = ".".join(
                filter(None, [_field(each, "account"), _field(each, "region"), "snowflakecomputing.com"])
            )
            if not self.is_allowed(_field(each, "host") or address, int(_field(each, "port") or 443)):
                return each
        return None

    @mends("snowflake.connector:SnowflakeConnection.__new__", _CLIENTS)
    def _connect(self, _: Any, kind: type, *args: Any, **options: Any) -> Any:
        """Every way to connect ends here, also a `connect` that was imported long ago."""
        if not (connection := self._serving(options.get("account"), options.get("database"))):
            return object.__new__(kind)
        if (guard := current_guard()) and guard.is_forked:
            raise _cannot("serve a forked process")
        try:
            database = self.open(connection)
        except DagtestError as error:
            raise refusal(str(error)) from None
        with unguarded():
            client = connect_to(self._accounts[self.key(connection)[0]], **options)
        client.session.stand_in = database
        when_task_ends(client.close)
        return client

    @mends("airflow.providers.snowflake.hooks.snowflake:SnowflakeHook._get_field", _CLIENTS)
    def _hide_key(self, read: Callable[..., Any], hook: Any, extra: Any, name: str) -> Any:
        """The stand-in needs no key, so the deployment's key file need not be here."""
        is_needless = name in _KEY_FIELDS and not hasattr(hook, "execute_query")  # The SQL API signs with it.
        return None if is_needless and self._serving(read(hook, extra, "account")) else read(hook, extra, name)

    @mends(f"airflow.providers.snowflake.hooks.{_SQL_API}:SnowflakeSqlApiHook.execute_query", _CLIENTS)
    def _ask_api(self, ask: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Only a recording can answer the SQL API. With no key to sign for one, the task is not at fault."""
        try:
            return ask(*args, **options)
        except (ValueError, TypeError, AttributeError, FileNotFoundError) as error:
            if self.connections and self.is_asked:
                raise _cannot(f"serve Snowflake's REST APIs ({error})") from None
            raise

    @mends("snowflake.connector.pandas_tools:write_pandas", _CLIENTS)
    def _write_pandas(
        self, write: Callable[..., Any], conn: Any, df: Any, table_name: str, *args: Any, **options: Any
    ) -> Any:
        """It would upload files to a stage."""
        if not hasattr(getattr(conn, "session", None), "stand_in"):
            return write(conn, df, table_name, *args, **options)
        from fakesnow.dbapi import write_pandas

        note_effect(self.dialect, "write", table_name, sql=f"COPY INTO {table_name}")
        return self._guarded(
            conn.session, f"copy into {table_name}", lambda: write_pandas(conn, df, table_name, *args, **options)
        )

    @mends("fakesnow.dbapi:FakeSnowflakeCursor.execute", _CLIENTS)
    def _execute(self, execute: Callable[..., Any], cursor: Any, command: str, *args: Any, **options: Any) -> Any:
        """Each statement is an effect, and reads the run's clock."""
        session = cursor._session
        if not hasattr(session, "stand_in"):
            return execute(cursor, command, *args, **options)
        statements = list(split(command, self.dialect))
        if len(statements) > 1 and not dialect.is_scripting(statements[0].code):
            if options.get("num_statements", session.statement_count) not in (0, len(statements)):
                raise dialect.error(
                    f"Actual statement count {len(statements)} did not match the desired statement count."
                )
            command, _ = cursor._rewrite_with_params(command, args[0] if args else options.get("params"))
            statements, args, options = list(split(command, self.dialect)), (), {}
        for statement in statements:
            self.note(statement)
            call = [dialect.DONE] if dialect.changes_nothing(statement.code) else [statement.sql, *args]
            self._guarded(session, statement.code, functools.partial(execute, cursor, *call, **options))
        return cursor

    @mends("fakesnow.dbapi:FakeSnowflakeCursor.executemany", _CLIENTS)
    def _execute_many(self, execute: Callable[..., Any], cursor: Any, command: str, *args: Any, **options: Any) -> Any:
        """It does not go through `execute`."""
        call = functools.partial(execute, cursor, command, *args, **options)
        if not hasattr(cursor._session, "stand_in") or not (statements := list(split(command, self.dialect))):
            return call()
        self.note(statements[0])
        return self._guarded(cursor._session, statements[0].code, call)

    def _guarded(self, session: Any, code: str, run: Callable[[], Any]) -> Any:
        try:
            with unguarded(), warnings.catch_warnings(action="ignore"):
                if dialect.is_scripting(code):
                    raise NotImplementedError("Snowflake Scripting")
                if not session.is_closed():
                    session._duck.raw.execute(f"set variable dagtest_now = timestamptz '{self.now()}'")
                return run()
        except Exception as error:
            if not dialect.is_real(error, code):
                cause = re.split(r"\n| Please raise", getattr(error, "raw_msg", str(error)))[0]
                raise _cannot(f"run `{' '.join(code.split())[:200]}` ({cause})") from None
            hint = f" {session.stand_in.where_schema_goes}" * (
                getattr(error, "errno", 0) == 2003 and "not exist" in str(error)
            )
            if not hint and type(error).__module__.startswith("snowflake"):
                raise
            raise dialect.error(getattr(error, "raw_msg", str(error)) + hint, error) from None

    @mends("fakesnow.engine:Session._plan", _CLIENTS)
    def _translate(self, plan: Callable[..., Any], session: Any, tree: Any, *args: Any) -> Any:
        """DuckDB would read the real clock, and take some statements to mean something else."""
        return plan(session, dialect.adapt(tree) if hasattr(session, "stand_in") else tree, *args)
