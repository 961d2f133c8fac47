"""The settings that belong to a whole process, so that one task's changes must be hidden from the others."""

import _csv
import _signal  # type: ignore[import-not-found, unused-ignore]
import asyncio
import calendar
import csv
import gc
import locale
import logging
import multiprocessing
import operator
import os
import signal
import socket
import ssl
import sys
import tempfile
import threading
import time
import urllib.request
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dagtest.sandbox.environment import set_environ


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _attribute(owner: Any, name: str) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name))


def _items(owner: Any, name: str) -> _Setting:
    return _Setting(
        lambda: list(getattr(owner, name)), lambda items: operator.setitem(getattr(owner, name), slice(None), items)
    )


def _write_environ(wanted: dict[bytes, bytes]) -> None:
    changed = {name: wanted.get(name) for name, _ in os.environ._data.items() ^ wanted.items()}  # type: ignore[attr-defined]
    set_environ({os.fsdecode(name): value if value is None else os.fsdecode(value) for name, value in changed.items()})


def _read_folder() -> str:
    with suppress(FileNotFoundError):  # The task removed the folder that it stands in.
        return os.getcwd()  # noqa: PTH109
    return "/"


def _read_umask() -> int:
    os.umask(mask := os.umask(0o22))
    return mask


def _write_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()  # It also forgets which warnings have been shown.
    warnings.filters[:] = filters  # type: ignore[index]


def _read_loggers() -> dict[logging.Logger, tuple[Any, ...]]:
    """Only those that differ from a new one."""
    return {
        each: (each.level, each.propagate, each.disabled, each.handlers[:], each.filters[:])
        for each in (logging.root, *logging.root.manager.loggerDict.values())
        if isinstance(each, logging.Logger)
        and (each.level or each.handlers or each.filters or each.disabled or not each.propagate)
    }


def _write_loggers(wanted: dict[logging.Logger, tuple[Any, ...]]) -> None:
    for each in _read_loggers().keys() | wanted.keys():
        level, each.propagate, each.disabled, each.handlers[:], each.filters[:] = wanted.get(
            each, (0, True, False, [], [])
        )
        each.level = level
    logging.root.setLevel(logging.root.level)  # It clears what each logger has cached of the levels.


def _write_handlers(wanted: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, wanted, strict=True):
        if handler is not None and _signal.getsignal(number) != handler:
            _signal.signal(number, handler)


def _write_dialects(wanted: dict[str, Any]) -> None:
    _DIALECTS.clear()
    _DIALECTS.update(wanted)


_SIGNALS, _DIALECTS = [int(each) for each in signal.Signals], _csv._dialects  # type: ignore[attr-defined]
_EVENT_LOOPS = _attribute(asyncio.events, "_event_loop_policy")
_SETTINGS = [
    # The raw mapping copies a hundred times faster than os.environ, and this runs for each poke.
    _Setting(os.environ._data.copy, _write_environ),  # type: ignore[attr-defined]
    _Setting(lambda: (time.tzname, time.timezone), lambda _: time.tzset()),
    _Setting(_read_folder, os.chdir),
    _Setting(_read_umask, os.umask),
    _Setting(_read_loggers, _write_loggers),
    _Setting(lambda: logging.root.manager.disable, logging.disable),
    _Setting(logging.getLogRecordFactory, logging.setLogRecordFactory),
    _Setting(lambda: list(warnings.filters), _write_filters),
    _Setting(lambda: list(map(_signal.getsignal, _SIGNALS)), _write_handlers),
    _Setting(csv.field_size_limit, csv.field_size_limit),
    _Setting(_DIALECTS.copy, _write_dialects),
    _Setting(partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)),
    _Setting(socket.getdefaulttimeout, socket.setdefaulttimeout),
    _Setting(sys.getrecursionlimit, sys.setrecursionlimit),
    _Setting(sys.getswitchinterval, sys.setswitchinterval),
    _Setting(sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    _Setting(calendar.firstweekday, calendar.setfirstweekday),
    _Setting(gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
    _Setting(partial(multiprocessing.get_start_method, True), partial(multiprocessing.set_start_method, force=True)),
    *(_items(sys, name) for name in ("path", "argv")),
    *(_attribute(owner, "excepthook") for owner in (sys, threading)),
    _attribute(sys, "stdin"),
    _attribute(tempfile, "tempdir"),
    _attribute(ssl, "_create_default_https_context"),
    _attribute(urllib.request, "_opener"),
    _EVENT_LOOPS,
]


def _change(present: list[Any], wanted: list[Any]) -> None:
    for setting, has, wants in zip(_SETTINGS, present, wanted, strict=True):
        if has != wants:
            with suppress(OSError):  # The folder is gone.
                setting.write(wants)


class OwnSettings:
    """Code in this block has its own settings. Nobody outside sees them, and they are back when it is entered again."""

    _own: list[Any] | None = None

    def __enter__(self) -> None:
        self._outer = [setting.read() for setting in _SETTINGS]
        if self._own:
            _change(self._outer, self._own)
        else:  # A new process has no event loop yet, least of all a closed one.
            _EVENT_LOOPS.write(None)

    def __exit__(self, *_: object) -> None:
        self._own = [setting.read() for setting in _SETTINGS]
        _change(self._own, self._outer)
