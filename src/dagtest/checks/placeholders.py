"""Finds the variables and connections that source code asks for, and a stand-in value for each."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

TEXT = "placeholder"

_TEMPLATE = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_LOOKUP = re.compile(
    r"""(?<![\w.])(?P<kind>var\.value|var\.json|conn)
    (?: (?:\.get\(|\[)\s*["'](?P<quoted>[^"']+)["']\s*(?P<default>,)?
      | \.(?!get\b)(?P<name>\w+)(?:\.(?P<key>\w+))? )""",
    re.VERBOSE,
)
_CONNECTION_TYPES = {"gcp": "google_cloud_platform", "slack_webhook": "slackwebhook"}


class Placeholders:
    def __init__(self, files: Iterable[Path]) -> None:
        self.variables: dict[str, Any] = {}
        """None for a variable that is better left unset, because the code has a default for it."""
        self.required: set[str] = set()  # The variables that are asked for with no default.
        self.connection_types: dict[str, str] = {}
        for file in files:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):  # The checks report such a file.
                if file.suffix == ".py":
                    self._read_python(ast.parse(file.read_bytes()))
                else:
                    self._read_template(file.read_text(encoding="utf-8"))

    def connection(self, conn_id: str) -> dict[str, str]:
        conn_type = self.connection_types.get(conn_id) or "generic"
        return {"conn_type": conn_type, "host": f"{TEXT}.invalid", "login": TEXT, "password": f"{TEXT}-password"}

    def _add_variable(self, name: str, value: Any) -> None:
        known = self.variables.get(name)
        if isinstance(known, dict) and isinstance(value, dict):
            self.variables[name] = value | known
        elif known is None or (known == TEXT and value is not None):
            self.variables[name] = value

    def _add_connection(self, node: ast.AST | None, argument: str) -> None:
        if (conn_id := _text(node)) and "{{" not in conn_id and not self.connection_types.get(conn_id):
            kind = argument.lower().removesuffix("conn_id").strip("_")
            self.connection_types[conn_id] = _CONNECTION_TYPES.get(kind, kind.rpartition("_")[2])

    def _read_template(self, text: str) -> None:
        for found in _LOOKUP.finditer(" ".join(_TEMPLATE.findall(text))):
            name = found["quoted"] or found["name"]
            if found["kind"] == "conn":
                self.connection_types.setdefault(name, "")
            elif found["default"]:
                self._add_variable(name, None)
            else:
                nested = {found["key"]: TEXT} if found["key"] else {}
                self._add_variable(name, nested if found["kind"] == "var.json" else TEXT)

    def _read_python(self, tree: ast.AST) -> None:
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        constants = {_target(parent): node for node, parent in parents.items() if _text(node) and _target(parent)}
        keys: dict[str, dict[str, str]] = {}
        for node in parents:
            if isinstance(node, ast.Subscript) and (key := _text(node.slice)):
                keys.setdefault(ast.unparse(node.value), {})[key] = TEXT

        def resolved(node: ast.AST | None) -> ast.AST | None:
            return constants.get(node.id) if isinstance(node, ast.Name) else node

        for node in parents:
            match node:
                case ast.Constant(str(text)):
                    self._read_template(text)
                case ast.keyword(str(argument), value) if argument.endswith("conn_id"):
                    self._add_connection(resolved(value), argument)
                case ast.Dict(names, values):  # default_args
                    for name, value in zip(map(_text, names), values, strict=True):
                        if name.endswith("conn_id"):
                            self._add_connection(resolved(value), name)
                case ast.Call(function, [first, *_]) if re.search(
                    r"(Hook|get_connection|Connection\.get)$", _name(function)
                ):
                    self._add_connection(resolved(first) if "Http" not in _name(function) else None, "")
                case ast.Call(function, arguments, keywords) if _name(function).endswith("Variable.get"):
                    given = dict(zip(["key", "default", "deserialize_json"], arguments, strict=False))
                    given |= {str(each.arg).removesuffix("_var"): each.value for each in keywords}
                    wrapper = _name(outer.func) if isinstance(outer := parents[node], ast.Call) else ""
                    holder = outer if wrapper == "json.loads" else node
                    nested = keys.get(_target(parents[holder]) or ast.unparse(holder), {})
                    stand_in = {"int": 1, "float": 1, "json.loads": nested}.get(wrapper, TEXT)
                    is_json = bool(_literal(given.get("deserialize_json")))
                    stand_in = nested if is_json else stand_in
                    if "default" in given:
                        # A fixture arrives as text or JSON, so not every default can be one: False would be "false".
                        default = _literal(given["default"])
                        stand_in = default if isinstance(default, str) != is_json else None
                    if name := _text(resolved(given.get("key"))):
                        self._add_variable(name, stand_in)
                        self.required |= {name} if "default" not in given else set()


def _name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _target(node: ast.AST) -> str:
    return _name(node.targets[0]) if isinstance(node, ast.Assign) else ""


def _text(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _literal(node: ast.expr | None) -> Any:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node) if node else None
    return None
