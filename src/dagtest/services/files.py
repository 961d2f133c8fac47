"""What the stand-ins for file stores share."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError
from dagtest.services.service import refusal

_NOT_DATA = (".gitkeep", ".keep", ".DS_Store")


def engine(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise refusal(f"The {extra} stand-in needs {error.name}: pip install 'dagtest[{extra}]'") from None


def files_in(folder: Path | None) -> Iterator[tuple[str, bytes]]:
    """Each file of a fixture tree, with its path in that tree."""
    for path in sorted(folder.rglob("*")) if folder else []:
        if folder and path.is_file() and path.name not in _NOT_DATA:
            yield path.relative_to(folder).as_posix(), path.read_bytes()


def as_bytes(content: str | bytes) -> bytes:
    if not isinstance(content, str | bytes):
        raise DagtestError(f"write takes text or bytes, not {type(content).__name__}.")
    return content.encode() if isinstance(content, str) else content
