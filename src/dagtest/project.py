"""Where a DAG repository keeps things, and its settings."""

import configparser
import functools
import os
import re
import shlex
import tempfile
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError

SETTINGS = {
    "dagtest_dags": "the dags folder (default: dags)",
    "dagtest_fixtures": "the folder of variables, connections and recordings (default: fixtures)",
    "dagtest_package": "the name under which a deployment has this repository in its dags folder",
    "dagtest_env": "NAME=value lines, for Airflow settings",
    "dagtest_allow_hosts": "host or host:port lines that DAG code may really reach",
    "dagtest_paths": "a deployment's folders, as lines of `/opt/airflow = .`, or `/data` for a scratch folder",
}

# In pytest's order, each with the sections that may hold pytest's settings.
CONFIG_FILES = {name: ["pytest"] for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini")}
CONFIG_FILES["pyproject.toml"] = ["tool.pytest.ini_options", "tool.pytest"]
CONFIG_FILES |= {"tox.ini": ["pytest"], "setup.cfg": ["tool:pytest"]}
KNOWN_FILE = "dagtest-known.txt"
OWN_FILE = "dagtest.ini"  # For a repository whose pytest settings are best left alone. Those win over it.

_USUAL_HOME = Path("/opt/airflow")
_AIRFLOW_HOME = re.compile(r"^(\$?\{?AIRFLOW_HOME\}?|(~|\$\{?HOME\}?|/root|/usr/local|/home/[^/]+)/airflow)(?=/|$)")


@dataclass(frozen=True)
class Project:
    root: Path
    dags: Path
    plugins: Path
    fixtures: Path
    env: dict[str, str] = field(default_factory=dict)
    allow_hosts: tuple[str, ...] = ()
    python_path: tuple[Path, ...] = ()  # pytest's own `pythonpath` setting.
    paths: dict[Path, Path | None] = field(default_factory=dict)  # `dagtest_paths`. None is a scratch folder.
    layout: dict[Path, Path] = field(default_factory=dict, compare=False)  # Where a deployment's folders are here.
    package: str = ""

    @classmethod
    def from_settings(cls, root: Path, settings: Mapping[str, Any]) -> "Project":
        settings = own_settings(root) | {name: value for name, value in settings.items() if value}
        if (package := settings.get("dagtest_package", "")) and not package.isidentifier():
            raise DagtestError(f"dagtest_package takes the name of a Python package, not {package!r}.")
        env = {}
        for line in _lines(settings.get("dagtest_env")):
            name, equals, value = line.partition("=")
            if not equals or not name.strip():
                raise DagtestError(f"dagtest_env takes NAME=value lines, not {line!r}.")
            env[name.strip()] = value.strip()
        hosts = " ".join(_lines(settings.get("dagtest_allow_hosts"))).replace(",", " ").split()
        root = root.resolve()
        mapped = dict(_mapped_folder(root, line) for line in _lines(settings.get("dagtest_paths")))
        dags, plugins, layout = _airflow_folders(root, settings.get("dagtest_dags"), mapped)
        if plugins == root / "plugins" and not plugins.is_dir() and dags != root and (dags.parent / "plugins").is_dir():
            plugins = dags.parent / "plugins"
        fixtures = (root / (settings.get("dagtest_fixtures") or "fixtures")).resolve()
        paths = settings.get("pythonpath") or []
        paths = shlex.split(paths) if isinstance(paths, str) else paths
        python_path = tuple((root / path).resolve() for path in paths)
        return cls(root, dags, plugins, fixtures, env, tuple(hosts), python_path, mapped, layout, package)

    @classmethod
    def find(cls, start: Path) -> "Project | None":
        """The project that holds `start`: the nearest folder with pytest's settings, else with a dags folder."""
        folders = []
        for folder in (start.resolve(), *start.resolve().parents):
            folders.append(folder)
            if (settings := pytest_settings(folder)) is not None:
                if SETTINGS.keys() & settings or has_dags(folder):
                    return cls.from_settings(folder, settings)
                break
            if (folder / ".git").exists():
                break
        return next((cls.from_settings(folder, {}) for folder in folders if has_dags(folder)), None)

    @functools.cached_property
    def deployed_python_path(self) -> list[Path]:
        """The folders here that the PYTHONPATH of `dagtest_env` names."""
        folders = []
        for entry in filter(None, self.env.get("PYTHONPATH", "").split(os.pathsep)):
            path = _as_deployed(entry, self.layout)
            places = [_laid_out(path, self.layout), self.root / path, _by_its_end(path, self.root)]
            folders += [place.resolve() for place in places if place and place.is_dir()][:1]
        return folders

    @property
    def import_roots(self) -> list[Path]:
        """What a deployment can import from."""
        added = [*self.deployed_python_path, *self.python_path]
        added += [Path(_link_to(self.root, self.package).name)] if self.package else []
        return list(dict.fromkeys([self.dags, self.plugins, self.root / "config", *added, self.root]))

    def relative(self, path: Path | str) -> str:
        """`path` as a message shows it."""
        path = Path(path)
        return path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else str(path)


def has_dags(folder: Path) -> bool:
    """Whether it has a dags folder, by that name or by the one in its dagtest.ini or airflow.cfg."""
    is_plain = (folder / "dags").is_dir() or (folder / OWN_FILE).is_file()
    return is_plain or _airflow_folders(folder.resolve(), None, {})[0].is_dir()


def own_settings(root: Path) -> dict[str, Any]:
    found = sections_of(root / OWN_FILE) if (root / OWN_FILE).is_file() else {}
    return dict(found["dagtest"]) if "dagtest" in found else {}


def airflow_cfg(root: Path) -> Path | None:
    return next(filter(Path.is_file, (root / folder / "airflow.cfg" for folder in ("", "config", "airflow"))), None)


@functools.cache
def _link_to(root: Path, name: str) -> "tempfile.TemporaryDirectory[str]":
    """A folder from which the project imports as the package `name`, whatever its own folder is called."""
    folder = tempfile.TemporaryDirectory(prefix="dagtest-package-")
    Path(folder.name, name).symlink_to(root)
    return folder


def _mapped_folder(root: Path, line: str) -> tuple[Path, Path | None]:
    deployed, equals, here = (os.path.expanduser(part.strip()) for part in line.partition("="))  # noqa: PTH111
    if not deployed.startswith("/") or not (folder := Path(deployed).resolve()).name or (equals and not here):
        raise DagtestError(f"dagtest_paths takes lines such as `/opt/airflow = .` or `/data`, not {line!r}.")
    return folder, (root / here).resolve() if here else None


def _airflow_folders(
    root: Path, given_dags: str | None, mapped: Mapping[Path, Path | None]
) -> tuple[Path, Path, dict[Path, Path]]:
    """The dags and plugins folders, and the layout that leads to them. An airflow.cfg never leads out of `root`."""
    file = airflow_cfg(root)
    core = sections_of(file)["core"] if file and "core" in sections_of(file) else {}
    home = root / "airflow" if core and file == root / "airflow/airflow.cfg" else root
    known = {root: root} | {deployed: here for deployed, here in mapped.items() if here}
    named_dags = _as_deployed(core.get("dags_folder") or "dags", known)
    named_plugins = _as_deployed(core.get("plugins_folder") or "plugins", known)
    layout = {_USUAL_HOME: home} | known

    def inside(path: Path, *places: Path | None) -> Path:
        places = (*places, home / path, root / path.relative_to(path.anchor))
        found = (place.resolve() for place in places if place and Path(os.path.normpath(place)).is_relative_to(root))
        return next(found, root / ".no-such-folder")

    by_its_end = _by_its_end(named_dags, home) or _by_its_end(named_dags, root)
    synced = home / "dags" if "dags" in named_dags.parts else None  # As in /opt/airflow/dags/repo.
    dags = inside(named_dags, _laid_out(named_dags, known), by_its_end, synced, _laid_out(named_dags, layout))
    if by_its_end and named_dags.is_absolute():  # That tells where the deployment keeps the project.
        depth = len(by_its_end.relative_to(base := home if by_its_end.is_relative_to(home) else root).parts)
        layout[named_dags.parents[depth - 1]] = base
    dags = (root / given_dags).resolve() if given_dags else dags
    layout |= {_USUAL_HOME / named_dags: dags} | known
    return dags, inside(named_plugins, _laid_out(named_plugins, layout) or _by_its_end(named_plugins, home)), layout


def _as_deployed(text: str, known: Mapping[Path, Path]) -> Path:
    """Every usual spelling of Airflow's home becomes one, unless the path is in a known folder."""
    return Path(text if _laid_out(Path(text), known) else _AIRFLOW_HOME.sub(str(_USUAL_HOME), text))


def _laid_out(path: Path, layout: Mapping[Path, Path]) -> Path | None:
    return next((layout[each] / path.relative_to(each) for each in (path, *path.parents) if each in layout), None)


def _by_its_end(path: Path, root: Path) -> Path | None:
    """The folder under `root` that shares the longest ending with an absolute path."""
    places = (root.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) if path.is_absolute())
    return next(filter(Path.is_dir, places), None)


def pytest_settings(folder: Path) -> Mapping[str, Any] | None:
    """The settings that pytest would read in `folder`, or None if it has none."""
    for name, sections in CONFIG_FILES.items():
        if (path := folder / name).is_file():
            found = sections_of(path)
            for section in sections:
                if section in found:
                    return found[section]
            if "pytest" in name:
                return {}
    return None


def sections_of(path: Path) -> Mapping[str, Any]:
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
