"""Sends what a task prints to its log, as on a worker."""

import sys
from typing import Any, ClassVar, TextIO

from dagtest.sandbox.time.waits import in_debugger


class OwnOutput:
    """In this block `print` goes to `log`. With `echo`, it also goes where it went before."""

    _in_use: ClassVar[tuple[Any, ...] | None] = None

    @classmethod
    def take_back(cls) -> None:
        """pytest puts its own streams in place when its debugger lets go."""
        if cls._in_use:
            sys.stdout, sys.stderr = cls._in_use

    def __init__(self, log: list[str], *, echo: bool) -> None:
        self._log, self._echo = log, echo
        self._own: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer = sys.stdout, sys.stderr
        OwnOutput._in_use = self._own or tuple(_Stream(stream, self._log, self._echo) for stream in self._outer)
        self.take_back()

    def __exit__(self, *_: object) -> None:
        self._own, OwnOutput._in_use = (sys.stdout, sys.stderr), None
        sys.stdout, sys.stderr = self._outer


class _Stream:
    def __init__(self, real: TextIO, log: list[str], echo: bool) -> None:
        self._real, self._log, self._echo = real, log, echo

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if in_debugger(sys._getframe()):
            return self._real.write(text)
        self._log.append(text)
        return self._real.write(text) if self._echo else len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
