"""Undoes what DAG code does to the project's files, for the tests that chaos and mutation repeat."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dagtest.patching import swapped
from dagtest.sandbox.own_work import unguarded
from dagtest.sandbox.writable import Writable


@contextmanager
def changes_undone(lock: Path) -> Iterator[None]:
    """Processes that share `lock` take turns, from their first change on. Else one could put back another's change."""
    from filelock import FileLock

    saved, turn = set[Path](), FileLock(lock, thread_local=False)

    def save(path: Path) -> None:
        """On disk, since a forked child may be the one to call it."""
        if path not in saved and saved.isdisjoint(path.parents):
            with unguarded():
                turn.acquire()
                saved.add(path)
                entry = Path(tempfile.mkdtemp(prefix=f"{time.clock_gettime_ns(time.CLOCK_MONOTONIC):020}", dir=journal))
                _replace(entry / "copy", path)
                (entry / "path").symlink_to(path)

    journal = Path(tempfile.mkdtemp(prefix="dagtest-saved-"))
    try:
        with swapped(Writable, before_change=save):
            yield
    finally:
        for entry in sorted(journal.iterdir(), reverse=True):
            # A test may have removed a folder of its own, with the file in it.
            if (entry / "path").is_symlink() and (path := (entry / "path").readlink()).parent.is_dir():
                _replace(path, entry / "copy")
        turn.release(force=True)
        shutil.rmtree(journal, ignore_errors=True)  # Not after an error, when it may hold the only copy of a file.


def _replace(path: Path, source: Path) -> None:
    """A folder is emptied and not removed, since it may be a mount or the working folder."""
    is_folder = source.is_dir() and not source.is_symlink()
    if path.is_dir() and not path.is_symlink():
        for name in {*os.listdir(path), *(os.listdir(source) if is_folder else ())}:  # noqa: PTH208
            _replace(path / name, source / name)
        (shutil.copystat(source, path) if is_folder else path.rmdir())
    elif os.path.lexists(path):
        path.unlink()
    if is_folder and not path.exists():
        shutil.copytree(source, path, symlinks=True)
    elif not is_folder and os.path.lexists(source):
        shutil.copy2(source, path, follow_symlinks=False)
