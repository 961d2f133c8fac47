"""The files to check: those that Airflow imports, and those that it passes over though they seem to make a DAG."""

import ast
import functools
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from dagtest.imports import closure
from dagtest.session.session import Session

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_AIRFLOWS_MAKERS = {"DAG", "dag", "asset"}


def files_to_check(session: Session, among: Collection[Path] | None = None) -> list[Path]:
    files = [path for path in session.parser.files() if (among is None or path in among) and path.is_file()]
    imported, roots = [*filter(session.sandbox.airflow.might_contain_dag, files)], session.project.import_roots
    others = sorted({*files} - {*imported})
    known: dict[Path, set[str]] = {}
    return imported + [path for path in others if _calls_a_maker(path, roots, known)]


def _calls_a_maker(path: Path, roots: list[Path], known: dict[Path, set[str]]) -> bool:
    """Whether importing it would call something that leads to a DAG. No other script is ever run."""
    if not (calls := [called for node in _statements(path) for called in _called_on_import(node)]):
        return False
    exported: set[str] = set()
    for file in [] if path in known else closure(path, roots):
        known[file] = known[file] if file in known else _makers(_statements(file), exported, roots)
        exported |= known[file]
    return any(_names(called) & known[path] for called in calls)


def _makers(statements: list[ast.stmt], exported: set[str], roots: list[Path]) -> set[str]:
    """The names in one file that lead to a DAG. `exported` has those of the files that it imports."""
    makers, nodes = set[str](), [node for statement in statements for node in ast.walk(statement)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            module = getattr(node, "module", None) or alias.name
            offered = _AIRFLOWS_MAKERS if module.partition(".")[0] == "airflow" else exported
            bound = alias.asname or alias.name.partition(".")[0]
            if module.partition(".")[0] in sys.stdlib_module_names and not getattr(node, "level", 0):
                continue
            makers |= {each.attr for each in attributes if each.attr in offered and bound in _names(each.value)}
            if alias.name == "*":
                makers |= offered
            elif alias.name in offered or _is_dag_library(module, tuple(roots)):
                makers.add(bound)
    methods = {each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body}
    defined = [({node.name}, _names(node)) for node in {*nodes} - methods if isinstance(node, _DEFINITIONS)]
    for node in statements:
        # An alias, a partial or a factory object leads on. What a function gives is a DAG that is made already.
        if isinstance(node, ast.Assign):
            called = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else "partial"
            if re.search(r"partial$|\b[A-Z]\w*$(?<!DAG)(?<!Dag)", called):
                defined.append((_names(node.targets[0]), _names(node.value)))
    while more := {name for names, used in defined if used & makers for name in names} - makers:
        makers |= more
    return makers


@functools.cache
def _is_dag_library(module: str, roots: tuple[Path, ...]) -> bool:
    """Whether it is an installed package that builds on Airflow's DAG, such as dag-factory or Cosmos."""
    if module.partition(".")[0] in ("airflow", "dagtest", *sys.stdlib_module_names):
        return False
    places = [Path(entry, *module.split(".")) for entry in sys.path if Path(entry) not in roots]
    files = (file for place in places for file in (*place.glob("*.py"), place.with_suffix(".py")) if file.is_file())
    return any(b"airflow" in text and re.search(rb"(DAG|Dag)\b|@dag\b", text) for text in map(Path.read_bytes, files))


def _statements(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(path.read_bytes()).body
    except (SyntaxError, ValueError):
        return []


def _called_on_import(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, _DEFINITIONS):
        yield from node.decorator_list
    elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
        yield from [node.func] if isinstance(node, ast.Call) else []
        for child in ast.iter_child_nodes(node):
            yield from _called_on_import(child)


def _names(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)} - {""}
