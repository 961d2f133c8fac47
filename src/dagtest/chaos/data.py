"""Compares what two runs have left behind, as rows, without row order, generated keys and the time of loading."""

import csv
import gzip
import hashlib
import io
import json
import re
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from dagtest.services.service import KEY_NAME, TableRows
from dagtest.services.sql.database import quote

Data = Mapping[str, Any]
Row = dict[str, str]
SHOWN = 3  # Of the rows that differ, and of the tables and files.


class Difference(NamedTuple):
    name: str
    columns: list[str]  # Those that were compared.
    before: Counter[tuple[str, ...]]
    after: Counter[tuple[str, ...]]
    last_row: Row

    def __str__(self) -> str:
        counts = self.before.total(), self.after.total()
        lines = [
            self.name + (f" has {counts[1]} row{'s' * (counts[1] != 1)}, not {counts[0]}" * (counts[0] != counts[1]))
        ]
        for sign, rows in (("-", self.before - self.after), ("+", self.after - self.before)):
            for row in sorted(rows)[:SHOWN] if self.columns else ():
                lines.append(f"  {sign} {_shown(zip(self.columns, row, strict=True))}")
            lines += [f"  {sign} and {len(rows) - SHOWN:,} more"] * (len(rows) > SHOWN)
        return "\n".join(lines + [f"  such as {_shown(self.last_row.items())}"] * (not self.columns))


def differences(before: Data, after: Data, control: Data) -> list[Difference]:
    """`control` is from a run like that of `before`, at another time. What differs between those two is left out."""
    shifting = {pattern_of(name) for name in before.keys() ^ control.keys()}
    sides = [_gathered(each, shifting) for each in (before, after, control)]
    changed = sorted(name for name in {*sides[0], *sides[1]} if sides[0][name] != sides[1][name])
    tables = [(name, before[name], after[name]) for name in changed if all(_is_table(e, name) for e in (before, after))]
    generated = {name: old.generated & new.generated for name, old, new in tables}
    keys = [{str(row[key]) for name, *both in tables for row in both[at] for key in generated[name]} for at in (0, 1)]
    found = []
    for name in changed:
        old, new, again = ([row for value in side[name] for row in rows_of(name, value)] for side in sides)
        columns = [
            column
            for column in dict.fromkeys(column for row in (*old, *new) for column in row)
            if counted(old, [column]) == counted(again, [column])
            and column not in generated.get(name, ())
            and not _holds_keys(name, before.get(name), column, zip((old, new), keys, strict=True))
        ]
        if len(old) == len(again) and counted(old, columns) != counted(new, columns):
            found.append(Difference(name, columns, counted(old, columns), counted(new, columns), (new or old)[-1]))
    return found


def listed(found: list[Difference]) -> str:
    """The first few, as the lines under a finding's first."""
    lines = [line for each in found[:SHOWN] for line in str(each).splitlines()]
    return "".join(f"\n  {line}" for line in lines + [f"and {len(found) - SHOWN} more"] * (len(found) > SHOWN))


def stored_rows(data: Data, pattern: str, *columns: str) -> list[tuple[str, ...]]:
    """Those columns of all that has this name, or whose name this glob matches, sorted."""
    names = [name for name in data if name == pattern or fnmatchcase(name, pattern)]
    return sorted(counted((row for name in names for row in rows_of(name, data[name])), columns).elements())


def counted(rows: Iterable[Row], columns: Iterable[str]) -> Counter[tuple[str, ...]]:
    return Counter(tuple(row.get(column, "") for column in columns) for row in rows)


def pattern_of(name: str) -> str:
    """A glob for the files that are like this one but for a time or a random name."""
    folder, slash, file = name.rpartition("/")
    folder = re.sub(r"[\da-f-]{8,}|\d+", "*", folder)
    return f"{folder}/*{PurePosixPath(file).suffix}" if slash else re.sub(r"[\da-f-]{8,}|\d+", "*", name)


def rows_of(name: str, value: Any) -> list[Row]:
    if isinstance(value, TableRows):
        return [{column: _cell(each) for column, each in row.items()} for row in value]
    if name.startswith("variable "):
        with suppress(ValueError, TypeError):
            value = json.loads(value)
        return list(_flat(value, name.removeprefix("variable ")))
    return list(_flat(_read(name, value) or "(empty)" if isinstance(value, bytes) else value, ""))


def _shown(cells: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{name}={cell}" for name, cell in cells if cell)


def _gathered(data: Data, patterns: set[str]) -> defaultdict[str, list[Any]]:
    gathered = defaultdict(list)
    for name, value in data.items():
        gathered[pattern_of(name) if patterns and pattern_of(name) in patterns else name].append(value)
    return gathered


def _is_table(data: Data, name: str) -> bool:
    return isinstance(data.get(name), TableRows)


def _holds_keys(name: str, table: Any, column: str, sides: Iterable[tuple[list[Row], set[str]]]) -> bool:
    """Whether it only points at generated keys, as a foreign key does."""
    is_likely = name.startswith("result of ") or KEY_NAME.search(column) or column in getattr(table, "foreign_keys", ())
    return bool(is_likely) and all(
        keys and {row.get(column, "") for row in rows} <= {*keys, "", "None"} for rows, keys in sides
    )


def _read(name: str, content: bytes) -> Any:
    """A file's records. One that is in no known form is a single value."""
    with suppress(ImportError, OSError, EOFError, ValueError, csv.Error, sqlite3.Error):
        if name.endswith(".gz"):  # Its header holds a time.
            return _read(name.removesuffix(".gz"), gzip.decompress(content))
        if content.startswith(b"PAR1"):
            import pyarrow.parquet

            return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
        if content.startswith(b"SQLite format 3"):
            with closing(sqlite3.connect(":memory:")) as database:
                database.deserialize(content[:18] + b"\1\1" + content[20:])  # In memory it can have no WAL.
                database.row_factory = sqlite3.Row
                names = [name for [name] in database.execute("select name from sqlite_master where type = 'table'")]
                tables = (each for each in names if each != "sqlite_sequence")
                return {each: list(map(dict, database.execute(f"select * from {quote(each)}"))) for each in tables}
        lines = content.decode().splitlines()
        for documents in ([content], filter(None, lines)):
            with suppress(ValueError):
                return [json.loads(each) for each in documents]
        if name.endswith((".csv", ".tsv")) and lines:
            header, *rows = csv.reader(lines, delimiter=max(",;\t|", key=lines[0].count))
            if rows and all(re.fullmatch(r"[^\W\d][\w ]*", cell) for cell in header) and header not in rows:
                return [dict(zip(header, row, strict=False)) for row in rows]
            return [{f"column {at}": cell for at, cell in enumerate(row, 1)} for row in (header, *rows)]
        return [{"line": line} for line in lines]
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()[:12]}


def _flat(value: Any, path: str) -> Iterator[Row]:
    if isinstance(value, list | tuple | set):
        yield from (row for each in value for row in _flat(each, path))
    elif not isinstance(value, dict):
        yield {path or "value": _cell(value)}
    else:
        named = {f"{path}.{key}".lstrip("."): each for key, each in value.items()}
        nested = {key: each for key, each in named.items() if isinstance(each, dict | list | tuple | set)}
        yield from filter(None, [{key: _cell(each) for key, each in named.items() if key not in nested}])
        yield from (row for key, each in nested.items() for row in _flat(each, key))


def _cell(value: Any) -> str:
    """A sum of floats differs in its last digits with the order of the rows."""
    return f"{value:.12g}" if isinstance(value, float) else str(value)
