"""Reads SQL far enough to split it into statements, and to say what each does to which tables."""

import functools
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from dagtest.patching import swapped

_SHARED = r"""(?P<comment>--[^\n]*|/\*.*?\*/%s)|"[^"]*"|(?<![\w$])(?P<tag>\$(?:[^\W\d]\w*)?\$).*?(?P=tag)|(?P<end>;)"""
_TOKENS = {
    "postgres": _SHARED % "" + r"|(?P<text>\b[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+')",
    "snowflake": _SHARED % r"|(?<![:/])//[^\n]*" + r"|(?P<text>'(?:[^'\\]|\\.|'')*+')",
}
_SESSION_WORDS = "abort|begin|close|commit|deallocate|discard|end|fetch|release|reset|rollback|savepoint|set|show|start"
# What drivers and SQLAlchemy ask for themselves is no effect either.
_NO_EFFECT = re.compile(
    rf"(?is)({_SESSION_WORDS}|use|unset|alter\s+session)\b|(select|with)\b.*\b(pg_catalog|pg_type|information_schema|current_schema)\b"
)
_NAME = r'(?:"[^"]+"|\w+)(?:\.(?:"[^"]+"|\w+))*'


class Statement(NamedTuple):
    sql: str
    code: str  # The same without its comments, and with each string empty.
    line: int


def split(script: str, dialect: str) -> Iterator[Statement]:
    start, done, line, code = 0, 0, 1, []
    for token in [*re.finditer(_TOKENS[dialect], script, re.DOTALL), None]:
        code.append(script[done : token.start() if token else None])
        done = token.end() if token else len(script)
        if token and not token["end"]:
            code.append(" " if token["comment"] else "''" if token["text"] else token[0])
            continue
        sql = script[start : token.start() if token else None]
        if bare := "".join(code).strip():
            yield Statement(sql.strip(), bare, line + sql.count("\n", 0, len(sql) - len(sql.lstrip())))
        start, line, code = done, line + sql.count("\n"), []


def effect_of(statement: Statement, dialect: str) -> tuple[str, str] | None:
    """Its action, and its tables with the changed one first."""
    if _NO_EFFECT.match(statement.code):
        return None
    # A load's statements differ only in their values, and parsing those would take longer than running them.
    shape = re.sub(r"(?<![\w$])\d+\b", "0", statement.code)
    return _effect_of(re.sub(r"(?is)^(insert\b[^(]*(\([^()]*\))?\s*values)\b(?!.*select).*", r"\1 (0)", shape), dialect)


@functools.lru_cache(maxsize=1024)
def _effect_of(code: str, dialect: str) -> tuple[str, str]:
    import sqlglot
    from sqlglot import exp

    with swapped(logging.getLogger("sqlglot"), disabled=True):
        try:
            tree = sqlglot.parse_one(re.sub(r"%(\(\w+\))?s", "0", code), read=dialect)
        except Exception:  # The engine is the judge of it.
            tree = exp.Command()
    named = [each for each in tree.find_all(exp.Table, bfs=False) if isinstance(each.this, exp.Identifier)]
    change = tree.find(exp.Insert, exp.Update, exp.Merge, exp.Delete, exp.Into)
    named.sort(key=lambda table: not (change and table is change.this.find(exp.Table) if change and change.this else 0))
    local = {each.alias.lower() for each in tree.find_all(exp.CTE)}
    tables = [".".join(part.name for part in table.parts) for table in named]
    if isinstance(tree, exp.Command | exp.Alias):
        tables = re.findall(rf"(?i)\b(?:table|view|into|from|update|copy)\s+(?:concurrently\s+)?({_NAME})", code)
    if isinstance(change, exp.Delete) or re.match(r"(?i)(delete|drop|truncate)\b", code):
        action = "delete"
    elif not change and re.match(
        rf"(?i)\(|(select|with|values|table|explain|desc\w*|declare)\b|copy\s*(\(|{_NAME}\s*(\(.*?\))?\s*to\b)", code
    ):
        action = "read"
    else:
        action = "write"
    return action, ", ".join(dict.fromkeys(name for name in tables if name.lower() not in local))
