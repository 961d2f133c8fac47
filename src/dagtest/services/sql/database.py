"""What `services[conn_id]` is for a database, and how its fixtures fill it."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dagtest.errors import DagtestError, did_you_mean
from dagtest.sandbox.own_work import unguarded
from dagtest.services.service import KEY_NAME, TableRows
from dagtest.services.sql.statements import split


class Table(NamedTuple):
    name: str  # Quoted, as a statement needs it.
    columns: dict[str, str]  # The type of each.
    parents: Sequence[str] = ()  # The tables that its foreign keys point at.


class Database(ABC):
    """Each call commits at once, and is no effect of the run."""

    dialect: str

    def __init__(self, conn_id: str) -> None:
        self.where_schema_goes = (
            f"The stand-in for {conn_id!r} has only the tables that the test or the DAG makes, "
            f"and those of fixtures/data/{conn_id}/*.sql: put the CREATE TABLE there."
        )

    def execute(self, sql: str, parameters: Any = None) -> None:
        self.rows(sql, parameters)

    def rows(self, sql: str, parameters: Any = None) -> list[dict[str, Any]]:
        """The rows of the last statement."""
        __tracebackhide__ = True
        with unguarded():
            return self._run(sql, parameters)

    def load(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Add rows, each a dict by column. A column that a row leaves out gets its default."""
        given = {f"load({table!r}), row {number}": row for number, row in enumerate(rows, 1)}
        if wrong := [place for place, row in given.items() if not isinstance(row, Mapping) or not row]:
            raise DagtestError(f"{wrong[0]}: a row must be a dict of values by column.")
        with unguarded():
            self._add(self._table(table, f"load({table!r})"), given)

    def snapshot(self) -> dict[str, TableRows]:
        """The rows of each table, in an order that only they decide."""
        with unguarded():
            (filled, foreign, last_keys), tables = self._sequences(), {}
            for name, quoted in self._tables().items():
                tables[name] = rows = TableRows(sorted(self._run(f"select * from {quoted}"), key=repr))
                # A statement may also draw its keys itself.
                keys = (column for column in (rows[0] if rows else ()) if KEY_NAME.search(column))
                drawn = {
                    key
                    for key in keys
                    if last_keys & {max((row[key] for row in rows if type(row[key]) is int), default=0)}
                }
                rows.generated = frozenset(drawn | {column for table, column in filled if table == name})
                rows.foreign_keys = frozenset(column for table, column in foreign if table == name)
        return tables

    def seed(self, files: Sequence[Path]) -> None:
        for path in (each for each in files if each.suffix.lower() == ".sql"):
            self._run_file(path, _read(path))
        waiting = {path: self._table(path.stem, path) for path in files if path.suffix.lower() == ".csv"}
        while waiting:
            names = {table.name for table in waiting.values()}
            path = min(waiting, key=lambda each: bool((names - {waiting[each].name}) & {*waiting[each].parents}))
            table = waiting.pop(path)
            self._add(table, _read_csv(path, table))

    def _run_file(self, path: Path, text: str) -> None:
        for statement in split(text, self.dialect):
            try:
                self._run(statement.sql)
            except DagtestError as error:
                raise DagtestError(f"{path}, line {statement.line}: {error}") from None

    def _table(self, name: str, place: object) -> Table:
        tables = self._tables()
        if not (found := _match(name, tables) or _match(self._qualified(name), tables)):
            raise DagtestError(
                f"{place}: there is no table {name!r}. {did_you_mean(name, tables)} {self.where_schema_goes}"
            )
        return self._describe(tables[found])

    def _add(self, table: Table, rows: Mapping[str, Mapping[str, Any]]) -> None:
        """`rows` are by the place that an error names."""
        batches: dict[tuple[str, ...], dict[str, list[Any]]] = {}
        for place, row in rows.items():
            values = [self._value(value, table.columns[_column(name, table, place)]) for name, value in row.items()]
            batches.setdefault(tuple(_column(name, table, place) for name in row), {})[place] = values
        for columns, batch in batches.items():
            with suppress(DagtestError):
                self._insert(table, columns, list(batch.values()))
                continue
            for place, values in batch.items():  # One at a time, to find the bad one.
                try:
                    self._insert(table, columns, [values])
                except DagtestError as error:
                    raise DagtestError(f"{place}: {error}") from None

    def _value(self, value: Any, kind: str) -> Any:
        is_json = isinstance(value, dict | list) and not kind.endswith("[]")
        return json.dumps(value, default=str) if is_json else value

    @abstractmethod
    def _run(self, sql: str, parameters: Any = None) -> list[dict[str, Any]]:
        """Raises the engine's error as a DagtestError."""

    @abstractmethod
    def _tables(self) -> dict[str, str]:
        """The quoted name of each table, by `schema.table`."""

    @abstractmethod
    def _sequences(self) -> tuple[list[Any], list[Any], set[int]]:
        """Each table and column that a sequence fills, each that is a foreign key, and the sequences' last keys."""

    @abstractmethod
    def _qualified(self, name: str) -> str:
        """The key in `_tables` of a table that is named as a statement would name it."""

    @abstractmethod
    def _describe(self, quoted: str) -> Table: ...

    @abstractmethod
    def _insert(self, table: Table, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Add all or none."""


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""') + '"' for name in names)


def _match(name: str, known: Iterable[str]) -> str | None:
    return name if name in known else next((each for each in known if each.lower() == name.lower()), None)


def _column(name: str, table: Table, place: str) -> str:
    if not (found := _match(str(name), table.columns)):
        raise DagtestError(f"{place}: {table.name} has no column {name!r}. {did_you_mean(str(name), table.columns)}")
    return found


def _read(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DagtestError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def _read_csv(path: Path, table: Table) -> dict[str, dict[str, str | None]]:
    text = _read(path)
    first = (text.strip().splitlines() or [""])[0]
    delimiter = max(",;\t|", key=first.count)
    is_padded = 0 < first.count(delimiter) == first.count(f"{delimiter} ")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header: list[str] = []
    rows, place = {}, f"{path}, line 1"
    try:
        for cells in reader:
            if not "".join(cells).strip() or (not header and cells[0] == "sep="):  # Spreadsheets leave such rows.
                pass
            elif not header:
                header = [cell.strip() and _column(cell.strip(), table, f"{place} (the header)") for cell in cells]
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise csv.Error(f"the header has {twice[0]!r} twice")
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header has {len(header)}")
            else:
                pairs = [(name, cell) for name, cell in zip(header, cells, strict=False) if name or cell]
                rows[place] = {name: _cell(cell, table.columns.get(name, ""), delimiter) for name, cell in pairs}
            place = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise DagtestError(f"{place}: {error}.") from None
    return rows


def _cell(text: str, kind: str, delimiter: str) -> str | None:
    """The engine reads the text. What it could read in another way than was meant is refused."""
    if re.match(r"(?i)text|var|char|citext", kind):
        return text or None
    text = text.strip()
    if text and re.match(r"(?i)date(?!\w)|timestamp", kind) and not re.match(r"\d{4}[-/.]\d|-?infinity", text):
        raise csv.Error(f"write the date {text!r} with its year first, as in 2025-03-01")
    if delimiter == ";" and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        raise csv.Error(f"{text!r} may hold a thousands separator. Take it out, or separate the cells with commas")
    return (re.sub(r"\.0+$", "", text) if "int" in kind else text) or None  # pandas writes 3.0 beside an empty cell.
