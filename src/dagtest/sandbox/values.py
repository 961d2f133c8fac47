"""Variables, connections and pools, from fixture files or a test, in the form that Airflow reads."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dagtest.errors import DagtestError, did_you_mean
from dagtest.imports import Stamp, stamp
from dagtest.project import Project
from dagtest.sandbox.environment import CONNECTION, VARIABLE
from dagtest.sandbox.formats import read
from dagtest.scalars import Bare, typed

ASTRO_FILE = "airflow_settings.yaml"
MAX_BYTES = 128 * 1024 - 2  # With a longer environment variable, Linux starts no child process.

_KINDS = {"variables": VARIABLE, "connections": CONNECTION}
_FILES = [f"{kind}.{form}" for kind in (*_KINDS, "pools") for form in ("yaml", "yml", "json", "env")]
_FIELDS = ("conn_type", "host", "login", "password", "schema", "port", "extra", "description", "uri")


def fixture_env(project: Project) -> dict[str, str]:
    """The `AIRFLOW_VAR_*` and `AIRFLOW_CONN_*` values of the project's fixture files."""
    return {name: text for layer in _layers(project) for name, text in layer.env.items()}


def fixture_pools(project: Project) -> dict[str, int]:
    """The slots of each pool in the project's fixture files."""
    return {name: slots for layer in _layers(project) for name, slots in layer.pools.items()}


def given_env(variables: Mapping[str, Any] | None, connections: Mapping[str, Any] | None) -> dict[str, str]:
    """The environment for a test's `variables=` and `connections=`."""
    values = _Values()
    for kind, given in (("variables", variables), ("connections", connections)):
        with values.reading(f"{kind}="):
            for key, value in _mapping(given).items():
                values.add(_KINDS[kind], str(key), value)
    return values.env


@dataclass
class _Values:
    env: dict[str, str] = field(default_factory=dict)
    pools: dict[str, int] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    source: str = ""

    @contextmanager
    def reading(self, source: str) -> Iterator[None]:
        self.source = source
        try:
            yield
        except (ValueError, TypeError, RecursionError) as error:
            raise DagtestError(f"{source} cannot be read: {error}.") from None

    def add(self, prefix: str, key: str, value: Any) -> None:
        name = prefix + key.upper()
        text = _variable(value) if prefix == VARIABLE else _connection(key, value)
        # Airflow 3.2 keeps names like _team___key for teams, and hides them from other look-ups.
        if not key or "=" in key or "\0" in key + text or re.fullmatch("_[^_]+___.+", key):
            raise ValueError(f"no environment variable can carry {key!r}: its name or value has =, NUL or _team___")
        if len(os.fsencode(name + text)) > MAX_BYTES:
            raise ValueError(f"{key!r} is over 128 KiB, the most that an environment variable can carry")
        if self.env.setdefault(name, text) != text:
            raise ValueError(f"{key!r} and {self.origins[name]} differ, and both become {name}. Keep one")
        self.origins[name] = f"{key!r} in {self.source}"

    def add_pool(self, name: str, slots: Any) -> None:
        slots = typed(Bare(slots.get("slots") if isinstance(slots, dict) else slots))
        if type(slots) is not int or slots < -1:
            raise ValueError(f"pool {name!r} needs a whole number of slots")
        if self.pools.setdefault(name, slots) != slots:
            raise ValueError(f"pool {name!r} is given twice. Keep one")

    def add_file(self, path: Path) -> None:
        content = _mapping(read(path))
        if path.name == ASTRO_FILE:
            self.add_astro(_mapping(content.get("airflow")))
            return
        for key, value in content.items():
            prefix = next((prefix for prefix in _KINDS.values() if key.startswith(prefix)), None)
            if prefix and path.name.endswith(".env"):
                self.add(prefix, key.removeprefix(prefix), value)
            elif path.stem == "pools":
                self.add_pool(key, value)
            elif path.stem in _KINDS:
                # Airflow 3 exports a variable that has a description in this wrapper.
                if path.name == "variables.json" and isinstance(value, dict) and set(value) == {"value", "description"}:
                    value = value["value"]
                self.add(_KINDS[path.stem], key, value)

    def add_astro(self, settings: Mapping[str, Any]) -> None:
        def entries(kind: str, name: str) -> list[tuple[str, Mapping[str, Any]]]:
            # The file that Astro generates has one blank entry of each kind.
            listed = [] if _blank(settings.get(kind)) else map(_mapping, settings[kind])
            return [(str(entry[name]), entry) for entry in listed if not _blank(entry.get(name))]

        for key, entry in entries("variables", "variable_name"):
            self.add(VARIABLE, key, entry.get("variable_value", ""))
        for key, entry in entries("connections", "conn_id"):
            self.add(CONNECTION, key, entry)
        for key, entry in entries("pools", "pool_name"):
            self.add_pool(key, entry.get("pool_slot"))


def _layers(project: Project) -> list[_Values]:
    """The files' values, weakest first. The root's .env is left alone: it is where real secrets are kept."""
    in_fixtures = [project.fixtures / name for name in (*_FILES, ".env", ASTRO_FILE)]
    return [
        _read_files(tuple((path, project.relative(path), stamp(path)) for path in paths if path.is_file()))
        for paths in ([project.root / ASTRO_FILE], in_fixtures)
    ]


@lru_cache(maxsize=8)
def _read_files(files: tuple[tuple[Path, str, Stamp], ...]) -> _Values:
    values = _Values()
    for path, shown, _ in files:
        with values.reading(shown):
            values.add_file(path)
    return values


def _blank(value: Any) -> bool:
    return value is None or value == "" or (isinstance(value, Bare) and value in ("null", "~"))


def _mapping(value: Any) -> Mapping[str, Any]:
    if _blank(value):
        return {}
    if not isinstance(value, Mapping):
        raise ValueError("expected a mapping of names to values, such as {name: value}")
    return value


def _variable(value: Any) -> str:
    if value is None or isinstance(value, dict | list | tuple | bool):
        return json.dumps(typed(value), ensure_ascii=False, default=str)
    return str(value)


def _connection(key: str, value: Any) -> str:
    if isinstance(value, str):
        if not value.lstrip().startswith("{"):
            return _uri(key, value.strip())
        value = _json_object(value, f"connection {key!r}")
    if not isinstance(value, Mapping):
        raise ValueError(f"connection {key!r} must be a URI or a mapping of its fields")
    fields: dict[str, Any] = {}
    for written, item in value.items():
        name = {"conn_type": "conn_type", "extra_dejson": "extra"}.get(written, str(written).removeprefix("conn_"))
        if name in ("id", "team_name") or _blank(item):
            continue
        if name not in _FIELDS:
            raise ValueError(f"connection {key!r} has no field {written!r}. {did_you_mean(name, _FIELDS).rstrip('.')}")
        if name == "extra":
            extra = item if isinstance(item, dict) else _json_object(str(item), f"the extra of connection {key!r}")
            fields[name] = json.loads(_variable(extra))
        elif isinstance(item, dict | list):
            raise ValueError(f"the {name} of connection {key!r} must be text. Put it in quotes")
        elif name == "port" and not str(item).strip().isdecimal():
            raise ValueError(f"the port of connection {key!r} must be a whole number")
        else:
            fields[name] = int(item) if name == "port" else str(item)
    if "uri" not in fields:
        return json.dumps({"conn_type": "generic"} | fields)  # Airflow 3.0 needs a type.
    if fields.keys() - {"uri", "conn_type", "description"}:
        raise ValueError(f"connection {key!r} has both a URI and separate fields. Keep one form")
    return _uri(key, fields["uri"])


def _json_object(text: str, what: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError):
        raise ValueError(f"{what} is not a JSON object") from None


def _uri(key: str, uri: str) -> str:
    if "://" not in uri:
        raise ValueError(f"connection {key!r} must be a URI, such as postgres://login:password@host, or a mapping")
    try:
        # Airflow allows a second scheme, as in http://https://host.
        parts = urlsplit("//" + uri.partition("?")[0].split("://", 2)[-1])
        misread = "#" in uri or (parts.netloc and "@" in parts.path) or parts.port == -1
    except ValueError:
        misread = True
    if misread:
        raise ValueError(f"the URI of connection {key!r} has a bad port, or a # / ? or [ that needs percent-encoding")
    return uri
