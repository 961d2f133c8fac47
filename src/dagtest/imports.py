"""Which of a project's files a file imports, read from the source."""

import ast
import functools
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


def closure(path: Path, roots: Sequence[Path]) -> list[Path]:
    """`path` and the files under `roots` that it imports, also inside functions. Each comes after its imports."""
    found: dict[Path, None] = {}
    entered = set()

    def visit(file: Path) -> None:
        if file not in entered:
            entered.add(file)
            for level, name in _imported_names(file, stamp(file)):
                for root in file.parents[level - 1 : level] if level else roots:
                    for imported in _files_of(root, name):
                        visit(imported.resolve() if (root / name.partition(".")[0]).is_symlink() else imported)
            found[file] = None

    visit(path)
    return list(found)


@functools.lru_cache(maxsize=4096)
def _imported_names(path: Path, _: Stamp) -> list[tuple[int, str]]:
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
    return sorted(set(names))


def _files_of(folder: Path, name: str) -> Iterator[Path]:
    for part in name.split("."):
        folder /= part
        yield from (file for file in (folder / "__init__.py", folder.with_name(f"{part}.py")) if file.is_file())
        if not folder.is_dir():
            return
