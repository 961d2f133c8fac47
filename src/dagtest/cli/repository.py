"""What a repository already says about its deployment: airflow.cfg, compose files, a Dockerfile and its imports."""

import json
import multiprocessing
import os
import re
import shlex
import site
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import yaml

from dagtest.adapter.lookups import Lookup
from dagtest.checks.deployment import off_path
from dagtest.checks.findings import source_of
from dagtest.checks.placeholders import placeholder
from dagtest.fixtures.values import CONNECTION, VARIABLE
from dagtest.project import Project, airflow_cfg, sections_of
from dagtest.sandbox.files.mounts import DeployedFolders
from dagtest.scrubbing.secrets import SHAPES, is_secret_setting

_MAY_BE_A_TOKEN = r"(?i)://.*[@?]|(passw|pwd|secret|token|key)\w*\W{0,2}[=:]|(?=[a-z]*\d)[a-z\d]{12}|[a-z]{24}"
_CHANGES_A_DAG = (
    r"CORE__(DEFAULT_T|ENABLE_XCOM|ALLOWED_DESER|MAX_ACTIVE|DAG_IGNORE|DAG_DISC)|SCHEDULER__(CATCHUP|CREATE)"
)
_SANDBOXS_OWN = r"AIRFLOW_(_|VAR_|CONN_|CTX_|CONFIG)|PYTHON|LC_|((\w+_)?HOME|PATH|USER|PWD|TMPDIR|TZ)$"


def sources(folder: Path, suffixes: tuple[str, ...] = (".py",)) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ("node_modules", "logs"))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name.endswith(suffixes)))


def without_secrets(name: str, value: Any, is_secret: bool = False) -> Any:
    """`value`, with a placeholder for each part that may be a secret by its name or by its look."""
    is_secret = is_secret or is_secret_setting(name) or bool(re.search(r"(?i)key$|pass|auth", name))
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) and value.startswith(("{", "[")) else value
    if isinstance(value, dict):
        return {key: without_secrets(key, each, is_secret) for key, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(name, each, is_secret) for each in value]
    looks_so = isinstance(value, str) and (SHAPES.search(value) or re.search(_MAY_BE_A_TOKEN, value))
    return placeholder(name) if is_secret or looks_so else value


class Repository:
    """The .env files are left unread: they are where real secrets are kept."""

    def __init__(self, project: Project) -> None:
        self._project, self._env = project, {"AIRFLOW_HOME": "/opt/airflow"}
        self._mounts: dict[Path, Path | None] = {}
        for name, part in sections_of(cfg).items() if (cfg := airflow_cfg(project.root)) else ():
            self._env |= {f"AIRFLOW__{name}__{key}".upper(): part[key] for key in part}
        for path in sources(project.root, ("Dockerfile", ".yml", ".yaml")):
            with suppress(ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
                if path.name.endswith("Dockerfile"):
                    self._read_dockerfile(path.read_text("utf-8-sig").replace("\\\n", " "), path.parent)
                for service in yaml.safe_load(path.read_bytes())["services"].values() if "compose" in path.name else ():
                    self._read_service(service, path.parent)

    def _read_dockerfile(self, text: str, folder: Path) -> None:
        env = []
        for words in map(shlex.split, re.findall(r"(?im)^\s*(?:ENV|ARG)\s+(.*)", text)):
            env += words if "=" in words[0] else ["=".join(words)]
        copied = map(":".join, re.findall(r"(?im)^\s*COPY (?:--ch\S+ )*([^-\s]\S*) (\S+)$", text))
        self._read_service({"image": text, "environment": env, "volumes": [f"./{each}" for each in copied]}, folder)

    def _read_service(self, service: dict[str, Any], folder: Path) -> None:
        mounts, root = dict[Path, Path | None](), self._project.root
        for each in service.get("volumes") or []:
            text = each if isinstance(each, str) else f"{each.get('source', '')}:{each.get('target')}"
            source, target, *_ = f"{self._expanded(text)}:".split(":")
            if target[:1] == "/" and (here := (folder / source).resolve()).is_relative_to(root) and not here.is_file():
                mounts[Path(target)] = here if source[:1] == "." and here.is_dir() else None
        has_our_dags = any(map(self._project.dags.is_relative_to, filter(None, [folder, *mounts.values()])))
        if has_our_dags and re.search("(?i)airflow|astro", str(service)):
            self._mounts |= mounts
            given = service.get("environment") or {}
            for name, value in given.items() if isinstance(given, dict) else (e.partition("=")[::2] for e in given):
                self._env[name] = self._expanded("" if value is None else str(value))

    def _expanded(self, text: str) -> str:
        def value(match: re.Match[str]) -> str:
            name = match[1] or match[3]
            return str(without_secrets(name, self._env.get(name) or match[2] or ""))

        return re.sub(r"\$\{(\w+)(?::?-([^}]*)|[^}]*)\}|\$(\w+)", value, text)

    def values(self) -> Iterator[tuple[Lookup, Any]]:
        """Its variables, and of each connection the type, address and extra. No login, which may be a key."""
        for name, text in ((name, text) for name, text in self._env.items() if text):
            if name.startswith(VARIABLE):
                yield Lookup("variable", key := name.removeprefix(VARIABLE).lower()), without_secrets(key, text)
            with suppress(ValueError):
                if name.startswith(CONNECTION):
                    given = json.loads(text) if text.startswith("{") else _fields_of_uri(text)
                    plain = (key for key in ("conn_type", "host", "port", "schema") if _is_plain(given.get(key)))
                    fields = {key: given[key] for key in (*plain, "extra") if given.get(key)}
                    yield Lookup("connection", name.removeprefix(CONNECTION).lower()), without_secrets("", fields)

    def settings(self, code: list[Path], dag_files: set[Path], steps: list[str]) -> dict[str, Any]:
        text, root = "\n".join(path.read_text("utf-8", "replace") for path in code), self._project.root
        env = {name: placeholder(name) for name in re.findall(r"""\benviron\[["'](\w+)["']\](?! *=[^=])""", text)}
        named = {*re.findall(r"""["'${](\w+)""", text)}
        own = {name: without_secrets(name, value) for name, value in self._env.items() if value}
        env = {name: each for name, each in (env | own).items() if name in named and not re.match(_SANDBOXS_OWN, name)}
        env |= {name: value for name, value in own.items() if re.match(f"AIRFLOW__({_CHANGES_A_DAG})", name)}
        package, folders = self._ways_of_importing(dag_files)
        if folders := [*self._here(self._env.get("PYTHONPATH", "")), *folders]:
            env["PYTHONPATH"] = ":".join(dict.fromkeys(os.path.relpath(each, root) for each in folders))
        lines = [f"{name}={each if isinstance(each, str) else json.dumps(each)}" for name, each in sorted(env.items())]
        paths = [*self._paths("\n".join([text, *lines]), package)]
        # Only a process of its own can tell whether this machine lets it mount them.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            trial = Project.from_settings(root, {"dagtest_paths": paths})
            if paths and (error := pool.submit(DeployedFolders().prepare, trial).exception()):
                steps.append(f"Add {', '.join(paths)} to dagtest_paths once this is mended: {error}")
                paths = []
        lines = [line for line in lines if "\n" not in line]
        return {"dagtest_package": package, "dagtest_env": lines, "dagtest_paths": paths}

    def _here(self, deployed: str) -> list[Path]:
        """The project's folders that a deployment has at these paths."""
        project, mounted = self._project, {point: here for point, here in self._mounts.items() if here}
        layout = project.layout | {Path("/opt/airflow/dags"): project.dags} | mounted
        return replace(project, env={"PYTHONPATH": deployed}, layout=layout).deployed_python_path

    def _paths(self, text: str, package: str) -> Iterator[str]:
        """Only the folders that the code names, since a mapped folder takes a mount namespace."""
        usual = re.findall(r"(/opt/airflow|/usr/local/airflow)(/[\w-]+(?![\w.-]))?", text)
        points = {Path(home + (name or "/dags")) for home, name in usual}
        points |= {each for each in self._mounts if re.search(rf"(?<![\w./]){re.escape(str(each))}\b", text)}
        for point in sorted(each for each in points if each.parts[1:2] not in ((), ("tmp",))):
            here = [os.path.relpath(each, self._project.root) for each in self._here(str(point))]
            yield " = ".join([str(point / package if here == ["."] else point), *here])

    def _ways_of_importing(self, dag_files: set[Path]) -> tuple[str, list[Path]]:
        """The package that the repository is to its own DAG files, and the folders that they import from."""
        project, votes = self._project, Counter[Any]()
        above = [each for each in off_path(project) if each.is_relative_to(project.root)]
        for path in dag_files:
            ways = set[Any]()
            for top, second in re.findall(r"(?m)^(?:from|import) (\w+)(?:\.| import )?(\w*)", source_of(path)):
                if not (_holds(project.dags, top) or _holds(project.plugins, top) or _is_installed(top)):
                    ways |= {each for each in above if _holds(each, top)} or {top * _holds(project.root, second)}
            votes.update(ways - {""})
        # A file or two that import so are more likely wrong than the deployment unusual.
        usual = [way for way, count in votes.most_common() if count > min(2, len(dag_files) / 2)]
        return next((way for way in usual if isinstance(way, str)), ""), [way for way in usual if isinstance(way, Path)]


def runs_plain_pytest(root: Path) -> bool:
    """Whether its CI or its scripts call pytest with no path."""
    files = (
        file for each in (".[gc]i*/**/*.y*ml", "*.y*ml", "*file", "*.sh") for file in root.glob(each) if file.is_file()
    )
    return any(re.search(rb"(?m)^(?!.*install).*\bpytest\b(?!.* [^-\s]*(/|test))", file.read_bytes()) for file in files)


def _fields_of_uri(uri: str) -> dict[str, Any]:
    kind = re.split(r"[+:]", uri)[0].replace("-", "_").replace("postgresql", "postgres")
    url = urlsplit("//" + uri.rpartition("@")[2].split("://", 2)[-1])
    extra = dict(parse_qsl(url.query))
    extra |= json.loads(extra.pop("__extra__", "{}"))
    return {"conn_type": kind, "host": url.hostname, "port": url.port, "schema": url.path[1:], "extra": extra}


def _is_plain(value: Any) -> bool:
    """Whether it is a name or an address with no path, where a webhook has its token."""
    return bool(re.fullmatch(r"(\w+://)?[\w.-]+(:\d+)?", str(value)))


def _holds(folder: Path, module: str) -> bool:
    return bool(module) and ((folder / f"{module}.py").is_file() or any((folder / module).rglob("*.py")))


def _is_installed(module: str) -> bool:
    return module in sys.stdlib_module_names or bool(PathFinder.find_spec(module, site.getsitepackages()))
