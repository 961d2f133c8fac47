"""The settings that belong to a whole process, so that one task's changes must be hidden from the others."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

from dagtest.sandbox.environment import set_environ


class _Settings(NamedTuple):
    environ: dict[bytes, bytes]
    folder: str
    import_path: list[str]

    @classmethod
    def read(cls) -> "_Settings":
        try:
            folder = os.getcwd()  # noqa: PTH109
        except FileNotFoundError:  # The task removed the folder that it stands in.
            folder = "/"
        # The raw mapping copies a hundred times faster than os.environ, and this runs for each poke.
        return cls(os.environ._data.copy(), folder, sys.path.copy())  # type: ignore[attr-defined]

    def restore(self) -> None:
        if (present := os.environ._data) != self.environ:  # type: ignore[attr-defined]
            names = {os.fsdecode(name): self.environ.get(name) for name, _ in present.items() ^ self.environ.items()}
            set_environ({name: None if value is None else os.fsdecode(value) for name, value in names.items()})
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        sys.path[:] = self.import_path


class OwnSettings:
    """Code in this block has its own settings. Nobody outside sees them, and they are back when it is entered again."""

    _own: _Settings | None = None

    def __enter__(self) -> None:
        self._outer = _Settings.read()
        if self._own:
            self._own.restore()

    def __exit__(self, *_: object) -> None:
        self._own = _Settings.read()
        self._outer.restore()
