"""PostgreSQL: a real server for each database, behind a socket that stands in for its host."""

import functools
import getpass
import json
import os
import re
import shlex
import shutil
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.patching import mends
from dagtest.sandbox.network.sockets import postgres_diversions
from dagtest.sandbox.own_work import for_dag_code, own_sockets, own_threads, unguarded
from dagtest.services.postgres.database import PostgresDatabase
from dagtest.services.postgres.relay import Relay
from dagtest.services.postgres.server import passing_folder
from dagtest.services.service import Connection, refusal
from dagtest.services.sql.database import quote
from dagtest.services.sql.service import SqlService, when_task_ends
from dagtest.services.sql.statements import split

Key = tuple[str, str]  # A host and a database.
_LACKS = re.compile(r'extension ".*" is not available|could not open extension control|collation .* does not exist')


class Postgres(SqlService):
    dialect, needs = "postgres", ("psycopg2", "sqlglot")

    def start(self) -> None:
        self._own_nothing()
        # `dagtest watch` forks between tests, and threads do not come along. A task's fork is served by its parent.
        os.register_at_fork(after_in_child=lambda: None if self.connections else self._own_nothing())
        self.at_exit.callback(self._stop_all)
        postgres_diversions.append(self._divert)
        Postgres._connect_asyncpg.apply_on_import(self)

    def _own_nothing(self) -> None:
        vars(self).pop("_folder", None)
        self._lock = threading.RLock()
        self._running: dict[Key, tuple[object, PostgresDatabase]] = {}  # Each with what it was filled from.
        self._in_use: dict[Key, PostgresDatabase] = {}
        self._relays: set[Relay] = set()

    def _stop_all(self) -> None:
        for _, database in self._running.values():
            database.stop()

    def key(self, connection: Connection) -> Key:
        name = connection.extra.get("dbname") or connection.schema or connection.login or getpass.getuser()
        return (connection.host or "localhost").lower(), name

    def open(self, connection: Connection) -> PostgresDatabase:
        self.require_extra()
        with self._lock, unguarded():
            if (key := self.key(connection)) not in self._in_use:
                self._in_use[key] = self._fresh(key)
            return self._in_use[key]

    def _fresh(self, key: Key) -> PostgresDatabase:
        own = [each for each in self.connections if self.key(each) == key]
        first, files = next(filter(self.data_folder, own), own[0]), self.seed_files(key)
        user = first.login or "postgres", first.extra.get("options", "")
        source = first.conn_id, user, [(path.name, path.read_bytes()) for path in files]
        if key in self._running:
            filled_from, database = self._running[key]
            database.wait()
            if filled_from == source and not database.is_spoiled:
                return database
            self._running.pop(key)[1].stop()
        database = PostgresDatabase(first.conn_id, key[1], self.now)
        self._running[key] = None, database
        database.fill(files, *user)
        self._running[key] = source, database
        return database

    def reset(self) -> None:
        for relay in list(self._relays):
            relay.hang_up()
        with self._lock, unguarded():
            for database in self._in_use.values():
                if not database.is_spoiled:
                    database.renew()
            self._in_use = {}

    def snapshot(self) -> dict[str, Any]:
        held = ((key, database.snapshot()) for key, database in sorted(self._in_use.items()))
        return {f"{host}/{name}/{table}": rows for (host, name), tables in held for table, rows in tables.items()}

    def environment(self) -> dict[str, str | None]:
        """A child process or a fork needs the sockets before it starts."""
        folders = {
            each.host: self._divert(each.host or "", each.port or 5432, in_run=True) for each in self.connections
        }
        if not (psql := shutil.which("psql")) or not any(folders.values()):
            return {}
        program = Path(__file__).with_name("psql.py")
        command = shlex.join([sys.executable, "-IS", str(program), json.dumps(folders), psql])
        with unguarded():
            (self._folder / "psql").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self._folder / "psql").chmod(0o700)
        return {"PATH": f"{self._folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"}

    @functools.cached_property
    def _folder(self) -> Path:
        self._hosts: dict[str, Path] = {}
        return passing_folder(self.at_exit)

    def _divert(self, host: str, port: int | None, in_run: bool = False) -> str | None:
        host = host.lower()
        is_known = any((self.key(each)[0], int(each.port or 5432)) == (host, port) for each in self.connections)
        if not (is_known and (in_run or self.is_asked)) or self.is_allowed(host, port):
            return None
        with unguarded():
            parent = self._folder
            folder = self._hosts.setdefault(host, parent / str(len(self._hosts)))
            if (path := f"{folder}/.s.PGSQL.{port}") not in own_sockets:
                folder.mkdir(exist_ok=True)
                door = self.at_exit.enter_context(socket.create_server(path, family=socket.AF_UNIX))
                door.settimeout(None)
                own_sockets.add(path)
                threading.Thread(target=self._accept, args=[door, host], daemon=True).start()
        return str(folder)

    def _accept(self, door: socket.socket, host: str) -> None:
        with suppress(OSError):
            while client := door.accept()[0]:
                client.settimeout(None)
                own_threads.add(thread := threading.Thread(target=self._serve, args=[client, host], daemon=True))
                thread.start()

    def _serve(self, client: socket.socket, host: str) -> None:
        self._relays.add(relay := Relay(client, _Client(self, host)))
        relay.serve()
        self._relays.discard(relay)

    @mends("asyncpg.connect_utils:_parse_connect_arguments")
    def _connect_asyncpg(self, parse: Callable[..., Any], **options: Any) -> Any:
        """asyncpg reaches the stand-in too."""
        addresses, *rest = parse(**options)
        folders = [isinstance(each, tuple) and self._divert(*each) for each in addresses]
        return [f"{to}/.s.PGSQL.{each[1]}" if to else each for to, each in zip(folders, addresses, strict=True)], *rest


class _Client:
    """What the stand-in does about one client's messages."""

    def __init__(self, service: Postgres, host: str) -> None:
        self._service, self._host = service, host

    def socket_for(self, settings: dict[str, str]) -> str:
        name, service = settings.get("database") or settings["user"], self._service
        on_host = [each for each in service.connections if service.key(each)[0] == self._host]
        try:
            if not on_host:
                raise DagtestError(f"This test has no connection to {self._host}.")
            self._database = service.open(next((each for each in on_host if service.key(each)[1] == name), on_host[0]))
        except DagtestError as error:
            raise self._refusal(str(error)) from None
        with service._lock:
            self._database.add_role(settings["user"])
            if not self._database.server.ask("select 1 from pg_database where datname = %s", name):
                self._database.is_spoiled = True
                self._database.server.ask(f"create database {quote(name)}")
        return f"{self._database.server.folder}/.s.PGSQL.5432"

    def vet(self, sql: str) -> str:
        try:
            with self._service._lock:
                self._database.prepare_for(sql)
        except DagtestError as error:
            text = str(self._refusal(str(error))).replace("'", "''").replace("$", "")
            return f"do $$ begin raise exception '%', '{text}'; end $$"
        return sql

    def running(self, sql: str, hang_up: Callable[[], None]) -> None:
        self._database.server.set_clock(self._service.now())
        with unguarded(), for_dag_code():
            when_task_ends(hang_up)
            for statement in split(sql, "postgres"):
                self._service.note(statement)

    def still_running(self, seconds: float) -> None:
        self._database.server.tick(seconds)

    def explain(self, code: str, message: str) -> str:
        if code in ("42P01", "3F000") and "does not exist" in message:
            return f"{message}. {self._database.where_schema_goes}"
        if _LACKS.search(message):
            self._refusal(f"The PostgreSQL on this machine lacks this: {message}. Install it, or stub the task.")
        elif code == "55P03" and "lock timeout" in message:
            self._refusal("The postgres stand-in cannot wait for a lock that a sleeping task or the test holds.")
        return message

    def _refusal(self, message: str) -> DagtestError:
        with for_dag_code():
            return refusal(message)
