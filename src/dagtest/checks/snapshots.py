"""The files that hold each DAG's structure as it was last agreed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from dagtest.errors import DagtestError


def text_of(structure: dict[str, Any]) -> str:
    return yaml.safe_dump(structure, sort_keys=False, allow_unicode=True, width=10_000)


def changes(path: Path, structure: dict[str, Any]) -> list[str]:
    """A line for each way in which `structure` differs from the file."""
    try:
        return [*_changes(yaml.safe_load(path.read_bytes()), structure, ())]
    except yaml.YAMLError as error:
        raise DagtestError(f"{path} cannot be read. `pytest --dagtest-update` writes it anew.\n{error}") from None


def _changes(old: Any, new: Any, place: tuple[str, ...]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), (*place, str(key)))
    elif str(old) != str(new):
        was, now = ("not set" if value is None else value for value in (old, new))
        yield f"{': '.join(place)}: was {was}, is now {now}"
