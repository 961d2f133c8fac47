"""What a repository already says about its deployment: airflow.cfg, compose files, a Dockerfile and its imports."""

import json
import multiprocessing
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml

from dagtest.checks.deployment import off_path
from dagtest.checks.findings import source_of
from dagtest.checks.placeholders import placeholder
from dagtest.fixtures.values import CONNECTION, VARIABLE
from dagtest.project import Project, airflow_cfg, sections_of
from dagtest.sandbox.files.mounts import DeployedFolders
from dagtest.scrubbing.secrets import SHAPES, is_secret_setting, is_telling

_HOME = "/opt/airflow"
_MAY_BE_A_TOKEN = re.compile(
    r"://.*[@?]|(?i:passw|pwd|secret|token|key)\w*\W{0,2}[=:]|(?=[a-zA-Z]*\d)[a-zA-Z\d]{12}|[a-zA-Z]{24}"
)
_CHANGES_A_DAG = re.compile(
    r"AIRFLOW__(CORE__(DEFAULT_(TIMEZONE|TASK_\w+)|ENABLE_XCOM_PICKLING|ALLOWED_DESERIALIZATION_\w+|MAX_ACTIVE_\w+_DAG"
    r"|DAG_IGNORE_FILE_SYNTAX|DAG_DISCOVERY_SAFE_MODE|DAGBAG_IMPORT_TIMEOUT)|SCHEDULER__(CATCHUP_BY|CREATE)_\w+)"
)
_NOT_OURS_TO_SET = re.compile(
    r"(_?AIRFLOW_(_|VAR_|CONN_|CTX_|HOME|CONFIG)|PYTHON|LC_).*|(\w+_)?HOME|PATH|USER|PWD|TMPDIR|TZ"
)


def sources(folder: Path, suffixes: tuple[str, ...] = (".py",)) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("node_modules", "logs"))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name.endswith(suffixes)))


def without_secrets(name: str, value: Any, *, is_secret: bool = False) -> Any:
    """`value`, with a placeholder for each part that may be a secret by its name or by its look."""
    is_secret = is_secret or is_secret_setting(name) or is_telling(name) or bool(re.search(r"(?i)key$|pass|auth", name))
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        return {key: without_secrets(key, each, is_secret=is_secret) for key, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(name, each, is_secret=is_secret) for each in value]
    is_risky = is_secret or SHAPES.search(str(value)) or (isinstance(value, str) and _MAY_BE_A_TOKEN.search(value))
    return placeholder(name) if is_risky and not isinstance(value, bool) else value


class Repository:
    """The .env files are left unread: they are where real secrets are kept."""

    def __init__(self, project: Project, code: list[Path]) -> None:
        self._project, self._code = project, {path: source_of(path) or "" for path in code}
        self._text = "\n".join(path.read_text("utf-8", "replace") for path in code)
        self._env: dict[str, str] = {"AIRFLOW_HOME": _HOME}
        self._mounts: dict[Path, Path | None] = {}
        self.variables: dict[str, Any] = {}
        if cfg := airflow_cfg(project.root):
            pairs = ((f"{name}__{key}", part[key]) for name, part in sections_of(cfg).items() for key in part)
            self._env |= {f"AIRFLOW__{key.upper()}": value for key, value in pairs}
        for path in sources(project.root, ("Dockerfile", ".yml", ".yaml", ".json")):
            # One that lies beside other DAGs is another deployment's.
            if project.dags.is_relative_to(path.parent) or not (path.parent / "dags").is_dir():
                with suppress(ValueError, TypeError, AttributeError, yaml.YAMLError):
                    self._read(path)
        self.variables |= {
            name[len(VARIABLE) :].lower(): text for name, text in self._env.items() if name.startswith(VARIABLE)
        }
        self.variables = {name: without_secrets(name, value) for name, value in self.variables.items()}

    def _read(self, path: Path) -> None:
        if path.name.endswith("Dockerfile") and re.search("(?i)airflow|astro", text := path.read_text("utf-8-sig")):
            for line in re.findall(r"(?im)^\s*(?:ENV|ARG)\s+(.*)", text.replace("\\\n", " ")):
                words = shlex.split(line)
                for name, _, value in (
                    word.partition("=") for word in (words if "=" in words[0] else ["=".join(words)])
                ):
                    self._env[name] = self._expanded(value)
        elif re.fullmatch(r".*compose.*\.ya?ml", path.name):
            for service in yaml.safe_load(path.read_bytes()).get("services", {}).values():
                if re.search(r"AIRFLOW_|/airflow|/dags", str(service)):
                    self._read_service(service, path.parent)
        elif re.fullmatch(r".*variables.*\.json", path.name) and path.parent != self._project.fixtures:
            self.variables = json.loads(path.read_bytes()) | self.variables

    def _read_service(self, service: dict[str, Any], folder: Path) -> None:
        given = service.get("environment") or {}
        for name, value in given.items() if isinstance(given, dict) else (each.partition("=")[::2] for each in given):
            self._env |= {} if value is None else {name: self._expanded(str(value))}
        for each in service.get("volumes") or []:
            text = each if isinstance(each, str) else f"{each.get('source', '')}:{each.get('target')}"
            source, _, target = self._expanded(text).partition(":")
            here = (folder / source).resolve()
            if target.startswith("/") and here.is_relative_to(self._project.root) and not here.is_file():
                self._mounts[Path(target.partition(":")[0])] = here if source[:1] == "." and here.is_dir() else None

    def _expanded(self, text: str) -> str:
        return re.sub(
            r"\$\{(\w+)(?::?-([^}]*)|[^}]*)\}|\$(\w+)", lambda m: self._env.get(m[1] or m[3], m[2] or ""), text
        )

    def connections(self) -> dict[str, dict[str, Any]]:
        """The type, the address and the extra of each. A login is left out too: it may be a key."""
        found = {}
        for name, text in ((name, text) for name, text in self._env.items() if name.startswith(CONNECTION)):
            with suppress(ValueError):
                if text.lstrip().startswith("{"):
                    given = json.loads(text)
                else:
                    kind, _, rest = text.partition("://")
                    url, kind = urlsplit("//" + rest.rpartition("@")[2].split("://")[-1]), kind.partition("+")[0]
                    given = {
                        "conn_type": kind.replace("-", "_").replace("postgresql", "postgres"),
                        "host": url.hostname,
                    }
                    given |= {"port": url.port, "schema": url.path[1:], "extra": dict(parse_qsl(url.query))}
                fields = {key: given.get(key) for key in ("conn_type", "host", "port", "schema", "extra")}
                plain = {
                    key: each
                    for key, each in fields.items()
                    if each and (key in ("extra",) or "/" not in str(each).split("://")[-1])
                }
                found[name[len(CONNECTION) :].lower()] = without_secrets("", plain)
        return found

    def settings(self, dag_files: set[Path], steps: list[str]) -> dict[str, Any]:
        root, (package, imported_from) = self._project.root, self._ways_of_importing(dag_files)
        env = {name: without_secrets(name, text) for name, text in self._env.items() if text and self._matters(name)}
        needed = re.findall(r"""\benviron\[["'](\w+)["']\](?! *=[^=])""", self._text)
        env = {name: placeholder(name) for name in needed if not _NOT_OURS_TO_SET.fullmatch(name)} | env
        folders = [self._here(Path(entry)) for entry in self._env.get("PYTHONPATH", "").split(":") if entry]
        if folders := [*dict.fromkeys(os.path.relpath(each, root) for each in (*folders, *imported_from) if each)]:
            env["PYTHONPATH"] = ":".join(folders)
        lines = [f"{name}={each if isinstance(each, str) else json.dumps(each)}" for name, each in sorted(env.items())]
        paths = self._paths(self._text + "\n".join(lines), package)
        found = {"dagtest_package": package, "dagtest_env": [line for line in lines if "\n" not in line]}
        # Only a process of its own can tell whether this machine lets it mount them.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            trial = Project.from_settings(root, {"dagtest_paths": paths})
            if paths and (error := pool.submit(DeployedFolders().prepare, trial).exception()):
                steps.append(f"Add {', '.join(paths)} to dagtest_paths once this is mended: {error}")
                paths = []
        return {name: value for name, value in (found | {"dagtest_paths": paths}).items() if value}

    def _matters(self, name: str) -> bool:
        if setting := re.fullmatch("AIRFLOW__(?!CORE|DATABASE|SECRETS|WORKERS|LOGGING)(\\w+?)__(\\w+)", name):
            if re.search(rf"""(?i)["']{setting[1]}["'],\s*["']{setting[2]}["']""", self._text):
                return True
        is_read = not _NOT_OURS_TO_SET.fullmatch(name) and re.search(rf"""["'${{]{re.escape(name)}\b""", self._text)
        return bool(is_read or _CHANGES_A_DAG.fullmatch(name))

    def _here(self, deployed: Path) -> Path | None:
        """The project's folder that a deployment has there."""
        homes = (Path(each) for each in (self._env["AIRFLOW_HOME"], _HOME, "/usr/local/airflow", "/app"))
        project, guessed = self._project, {}
        for home in homes:
            guessed |= {
                home: project.dags.parent if project.dags != project.root else project.root,
                home / "dags": project.dags,
            }
        for known in (self._mounts, guessed, dict.fromkeys(guessed, project.root) | {Path(): project.root}):
            for point in (each for each in (deployed, *deployed.parents) if known.get(each)):
                if (found := known[point] / deployed.relative_to(point)).is_dir():
                    return found
        return None

    def _paths(self, text: str, package: str) -> list[str]:
        """Only the folders that the code names, since a mapped folder takes a mount namespace."""
        usual = re.findall(r"(/opt/airflow|/usr/local/airflow)(/[\w-]+(?![\w.-]))?", text)
        wanted = {Path(home + (name or "/dags")): self._here(Path(home + (name or "/dags"))) for home, name in usual}
        for point, here in self._mounts.items():
            if (
                re.search(
                    rf"""(?<![\w./]){re.escape(str(point))}\b|(?<![\w./]){re.escape(str(point.parent))}/?["']""", text
                )
                and point.parts[1] != "tmp"
            ):
                wanted[point] = here
        if package:
            wanted = {point / package if here == self._project.root else point: here for point, here in wanted.items()}
        return [
            f"{point} = {os.path.relpath(here, self._project.root)}" if here else str(point)
            for point, here in sorted(wanted.items())
        ]

    def _ways_of_importing(self, dag_files: set[Path]) -> tuple[str, list[Path]]:
        """The package that the repository is to its own DAG files, and the folders that they import from."""
        project, votes = self._project, Counter[Any]()
        for path in dag_files & self._code.keys():
            ways = set[Any]()
            for top, second in re.findall(
                r"(?m)^(?:from|import) (\w+)(?:(?:\.| import \(?\s*)(\w+))?", self._code[path]
            ):
                if not (_holds(project.dags, top) or _holds(project.plugins, top) or _is_installed(top, project)):
                    ways |= {
                        each for each in off_path(project) if each.is_relative_to(project.root) and _holds(each, top)
                    } or {top * _holds(project.root, second)}
            votes.update(ways - {""})
        # One file that imports so is more likely wrong than the deployment unusual.
        usual = [
            way
            for way, count in votes.most_common()
            if count > 2 or 2 * count > len(dag_files) or way == project.root.name
        ]
        return next((way for way in usual if isinstance(way, str)), ""), [way for way in usual if isinstance(way, Path)]


def _holds(folder: Path, module: str) -> bool:
    return bool(module) and ((folder / f"{module}.py").is_file() or any((folder / module).rglob("*.py")))


def _is_installed(module: str, project: Project) -> bool:
    spec = find_spec(module) if module != "__main__" else None
    places = [spec.origin, *(spec.submodule_search_locations or [])] if spec else []
    return any(place and ("-packages" in place or not Path(place).is_relative_to(project.root)) for place in places)
