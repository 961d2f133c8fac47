"""One PostgreSQL database on a server of its own. Each test gets a copy of the template that its fixtures filled."""

import os
import re
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.services.postgres.server import INSTALL, Server
from dagtest.services.sql.database import Database, Table, quote
from dagtest.services.sql.statements import split

_LEAVES_THE_SERVER = re.compile(
    r"(?is)\bcopy\b([^(;]*|[^;]*\)\s*)\b(from|to)\s+(program\s*)?e?'|\b(dblink\w*|lo_export|lo_import)\s*\("
    r"|\bcreate\s+(server|subscription|tablespace)\b|\balter\s+system\b|\blanguage\s+(plpython3|plperl|pltcl)u\b"
)
_READS_THE_DATE = re.compile(
    r"(?i)\b(now|\w+(?<!to)_timestamp|timeofday|age)\s*\(|\b(current_|local)(date|time|timestamp)\b"
    r"|'(now|today|tomorrow|yesterday)'"
)
_OUTLASTS_A_DATABASE = re.compile(r"(?i)\b(create|alter|drop)\s+(role|user|group|database)\b")
_NAMES_ROLES = re.compile(
    r'(?is)\b(?:owner\s+to|authorization|set\s+role|for\s+role|(?:grant|policy)\b.*?\bto|revoke\b.*?\bfrom)\s+((?:"[^"]+"|\w+)(?:\s*,\s*(?:"[^"]+"|\w+))*)'
)
_TABLES = """select nspname || '.' || relname as name, format('%I.%I', nspname, relname) as quoted
    from pg_class join pg_namespace n on n.oid = relnamespace
    where relkind in ('r', 'p') and not relispartition and nspname !~ '^(pg_|information_schema$)' order by 1"""
_KEY_COLUMNS = """select nspname || '.' || relname as name, attname,
    attidentity != '' or pg_get_expr(adbin, adrelid) ~ '^nextval' as filled,
    exists (select from pg_constraint where contype = 'f' and conrelid = attrelid and attnum = any(conkey)) as points
    from pg_attribute join pg_class c on c.oid = attrelid join pg_namespace n on n.oid = relnamespace
    left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
    where relkind in ('r', 'p') and attnum > 0 and nspname !~ '^(pg_|information_schema$)'"""


class PostgresDatabase(Database):
    dialect = "postgres"

    def __init__(self, conn_id: str, name: str, now: Callable[[], datetime]) -> None:
        super().__init__(conn_id)
        self.name, self._now = name, now
        self.server = Server()
        self.is_spoiled = False  # Whether a test has changed what a new copy would not undo.
        self._session: Any = None
        self._options = ""
        self._renewal: threading.Thread | None = None

    def fill(self, files: Sequence[Path], login: str, options: str) -> None:
        """Fixtures read the real clock, so that they are the same whichever run needs them first."""
        self._login, self._options = login, options
        now, self._now = self._now, lambda: datetime.now(UTC)
        self.add_role(login)
        self.server.ask("drop database postgres")
        self.server.ask(f"create database {quote(self.name)}")
        self.seed(files)
        self._session, self._now, self.is_spoiled = self._session and self._session.close(), now, False
        # The other way round, the settings that ALTER DATABASE has made would be lost at once.
        self.server.ask(f"create database dagtest_template template {quote(self.name)}")
        self._settings = self.server.ask("select unnest(setconfig) from pg_db_role_setting where setdatabase > 0")

    def renew(self) -> None:
        """Begin to make the next test's copy, while that test gets ready."""
        self._session = self._session and self._session.close()
        self._renewal = threading.Thread(target=self._copy_template, daemon=True)
        self.is_spoiled = True  # Until it is done.
        self._renewal.start()

    def _copy_template(self) -> None:
        with suppress(Exception):
            self.server.ask(f"drop database {quote(self.name)} with (force)")
            self.server.ask(f"create database {quote(self.name)} template dagtest_template")
            for name, _, value in (setting.partition("=") for (setting,) in self._settings):
                self.server.ask("select set_config(%s, %s, false)", name, value)
                self.server.ask(f"alter database {quote(self.name)} set {name} from current; reset all")
            self.is_spoiled = False

    def wait(self) -> None:
        if self._renewal:
            self._renewal.join()

    def stop(self) -> None:
        self.server.stop()
        self.wait()

    def add_role(self, name: str) -> None:
        if name not in ("public", "none", "current_user", "session_user", "current_role") and not self.server.ask(
            "select 1 from pg_roles where rolname = %s", name
        ):
            self.server.ask(f"create role {quote(name)} superuser login")

    def prepare_for(self, script: str) -> None:
        """Refuse what the server would get wrong or do to this machine, and make the roles that the script names."""
        codes = [statement.code for statement in split(script, self.dialect)]
        for code in codes:
            if found := _LEAVES_THE_SERVER.search(code):
                raise DagtestError(
                    f"The postgres stand-in does not reach a server's own files, programs or hosts: {found[0][:99]}. "
                    "Use COPY with STDIN or STDOUT, or give the task a result with `stubs`."
                )
            self.is_spoiled |= bool(_OUTLASTS_A_DATABASE.search(code))
            for names in _NAMES_ROLES.findall(code) if re.match(r"(?i)grant|revoke|alter|create|set", code) else []:
                for quoted, plain in re.findall(r'(?:^|,)\s*(?:"([^"]+)"|(\w+))', names):
                    if not re.search(rf'(?i)create\s+(role|user|group)\s+"?{re.escape(quoted or plain)}\b', script):
                        self.add_role(quoted or plain.lower())
        if not self.server.has_clock and (found := _READS_THE_DATE.search(script)):
            raise DagtestError(f"{found[0]!r} reads the date, and the run's clock takes libfaketime. Run {INSTALL}.")
        self.server.set_clock(self._now())

    def _run(self, sql: str, parameters: Any = None) -> list[dict[str, Any]]:
        import psycopg2

        self.prepare_for(sql)
        self._session = self._session or self.server.connect(self.name, self._login, self._options)
        with closing(self._session.cursor()) as cursor, self.server.ticking():
            try:
                cursor.execute(sql, parameters)
            except psycopg2.Error as error:
                hint = f"\n{self.where_schema_goes}" * (error.pgcode == "42P01")
                raise DagtestError(str(error).strip() + hint) from None
            names = [column.name for column in cursor.description or []]
            rows = cursor.fetchall() if names else []
        return [
            {n: bytes(v) if isinstance(v, memoryview) else v for n, v in zip(names, row, strict=True)} for row in rows
        ]

    def _run_file(self, path: Path, text: str) -> None:
        """psql also reads what pg_dump writes."""
        try:
            self.prepare_for(re.sub(r"(?ims)(?<=from stdin;).*?^\\\.", "", text))  # Without the rows of a COPY.
        except DagtestError as error:
            raise DagtestError(f"{path}: {error}") from None
        address = self.server.address(self.name, self._login, self._options)
        command = [str(self.server.programs / "psql"), "-Xq", "-v", "ON_ERROR_STOP=1", "-f", "-", address]
        with self.server.ticking():
            done = subprocess.run(
                command, input=text.encode(), capture_output=True, cwd=path.parent, env={"PATH": os.defpath}
            )
        if done.returncode:
            said = done.stderr.decode(errors="replace")
            raise DagtestError(
                re.sub(r"(?s)^.*psql:<stdin>:(\d+): ERROR: +", lambda at: f"{path}, line {at[1]}: ", said)
            )

    def _tables(self) -> dict[str, str]:
        return {row["name"]: row["quoted"] for row in self._run(_TABLES)}

    def _sequences(self) -> tuple[list[Any], list[Any], set[int]]:
        last = {row["last_value"] for row in self._run("select last_value from pg_sequences")}
        rows = self._run(_KEY_COLUMNS) if last else []
        filled, foreign = (
            [(row["name"], row["attname"]) for row in rows if row[kind]] for kind in ("filled", "points")
        )
        return filled, foreign, last

    def _qualified(self, name: str) -> str:
        paths = self._run("select unnest(current_schemas(false)) || '.' || %s as name", [name])
        known = {each.lower() for each in self._tables()}
        return next((each["name"] for each in paths if each["name"].lower() in known), name)

    def _describe(self, quoted: str) -> Table:
        columns = """select attname, format_type(atttypid, null) from pg_attribute
            where attrelid = %s::regclass and attnum > 0 and not attisdropped"""
        parents = """select (pg_identify_object('pg_class'::regclass, confrelid, 0)).identity from pg_constraint
            where conrelid = %s::regclass and contype = 'f'"""
        types = {row["attname"]: row["format_type"] for row in self._run(columns, [quoted])}
        return Table(quoted, types, [row["identity"] for row in self._run(parents, [quoted])])

    def _insert(self, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        import psycopg2

        with closing(self._session.cursor()) as cursor:
            try:
                values = ",".join(cursor.mogrify("%s", [tuple(row)]).decode() for row in rows)
            except (psycopg2.Error, ValueError) as error:
                raise DagtestError(str(error)) from None
        self._run(
            f"insert into {table.name} ({', '.join(map(quote, columns))}) overriding system value values {values}"
        )
        # So that the next generated key is not one of these.
        ask = "select name, pg_get_serial_sequence(%s, name) as sequence from unnest(%s) as name"
        for name, sequence in (row.values() for row in self._run(ask, [table.name, list(columns)]) if row["sequence"]):
            top = f"select max({quote(name)}) from {table.name}".replace("%", "%%")
            self._run(f"select setval(%s, max) from ({top}) t, {sequence} where max >= last_value", [sequence])
