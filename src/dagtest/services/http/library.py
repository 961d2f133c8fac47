"""The recordings under fixtures/http: which one a run gets, and when one is recorded."""

import hashlib
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from dagtest.errors import DagtestError, did_you_mean
from dagtest.fixtures import recordings
from dagtest.fixtures.exchange import Exchange
from dagtest.imports import Stamp, stamp
from dagtest.scrubbing.scrubber import Scrubber, connection_fields
from dagtest.scrubbing.secrets import is_secret_setting
from dagtest.services.http.playback import Playback
from dagtest.services.http.tidy import tidy

Record = Literal["no", "missing", "all"]


@dataclass
class _NewRecording:
    started: datetime
    wanted_if_empty: bool
    traffic: list[tuple[Exchange, Scrubber]] = field(default_factory=list)


class RecordingLibrary:
    def __init__(self, fixtures: Path, record: Record = "no", announce: Callable[[str], None] = print) -> None:
        self._fixtures, self._record, self.announce = fixtures, record, announce
        self._parsed: dict[Path, tuple[Stamp, recordings.Recording]] = {}
        self._new: dict[Path, _NewRecording] = {}
        self._left_alone: set[Path] = set()
        # A process that a worker starts inherits the variable, but is a session of its own.
        is_worker = "execnet" in sys.modules and "-c" in sys.orig_argv
        self._session_id = (is_worker and os.environ.get("PYTEST_XDIST_TESTRUNUID")) or uuid.uuid4().hex
        self._turn: Any = None

    def will_record(self, dag_id: str, name: str | None, *, may_record: bool) -> bool:
        if self._record == "no" or not may_record or _responses_is_active():
            return False
        path = self._path(dag_id, name)
        if path in self._new:
            return True
        if self._is_due(path):
            self._wait_for_turn()
            if self._is_due(path):  # Another worker may have recorded it meanwhile.
                return True
        if not self._new:
            self.discard()
        return False

    def open(self, dag_id: str, name: str | None, scrubber: Scrubber, may_record: bool = False) -> Playback:
        path = self._path(dag_id, name)
        shown = self._shown(path)
        scrubber.names.add(dag_id)
        if self.will_record(dag_id, name, may_record=may_record):
            if path not in self._new:
                self.announce(f"Recording {shown} from real requests.")
                self._new[path] = _NewRecording(datetime.now(UTC), wanted_if_empty=name is not None or path.exists())
            traffic = self._new[path].traffic
            # What an earlier run of this test recorded is not asked for again.
            return Playback(scrubber, [exchange for exchange, _ in traffic], file=shown, live=True, taken=traffic)
        new = self._new.get(path)
        recording = recordings.Recording(tidy(new.traffic), new.started) if new else self._read(path)
        how = f"`pytest --dagtest-record{'=all' * bool(recording and recording.exchanges)}`"
        how = f"To record it, run {how} on this test, or `dagtest run {dag_id} --record {path.stem}`."
        if not may_record or _responses_is_active():
            how += " A run that uses `fail`, `check=False` or `responses` stubs never records."
        if recording is None and name is not None:
            known = did_you_mean(path.stem, [each.stem for each in path.parent.glob("*.y*ml")])
            raise DagtestError(f"There is no recording {shown}. {known}\n{how}")
        recording = recording or recordings.Recording([])
        if recording.exchanges and not recording.recorded_at:
            how = f"That file was written, so it is never recorded over until you delete it. {how}"
        return Playback(scrubber, recording.exchanges, recording.recorded_at, shown, how, self._default_of)

    def dag_named_in(self, path: Path) -> str:
        """The id of a DAG that has recordings and that this file seems to make."""
        folder = self._fixtures / "http"
        if (folder / path.stem).is_dir() or not folder.is_dir() or not path.is_file():
            return path.stem
        recorded = {each.name for each in folder.iterdir()}
        words = re.findall(r"[\w.-]+", path.read_text(errors="replace"))
        return next((word for word in words if word in recorded), path.stem)

    def keep(self) -> None:
        """The test passed: write what it recorded."""
        try:
            for path, new in self._new.items():
                if new.traffic or new.wanted_if_empty:
                    recordings.write(path, recordings.Recording(tidy(new.traffic), new.started))
                    with self._ledger().open("a", encoding="utf-8") as ledger:
                        ledger.write(f"{path}\n")
                    self.announce(f"Wrote {self._shown(path)}.")
                else:
                    self.announce(f"No request was made, so {self._shown(path)} is not needed.")
        finally:
            self.discard()

    def discard(self) -> None:
        self._new = {}
        if self._turn:
            self._turn.release(force=True)

    def differences(self, fixture_env: Mapping[str, str], shell_env: Mapping[str, str]) -> list[str]:
        """Where the shell's values would make other requests than the fixtures' do, so that replay would miss."""
        found = []
        for key in sorted(shell_env):
            name = key.split("_", 2)[-1].lower()
            if key.startswith("AIRFLOW_CONN_"):
                what, here, there = f"Connection {name!r}", _address(key, shell_env), _address(key, fixture_env)
            elif key.startswith("AIRFLOW_VAR_"):
                what, here, there = f"Variable {name!r}", _variable(key, shell_env), _variable(key, fixture_env)
            else:
                continue
            if here != there:
                folder = self._fixtures.name
                found.append(f"{what} is {here:.200} in the shell but {there:.200} in {folder}/, so replay may miss.")
        return found

    def _is_due(self, path: Path) -> bool:
        recording = self._read(path)
        if recording and recording.exchanges and not recording.recorded_at:
            if path not in self._left_alone:
                self._left_alone.add(path)
                self.announce(f"{self._shown(path)} was written, not recorded. To record over it, delete it first.")
            return False
        ledger = self._ledger()
        if ledger.exists() and str(path) in ledger.read_text(encoding="utf-8").splitlines():
            return False
        return not (recording and recording.exchanges) or self._record == "all"

    def _ledger(self) -> Path:
        """Lists the files that this session has recorded, for all of its xdist workers."""
        return Path(tempfile.gettempdir(), f"dagtest-recorded-{self._session_id}")

    def _wait_for_turn(self) -> None:
        """One test records at a time, until `keep` or `discard`. A lock for each file could deadlock."""
        import filelock

        digest = hashlib.sha256(bytes(self._fixtures.resolve()) + bytes(Path.home())).hexdigest()[:16]
        self._turn = self._turn or filelock.FileLock(Path(tempfile.gettempdir(), f"dagtest-recording-{digest}.lock"))
        self._turn.acquire()

    def _path(self, dag_id: str, name: str | None) -> Path:
        stem = "default" if name is None else str(name).removesuffix(".yaml").removesuffix(".yml")
        if not stem or Path(stem).is_absolute() or ".." in Path(dag_id, stem).parts:
            raise DagtestError(f"A recording's name is that of a file in fixtures/http/{dag_id}/, not {name!r}.")
        path = self._fixtures / "http" / dag_id / f"{stem}.yaml"
        return path.with_suffix(".yml") if not path.exists() and path.with_suffix(".yml").exists() else path

    def _shown(self, path: Path) -> str:
        return path.relative_to(Path.cwd() if path.is_relative_to(Path.cwd()) else self._fixtures.parent).as_posix()

    def _read(self, path: Path) -> recordings.Recording | None:
        if (now := stamp(path)) is None:
            return None
        if path not in self._parsed or self._parsed[path][0] != now:
            self._parsed[path] = now, recordings.read(path, self._shown(path))
        return self._parsed[path][1]

    def _default_of(self, dag_id: str) -> list[Exchange]:
        recording = self._read(self._path(dag_id, None))
        return recording.exchanges if recording else []


def _responses_is_active() -> bool:
    adapters = sys.modules.get("requests.adapters")
    return adapters is not None and getattr(adapters.HTTPAdapter.send, "__module__", None) == "responses"


def _address(key: str, env: Mapping[str, str]) -> str:
    if (connection := env.get(key)) is None:
        return "missing"
    fields = connection_fields(connection)
    host = str(fields.get("host") or "").rpartition("://")[2].rstrip("/")
    address = f"{host}:{fields.get('port') or ''}".removesuffix(":").removesuffix(":443").removesuffix(":80")
    return f"at {Scrubber.from_environ({key: connection}).text(address) or 'no host'}"


def _variable(key: str, env: Mapping[str, str]) -> str:
    """Secrets are expected to differ, so they are left out of the comparison."""
    if key not in env:
        return "missing"
    scrubber = Scrubber.from_environ({key: env[key]})
    is_secret = is_secret_setting(key.removeprefix("AIRFLOW_VAR_"))
    return "set" if is_secret else repr(scrubber.body(env[key].encode(errors="replace"), []).decode())
