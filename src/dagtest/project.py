"""Where a DAG repository keeps things, and its settings."""

import configparser
import shlex
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError

SETTINGS = {
    "dagtest_dags": "the dags folder (default: dags)",
    "dagtest_fixtures": "the folder of variables, connections and recordings (default: fixtures)",
    "dagtest_env": "NAME=value lines, for Airflow settings",
    "dagtest_allow_hosts": "host or host:port lines that DAG code may really reach",
}

# In pytest's order, each with the sections that may hold pytest's settings.
CONFIG_FILES = {name: ["pytest"] for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")}
CONFIG_FILES["pyproject.toml"] = ["tool.pytest.ini_options", "tool.pytest"]
CONFIG_FILES |= {"tox.ini": ["pytest"], "setup.cfg": ["tool:pytest"]}


@dataclass(frozen=True)
class Project:
    root: Path
    dags: Path
    fixtures: Path
    env: dict[str, str] = field(default_factory=dict)
    allow_hosts: tuple[str, ...] = ()
    python_path: tuple[Path, ...] = ()  # pytest's own `pythonpath` setting.

    @classmethod
    def from_settings(cls, root: Path, settings: Mapping[str, Any]) -> "Project":
        env = {}
        for line in _lines(settings.get("dagtest_env")):
            name, equals, value = line.partition("=")
            if not equals or not name.strip():
                raise DagtestError(f"dagtest_env takes NAME=value lines, not {line!r}.")
            env[name.strip()] = value.strip()
        hosts = " ".join(_lines(settings.get("dagtest_allow_hosts"))).replace(",", " ").split()
        root = root.resolve()
        dags = (root / (settings.get("dagtest_dags") or "dags")).resolve()
        fixtures = (root / (settings.get("dagtest_fixtures") or "fixtures")).resolve()
        paths = settings.get("pythonpath") or []
        paths = shlex.split(paths) if isinstance(paths, str) else paths
        python_path = tuple((root / path).resolve() for path in paths)
        return cls(root, dags, fixtures, env, tuple(hosts), python_path)

    @classmethod
    def find(cls, start: Path) -> "Project | None":
        """The project that holds `start`: the nearest folder with pytest's settings, else with a dags folder."""
        folders = []
        for folder in (start.resolve(), *start.resolve().parents):
            folders.append(folder)
            if (settings := pytest_settings(folder)) is not None:
                if SETTINGS.keys() & settings or (folder / "dags").is_dir():
                    return cls.from_settings(folder, settings)
                break
            if (folder / ".git").exists():
                break
        return next((cls.from_settings(folder, {}) for folder in folders if (folder / "dags").is_dir()), None)

    @property
    def plugins(self) -> Path:
        return self.root / "plugins"

    @property
    def import_roots(self) -> list[Path]:
        """What a deployment can import from."""
        return list(dict.fromkeys([self.dags, self.plugins, self.root / "config", *self.python_path, self.root]))

    def relative(self, path: Path | str) -> str:
        """`path` as a message shows it."""
        path = Path(path)
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)


def pytest_settings(folder: Path) -> Mapping[str, Any] | None:
    """The settings that pytest would read in `folder`, or None if it has none."""
    for name, sections in CONFIG_FILES.items():
        if (path := folder / name).is_file():
            found = _sections(path)
            for section in sections:
                if section in found:
                    return found[section]
            if "pytest" in name:
                return {}
    return None


def _sections(path: Path) -> Mapping[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix != ".toml":
            parser = configparser.ConfigParser(interpolation=None, strict=False)
            parser.read_string(text)
            return parser
        tables = tomllib.loads(text)
    except (ValueError, configparser.Error) as error:
        raise DagtestError(f"{path} cannot be read: {error}") from None
    tool = tables.get("tool", {}).get("pytest", {})
    found = {"pytest": tables.get("pytest"), "tool.pytest": tool, "tool.pytest.ini_options": tool.get("ini_options")}
    return {name: table for name, table in found.items() if table}


def _lines(value: str | list[str] | None) -> list[str]:
    return [line.strip() for line in (value.splitlines() if isinstance(value, str) else value or []) if line.strip()]
