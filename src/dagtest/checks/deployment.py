"""What a deployment can import. Tests also import from the project's root, and a stock Airflow does not."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from dagtest.project import Project

FIX = (
    "A deployment imports from inside its dags, plugins and config folders: write `from x import`, not "
    "`from dags.x import`. If yours has a PYTHONPATH, put it in dagtest_env, as in PYTHONPATH=."
)


def off_path(project: Project) -> set[Path]:
    """The folders that only tests import from."""
    folders = {project.root, project.dags.parent}
    return set() if any(map(_is_astro, folders)) else folders - {project.dags, *project.deployed_python_path}


def narrow_path(project: Project, before: list[str], python_path: str) -> None:
    """Make `sys.path` the deployment's. A folder that was there `before` the session may be an installed project."""
    shell = {Path(entry).resolve() for entry in python_path.split(os.pathsep) if entry}
    dropped = off_path(project) - ({*map(Path, before)} - shell)
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in dropped]


def is_off_path(module: str, project: Project) -> bool:
    top = module.partition(".")[0]
    if not top or not PathFinder.find_spec(top, [*map(str, off_path(project))]):
        return False
    return not any(finder.find_spec(top, None) for finder in sys.meta_path)


def late_imports(source: str, project: Project) -> Iterator[tuple[int, str]]:
    """The line and the module of each import in a function that will fail once a task calls it."""
    named = re.findall(r"(?m)^[ \t]+(?:from|import) (\w+)", source)
    if "sys.path" in source or not any(is_off_path(name, project) for name in named):
        return
    nodes = list(ast.walk(ast.parse(source)))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    handlers = ((node, " ".join(map(ast.unparse, node.handlers))) for node in nodes if isinstance(node, ast.Try))
    tried = {each for node, text in handlers if re.search("Import|ModuleNot", text) for each in ast.walk(node)}
    for node in {each for function in functions for each in ast.walk(function)} - tried:
        match node:
            case ast.ImportFrom(module=str(name), level=0) | ast.Import(names=[ast.alias(name=name), *_]):
                yield from [(node.lineno, name)] * is_off_path(name, project)


def _is_astro(folder: Path) -> bool:
    image = (folder / "Dockerfile").read_bytes() if (folder / "Dockerfile").is_file() else b""
    is_astro_image = re.search(rb"(?im)^FROM .*(astronomer|astrocr|astro-runtime)", image)
    return bool(is_astro_image) or (folder / ".astro").is_dir() or (folder / "airflow_settings.yaml").is_file()
