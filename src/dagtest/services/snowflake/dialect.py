"""Where fakesnow and DuckDB differ from Snowflake: what is mended, and which errors are the user's own."""

import re
from typing import Any

_NOW = "getvariable('dagtest_now')"
_CLOCKS = {
    "currenttimestamp": f"{_NOW}::timestamp_tz",
    "localtimestamp": f"{_NOW}::timestamp_tz",
    "currentdate": f"{_NOW}::date",
    **dict.fromkeys(["currenttime", "localtime"], f"split_part({_NOW}::timestamp_ntz::text, ' ', 2)::time"),
}
# The parser knows queries well, and other statements only in part.
_PARTLY_KNOWN = (
    "alter|call|comment|copy|create|desc|describe|drop|execute|explain|get|list|ls|put|remove|rm|show|undrop|use"
)
_EXTERNAL = re.compile(r"(?i)(url\s*=|from|into)\s*'(s3\w*|gcs|azure)://")
DONE = "select 'Statement executed successfully.' as \"status\""
_REAL_ERRORS = re.compile(
    r"(Table|Schema|View|Sequence|Catalog|Database|Object|Stage)\b.* (does not exist|not found|already exists)"
    r"|(?i:column|referenced table|ambiguous|group by|values (were|lists)|aggregate function)|Conversion Error"
    r"|NOT NULL constraint|does not have a current|Malformed JSON|Session variable"
    r"|already been closed|Division by zero"
)


def is_scripting(code: str) -> bool:
    return bool(re.match(r"(?i)declare\b|begin\s+(?!transaction\b|work\b|name\b)|execute\s+immediate|call\b", code))


def changes_nothing(code: str) -> bool:
    """Permissions and warehouses decide no result."""
    session = r"alter\s+session\s+(un)?set\s+(query_tag|statement_\w+|use_cached_result)\b"
    return bool(
        re.match(rf"(?i)(grant|revoke)\b|use\s+(secondary|role|warehouse)\s|alter\s+warehouse\s|{session}", code)
    )


def is_real(error: Exception, code: str) -> bool:
    """Whether Snowflake would fail too."""
    if getattr(error, "errno", 0) == 1003 and not error.__cause__:
        return not re.match(rf"(?i)({_PARTLY_KNOWN})\b", code)
    text = str(error).partition("\n")[0]
    return bool(_REAL_ERRORS.search(text)) and not re.search(
        r"Function with|not implemented|Unimplemented|No function", text
    )


def error(message: str, like: Exception | None = None) -> Exception:
    from snowflake.connector import errors

    kind = errors.IntegrityError if "NOT NULL constraint" in message else errors.ProgrammingError
    return kind(msg=message, errno=getattr(like, "errno", None), sqlstate=getattr(like, "sqlstate", None))


def adapt(tree: Any) -> Any:
    """Raises NotImplementedError for what would give a wrong result."""
    from sqlglot import ErrorLevel, exp, parse_one

    tables = list(tree.find_all(exp.Table))
    if isinstance(tree, exp.Copy | exp.Create) and _EXTERNAL.search(tree.sql("snowflake")):
        raise NotImplementedError("An external stage")
    if isinstance(tree, exp.Create) and (tree.kind in ("FUNCTION", "PROCEDURE") or tree.find(exp.DynamicProperty)):
        raise NotImplementedError("Code that runs in the warehouse")
    if tree.args.get("overwrite") and tables[0].name.upper() in [table.name.upper() for table in tables[1:]]:
        raise NotImplementedError("Overwriting a table from itself")
    if isinstance(tree, exp.Query | exp.DML) and not isinstance(tree, exp.Copy):
        try:
            tree.sql("duckdb", unsupported_level=ErrorLevel.RAISE)
        except Exception as unsupported:
            raise NotImplementedError(str(unsupported)) from None

    def set_clock(node: Any) -> Any:
        is_bare_word = isinstance(node, exp.Column) and node.sql().lower() == "systimestamp"
        if isinstance(node, exp.Anonymous) and node.name.lower() in ("now", "today", "get_current_timestamp"):
            raise NotImplementedError(f"{node.name}()")
        if not (sql := _CLOCKS.get("currenttimestamp" if is_bare_word else node.key)):
            return node
        clock = parse_one(sql + "::timestamp_ntz" * bool(node.args.get("sysdate")), read="snowflake")
        is_unnamed_result = isinstance(node.parent, exp.Select) and node.arg_key == "expressions"
        return exp.alias_(clock, node.sql("snowflake"), quoted=True) if is_unnamed_result else clock

    return tree.transform(set_clock)
