"""Imports a DAG file with made-up values for the fixtures that it lacks, and tells whose fault a failure is."""

import faulthandler
import functools
import json
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagtest.adapter.lookups import Lookup, Seen
from dagtest.checks.findings import MADE_UP, source_of
from dagtest.checks.placeholders import Placeholders, variants
from dagtest.errors import DagtestError
from dagtest.fixtures.values import to_environ
from dagtest.imports import closure
from dagtest.parsing.parser import ParsedFile
from dagtest.sandbox.environment import laid_over
from dagtest.session.session import Session
from dagtest.tracebacks import is_own_code

Values = dict[Lookup, Any]
_MOST_FAILED_TRIES = 30
_WRONG_CALL = re.compile("unexpected keyword|invalid arguments|missing .*argument|module '.*' has no attribute")


class Import:
    """Changes one value at a time, and follows each change with which the import fails later or differently."""

    def __init__(self, session: Session, path: Path) -> None:
        self._session, self._path = session, path
        self.made_up: Values = {}
        self._read: Seen = {}
        self.parsed = self._parse({})
        self.blames_a_placeholder = bool(self._may_be_a_value(self.parsed) and MADE_UP in _said(self.parsed))
        pending, met, failed = [(self.parsed, self._changes({}, self.parsed))], {_fault(self.parsed)}, 0
        while pending and self._may_be_a_value(self.parsed) and failed < _MOST_FAILED_TRIES:
            if (values := next(pending[-1][1], None)) is None:
                pending.pop()
                continue
            fault = _fault(parsed := self._parse(values))
            is_first_value = values.keys() - self.made_up.keys() & {*pending[-1][0].missing}
            if fault in met or (fault[0] < _fault(pending[-1][0])[0] and not is_first_value):
                failed += 1
                continue
            met.add(fault)
            pending.append((parsed, self._changes(values, parsed)))
            if fault[0] > _fault(self.parsed)[0] or is_first_value:
                self.parsed, self.made_up, failed = parsed, values, 0
            self.blames_a_placeholder = True
        self.blames_a_placeholder &= self._may_be_a_value(self.parsed)
        os.environ.update(environment(self.made_up))

    def is_certain(self) -> bool:
        """Whether the import fails on every deployment, whatever its packages, files, settings and values."""
        error, roots = self.parsed.exception, self._session.project.import_roots
        if isinstance(error, ImportError):
            top, ignored = (error.name or "").partition(".")[0], self._session.project.root / ".gitignore"
            if isinstance(error, ModuleNotFoundError) and top == error.name:
                return False
            if ignored.is_file() and f"{(error.name or '').rpartition('.')[2]}.py".encode() in ignored.read_bytes():
                return False
            is_own = any((root / top).is_dir() or (root / f"{top}.py").is_file() for root in roots)
            return not (error.name or "").startswith("airflow.providers") and (is_own or top == "airflow")
        if isinstance(error, NameError | SyntaxError) or _WRONG_CALL.search(said := _said(self.parsed)):
            return True
        if not error:  # Airflow refuses the DAG.
            return not re.search("executor|pool|not registered", said)
        sources = "".join(source_of(Path(file)) for file, _ in own_frames(error))
        is_outside = isinstance(error, OSError) or not type(error).__module__.startswith(("builtins", "airflow"))
        is_outside |= bool(re.search("executor|pool|config", type(error).__name__.lower()))
        return not (is_outside or self._read or re.search(r"\benviron\b|getenv|conf\.get|session\b", sources))

    def _parse(self, values: Values) -> ParsedFile:
        session = self._session
        # Airflow's own limit is a signal, which C code and `except BaseException` outlast.
        limit = session.sandbox.airflow.import_timeout(self._path)
        faulthandler.dump_traceback_later(limit + 5 if limit > 0 else 3600, exit=True, file=2)
        with laid_over(environment(values)), session.sandbox.lookups.noted({}) as read:
            parsed = session.parser.parse(self._path, force=True)
        faulthandler.cancel_dump_traceback_later()
        helpers = map(session.modules.records.get, self._files() if parsed.error else [])
        self._read = {key: value for each in helpers if each for key, value in each.lookups.items()} | read
        return parsed

    @functools.cached_property
    def _source_says(self) -> Placeholders:
        return Placeholders(self._files())

    def _files(self) -> list[Path]:
        return closure(self._path, self._session.project.import_roots)

    def _may_be_a_value(self, parsed: ParsedFile) -> bool:
        if not (error := parsed.exception):
            return bool(re.search(f"{MADE_UP}|Timetable", parsed.error or ""))
        is_code = isinstance(error, ImportError | NameError | SyntaxError | DagtestError)
        return isinstance(error, Exception) and not is_code and not _WRONG_CALL.search(_said(parsed))

    def _changes(self, values: Values, parsed: ParsedFile) -> Iterator[Values]:
        said, error = _said(parsed), parsed.exception
        if blamed := [each for each in parsed.missing if each.key.lower() in said and each.kind[:4] in said]:
            yield values | {each: getattr(self._source_says, each.kind)(each.key) for each in blamed}
            return
        key = error.args[0] if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str) else None
        ours = [(each, text) for each, text in self._read.items() if text and (each in values or MADE_UP in text)]
        # The likeliest is one that the error names, and then the one that was read last.
        for each, value in sorted(ours, key=lambda pair: pair[0].key.lower() in said)[:-5:-1]:
            with suppress(ValueError):
                value = json.loads(value)
            if each.kind == "variable":
                yield from (values | {each: new} for new in variants(value, key))
            elif isinstance(value, dict):
                yield from (values | {each: value | {"extra": new}} for new in variants(value.get("extra", {}), key))


def environment(values: Values) -> dict[str, str]:
    texts = (each if isinstance(each, str) else json.dumps(each, default=str) for each in values.values())
    return {each.env_name: to_environ(text) for each, text in zip(values, texts, strict=True)}


def own_frames(error: BaseException | None) -> list[tuple[str, int]]:
    """The files and lines of the project's code that led to `error`, outermost first."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    places += [(str(error.filename), error.lineno or 1)] if isinstance(error, SyntaxError) else []
    return [(file, line) for file, line in places if is_own_code(file) and Path(file).is_file()]


def _said(parsed: ParsedFile) -> str:
    return (f"{type(parsed.exception).__name__} {parsed.exception}" if parsed.exception else parsed.error or "").lower()


def _fault(parsed: ParsedFile) -> tuple[tuple[Any, ...], str]:
    """How far the import got, and what stopped it."""
    lines = [line for _, line in own_frames(parsed.exception)]
    return (not parsed.error, not parsed.exception, *lines), _said(parsed)
