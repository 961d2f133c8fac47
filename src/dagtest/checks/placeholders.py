"""A stand-in for each variable and connection that source code asks for, made to suit what the code does with it."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagtest.checks.findings import MADE_UP

_TEMPLATE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_LOOKUP = re.compile(
    r"""(?<![\w.])(?P<kind>var\.value|var\.json|conn)
    (?: (?:\.get\(|\[)\s*["'](?P<quoted>[^"']+)["']\s*(?:(?P<default>,)|[)\]]) | \.(?!get\b)(?P<name>\w+) )
    (?P<keys>(?:\.\w+\b(?!\()|\[["'][\w-]+["']\])*)""",
    re.VERBOSE,
)
_BY_NAME = {
    r"(url|uri|endpoint|webhook)$": f"https://{MADE_UP}.invalid",
    r"e_?mails?$": f"{MADE_UP}@example.com",
    r"bucket(_?name)?$": f"{MADE_UP}-bucket",
    r"region(_?name)?$": "us-east-1",
    r"(^|_)port$": 1,
}
_TYPES = {"slack.?webhook": "slackwebhook", "postgre|(?<![a-z])pg(?![a-z])": "postgres"}
_TYPES |= {name: name for name in ("slack", "redshift", "snowflake", "mysql", "mssql", "sftp", "ssh", "smtp", "http")}
_TYPES |= {"aws|amazon|s3|minio": "aws", "gcp|gcs|google|bigquery": "google_cloud_platform"}
_NUMBERS = ("seconds", "minutes", "hours", "days", "weeks", "retries", "port", "max_active_runs")


def placeholder(name: str, shape: Any = None) -> Any:
    """`shape` is a value with None wherever any text will do."""
    if isinstance(shape, dict):
        return {key: placeholder(key, each) for key, each in shape.items()}
    if shape is not None:
        return [placeholder(name, each) for each in shape] if isinstance(shape, list) else shape
    named = (value for pattern, value in _BY_NAME.items() if re.search(pattern, name.lower()))
    return next(named, re.sub(r"\W", "_", f"{MADE_UP}_{name.lower()}"))


def connection_type(*hints: str) -> str:
    """By the first hint that tells: the name of an argument, a hook or a provider."""
    return next((kind for hint in hints for words, kind in _TYPES.items() if re.search(words, hint.lower())), "")


def merged(first: Any, second: Any) -> Any:
    """The keys of both. Elsewhere the first wins, unless it is only a placeholder."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merged(first.get(key), second.get(key)) for key in first | second}
    return second if first is None or (isinstance(first, str) and MADE_UP in first and second is not None) else first


def variants(value: Any, missing_key: str | None) -> Iterator[Any]:
    """What to try in place of a value with which an import has failed."""
    if isinstance(value, dict):
        if missing_key and missing_key not in value:
            yield value | {missing_key: placeholder(missing_key)}
        for key in list(value)[:-4:-1]:
            yield from (value | {key: each} for each in variants(value[key], missing_key))
    elif MADE_UP in str(value) and not missing_key:
        yield from (1, {}, "2025-01-01", "@daily", f"https://{MADE_UP}@{MADE_UP}.invalid/1")


class Placeholders:
    def __init__(self, files: Iterable[Path]) -> None:
        self.shapes: dict[str, Any] = {}  # Of the variables that are asked for with no default.
        self.defaults: dict[str, Any] = {}  # Of the others. None where no fixture could give that default.
        self.connections: dict[str, dict[str, Any]] = {}
        self._parents: dict[ast.AST, ast.AST] = {}
        self._uses: dict[tuple[ast.AST, str], list[ast.AST]] = defaultdict(list)  # By function or module, and name.
        self._scopes: dict[ast.AST, list[ast.AST]] = {}
        self._constants: dict[tuple[ast.AST | None, str], str] = {}
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        for file in files:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):  # The checks report such a file.
                if file.suffix == ".py":
                    self._index(tree := ast.parse(file.read_bytes()), [tree])
                else:
                    self._read_template(file.read_text(encoding="utf-8"))
        for node in self._parents:
            self._read(node)

    def variable(self, name: str) -> Any:
        return merged(self.defaults.get(name), placeholder(name, self.shapes.get(name)))

    def connection(self, conn_id: str, conn_type: str = "") -> dict[str, Any]:
        known = self.connections.get(conn_id, {})
        kind = conn_type or known.get("conn_type") or connection_type(conn_id) or "generic"
        extra = dict.fromkeys(["account", "database", "warehouse"] * (kind == "snowflake"))
        host = re.sub(r"[^a-z0-9]+", "-", conn_id.lower())[:60].strip("-") + f".{MADE_UP}.invalid"
        fields = {"conn_type": kind, "host": host, "login": f"{MADE_UP}_login", "password": f"{MADE_UP}-password"}
        fields |= {"schema": MADE_UP, "port": 5432} if kind == "postgres" else {}
        return fields | ({"extra": placeholder("", extra)} if (extra := merged(known.get("extra"), extra)) else {})

    def _index(self, node: ast.AST, scopes: list[ast.AST]) -> None:
        self._scopes[node] = scopes
        if isinstance(node, ast.Call):
            self._calls[_name(node.func).rpartition(".")[2]].append(node)
        elif isinstance(node, ast.Assign) and (text := _text(node.value)):
            self._constants[scopes[-1], _name(node.targets[0])] = self._constants[None, _name(node.targets[0])] = text
        for scope in scopes if isinstance(getattr(node, "ctx", None), ast.Load) else ():
            self._uses[scope, _name(node)].append(node)
        for child in ast.iter_child_nodes(node):
            self._parents[child] = node
            self._index(child, [node, *scopes] if isinstance(node, ast.FunctionDef) else scopes)

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Constant(str(text)):
                self._read_template(text)
            case ast.Dict(keys, values):  # default_args
                for key, value in zip(map(_text, keys), values, strict=True):
                    if key.endswith("conn_id"):
                        self._add_connection(value, node, connection_type(key))
            case ast.Call(function, arguments, keywords):
                name, given = _name(function), {str(each.arg): each.value for each in keywords}
                if name.endswith("Variable.get"):
                    given |= dict(zip(["key", "default", "deserialize_json"], arguments, strict=False))
                    self._add_variable(node, {key.removesuffix("_var"): each for key, each in given.items()})
                hook = re.search(r"(?:(?<![\w])(?!Base)(\w+))?Hook$|get_connection$|Connection\.get$", name)
                if hook and (first := arguments["Http" in name :]):
                    given.setdefault("conn_id", first[0])
                for key in (key for key in given if key.endswith("conn_id")):
                    own = key.removesuffix("conn_id").strip("_").rpartition("_")[2] or (hook and hook[1]) or ""
                    self._add_connection(given[key], node, connection_type(key, name) or own.lower())
                if not arguments and "conn_id" not in " ".join(given) and name.endswith(("S3Hook", "PostgresHook")):
                    self.connections.setdefault(f"{connection_type(name)}_default", {})

    def _names(self, node: ast.AST | None, lookup: ast.AST, depth: int = 0) -> Iterator[tuple[str, Any]]:
        """The names that `node` may hold, each with its value's shape. A parameter leads to the function's callers."""
        if not node or depth > 3:
            return
        shape, (function, *_), name = self._shape(lookup), self._scopes[node], _name(node).removeprefix("self.")
        declared = getattr(function, "args", None)
        parameters = [each.arg for each in declared.args if each.arg not in ("self", "cls")] if declared else []
        if declared and name in parameters:
            called: Any = self._parents[function] if getattr(function, "name", "") == "__init__" else function
            default = dict(zip(parameters[::-1], declared.defaults[::-1], strict=False)).get(name)
            for call in self._calls[getattr(called, "name", "")]:
                given: dict[Any, ast.expr] = dict(zip(parameters, call.args, strict=False))
                given |= {each.arg: each.value for each in call.keywords}
                for key, more in self._names(given.get(name, default), call, depth + 1):
                    yield key, merged(shape, more)
        elif text := _text(node) or self._constants.get((self._scopes[node][-1], name)):
            yield from [(text, shape)] * ("{{" not in text)
        elif name.isupper() and (None, name) in self._constants:  # From another module.
            yield self._constants[None, name], shape

    def _shape(self, node: ast.AST, depth: int = 0) -> Any:
        """What the code does with `node` tells the keys and types of its value."""
        parent = self._parents[node]
        match parent if depth < 12 else None:
            case ast.Subscript(owner, ast.Constant(key)) if owner is node:
                inner = self._shape(parent, depth + 1)
                return {key: inner} if isinstance(key, str) else [inner]
            case ast.Attribute(attr="extra" | "extra_dejson"):
                return {"extra": inner} if isinstance(inner := self._shape(parent, depth + 1), dict) else None
            case ast.Attribute(attr="get") if isinstance(call := self._parents[parent], ast.Call) and call.args:
                inner = merged(_literal(call.args[1]) if call.args[1:] else None, self._shape(call, depth + 1))
                return {key: inner} if (key := _text(call.args[0])) else {}
            case ast.Call(function) if _name(function) in ("int", "float"):
                return 1
            case ast.Call(function) if re.search(r"(loads|safe_load|literal_eval)$", _name(function)):
                return self._shape(parent, depth + 1) or {}
            case ast.keyword(argument) if argument in _NUMBERS:
                return 1
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value) if value is node and _name(target):
                uses = self._uses[self._scopes[node][-isinstance(target, ast.Attribute)], _name(target)]
                later = (use for use in uses[:50] if getattr(use, "lineno", 0) > (parent.end_lineno or 0))  # type: ignore[attr-defined]
                return functools.reduce(merged, (self._shape(use, depth + 3) for use in later), None)
        return None

    def _add_variable(self, call: ast.AST, given: dict[str, ast.expr]) -> None:
        is_json, default = bool(_literal(given.get("deserialize_json"))), _literal(given.get("default"))
        for name, shape in self._names(given.get("key"), call):
            if "default" not in given:
                self.shapes[name] = merged(self.shapes.get(name), shape or ({} if is_json else shape))
            elif self.defaults.get(name) is None:
                # A fixture arrives as text or JSON, so not every default can be one: False would be "false".
                self.defaults[name] = default if isinstance(default, str) != is_json else None

    def _add_connection(self, node: ast.AST, lookup: ast.AST, kind: str) -> None:
        for conn_id, shape in self._names(node, lookup):
            found = (shape if isinstance(shape, dict) else {}) | {"conn_type": kind or None}
            self.connections[conn_id] = merged(self.connections.get(conn_id), found)

    def _read_template(self, text: str) -> None:
        for found in _LOOKUP.finditer(" ".join(_TEMPLATE.findall(text))):
            name, keys = found["quoted"] or found["name"], re.findall(r"[\w-]+", found["keys"].replace("_dejson", ""))
            shape: Any = functools.reduce(lambda inner, key: {key: inner}, keys[::-1], None)  # type: ignore[arg-type, return-value]
            if found["kind"] == "conn":
                self.connections[name] = merged(self.connections.get(name), shape if keys[:1] == ["extra"] else {})
            elif found["default"]:
                self.defaults.setdefault(name, None)
            else:
                self.shapes[name] = merged(self.shapes.get(name), (shape or {}) if "json" in found["kind"] else None)


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _text(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _literal(node: ast.expr | None) -> Any:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node) if node else None
    return None
