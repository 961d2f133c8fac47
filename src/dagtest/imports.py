"""Which of a project's files a file imports, read from the source."""

import ast
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

Stamp = tuple[int, ...] | None


def stamp(path: Path) -> Stamp:
    """Changes whenever the file does."""
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size, stat.st_ino


def closure(path: Path, roots: Sequence[Path], known: dict[Path, list[Path]] | None = None) -> list[Path]:
    """`path` and the files under `roots` that it imports, also inside functions. Each comes after its imports.

    Calls that share `known` look for each file's imports only once.
    """
    found, entered = list[Path](), set[Path]()
    known = {} if known is None else known
    look = functools.cache(_look)  # Most files import the same few names.

    def imported_by(file: Path) -> Iterator[Path]:
        for level, parts in _imported_names(file, stamp(file)):
            for root in file.parents[level - 1 : level] if level else roots:
                place = str(root).rstrip("/")
                top = f"{place}/{parts[0]}"
                for part in parts:
                    files, is_folder = look(place := f"{place}/{part}", top)
                    yield from files
                    if not is_folder:
                        break

    def visit(file: Path) -> None:
        entered.add(file)
        if file not in known:
            known[file] = [*dict.fromkeys(imported_by(file))]
        for each in known[file]:
            if each not in entered:
                visit(each)
        found.append(file)

    visit(path)
    return found


def _look(place: str, top: str) -> tuple[list[Path], bool]:
    """The files of the module at `place`, and whether it is a folder. With pathlib this takes several times as long."""
    is_folder = os.path.isdir(place)  # noqa: PTH112
    files = map(Path, filter(os.path.isfile, [f"{place}/__init__.py"] * is_folder + [f"{place}.py"]))
    return [file.resolve() if os.path.islink(top) else file for file in files], is_folder  # noqa: PTH114


@functools.lru_cache(maxsize=4096)
def _imported_names(path: Path, _: Stamp) -> list[tuple[int, list[str]]]:
    try:
        pending: list[ast.AST] = [ast.parse(path.read_bytes())]
    except (OSError, SyntaxError, ValueError):
        return []
    names = []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            names += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [(node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names]
        else:
            pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return [(level, name.split(".")) for level, name in sorted(set(names))]
