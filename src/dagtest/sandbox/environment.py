"""Environment variables: setting some for a while, and seeing which ones a file reads."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from dagtest.patching import Patch


@contextmanager
def laid_over(values: Mapping[str, str | None]) -> Iterator[None]:
    """None unsets a variable."""
    before = {name: os.environ.get(name) for name in values}
    set_environ(values)
    try:
        yield
    finally:
        set_environ(before)


def set_environ(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def reads_noted(reads: dict[str, str | None]) -> ExitStack:
    """Note in `reads` each environment variable that is read before it is written, with its value."""
    return _WATCH.apply(reads)


def _noting_class(reads: dict[str, str | None], plain: Any) -> type:
    written = set()

    def read(environ: Mapping[str, str], name: str) -> str:
        value = None
        try:
            value = plain.__getitem__(environ, name)
            return value
        finally:
            if name not in written:
                reads.setdefault(name, value)

    def write(environ: Mapping[str, str], name: str, value: str) -> None:
        written.add(name)
        reads.pop(name, None)
        plain.__setitem__(environ, name, value)

    return type("NotingEnviron", (plain,), {"__getitem__": read, "__setitem__": write})


_WATCH = Patch("os:environ.__class__", "A file is parsed again when a variable that it read changes.", _noting_class)
