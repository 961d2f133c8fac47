"""Takes DAG files through a worker process, and starts another past a file that hangs or kills it."""

import contextlib
import faulthandler
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from dagtest.checks.findings import FileResult, Finding
from dagtest.errors import DagtestError
from dagtest.project import Project

Progress = Callable[[int, int], None]


def thorough_seed(file_name: str) -> int:
    """Seeds 1 and 2 share the work. Under all seeds but this one, a file is only parsed, and with a later clock."""
    return 1 + zlib.crc32(os.fsencode(file_name)) % 2


def parse_under_seeds(
    project: Project, seeds: tuple[int, int], paths: list[Path] | None, progress: Progress
) -> list[list[FileResult]]:
    """Each file's result under each of two hash seeds, made side by side."""
    workers: list[subprocess.Popen[bytes]] = []
    stopping = False

    def parse_all(seed: int) -> list[FileResult]:
        results: list[FileResult] = []
        files = None
        while not stopping and (files is None or len(results) < len(files)):
            with tempfile.TemporaryFile() as log, started("worker", seed, scratch, log) as worker:
                workers.append(worker)
                messages = replies(worker, (project, files[len(results) :] if files else paths, seed))
                if not isinstance(listed := next(messages, None), list):
                    raise listed or DagtestError(f"Airflow does not start:\n{end_of(log)[-3000:]}")
                files = files or listed
                for _, result in zip(listed, messages, strict=False):
                    results.append(result)
                    if seed == 1:
                        progress(len(results), len(files))
                if len(results) < len(files):
                    results.append(_death(project, files[len(results)], worker.wait(), log))
        return results

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(parse_all, seeds))
        finally:
            stopping = True
            for worker in workers:
                worker.kill()


@contextlib.contextmanager
def started(module: str, seed: int, scratch: str, log: IO[bytes]) -> Iterator["subprocess.Popen[bytes]"]:
    env = os.environ | {"PYTHONHASHSEED": str(seed), "TMPDIR": scratch}
    command = [sys.executable, "-P", "-m", f"dagtest.checks.{module}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env, start_new_session=True) as worker:
        try:
            yield worker
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # With whatever the DAG files started.


def replies(worker: "subprocess.Popen[bytes]", job: object) -> Iterator[Any]:
    assert worker.stdin
    assert worker.stdout
    with contextlib.suppress(EOFError, BrokenPipeError):
        with worker.stdin:
            pickle.dump(job, worker.stdin)
        while True:
            yield pickle.load(worker.stdout)


def job_and_sender() -> tuple[Any, Callable[[object], None]]:
    """A worker's end of `replies`. Whatever DAG code prints goes to the log."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)

    def send(message: object) -> None:
        pickle.dump(message, results)
        results.flush()

    return pickle.load(sys.stdin.buffer), send


def _death(project: Project, path: Path, code: int, log: IO[bytes]) -> FileResult:
    text = end_of(log)
    stack = re.split(r"(?m)^(?=Timeout \(|Fatal Python error)", text)[1:][-1:]  # As faulthandler writes it.
    line = re.search(rf'{re.escape(ascii(path.name)[1:-1])}", line (\d+) in', "".join(stack))
    if stack and stack[0].startswith("Timeout"):
        name, cause = "hang", "Importing this file timed out: it hangs, and does not stop when told to."
    elif "dagtest/checks/worker.py" in (last := text.rpartition("Traceback (most")[2]) and not stack:
        name, cause = "crash", "\n".join(["Checking this file fails:", *last.splitlines()[-4:]])
    elif code < 0:
        name, cause = "crash", f"Importing this file crashes Python: {signal.strsignal(-code)}."
    else:
        name, cause = "exit", f"Importing this file exits, with {code}."
    file = project.relative(path)
    return FileResult(file, findings=[Finding(name, file, int(line[1]) if line else None, cause)])


def end_of(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 100_000))
    return log.read().decode(errors="replace")
