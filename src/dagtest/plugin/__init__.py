"""The pytest plugin. It stays asleep, and imports next to nothing, outside a DAG repository."""

import argparse
import sys
from collections.abc import Generator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import pytest

from dagtest.errors import DagtestError
from dagtest.project import SETTINGS, Project, has_dags


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, meaning in SETTINGS.items():
        kind: Any = "linelist" if "lines" in meaning else "string"
        parser.addini(name, meaning, type=kind)
    add = parser.getgroup("dagtest").addoption
    record = "make real requests for the tests whose recording is missing or empty; =all renews recorded ones too"
    add("--dagtest-record", nargs="?", const="missing", default="no", metavar="all", help=record)
    add("--dagtest-update", action="store_true", help="renew the snapshots of the DAGs' structure")
    add("--dagtest-cov", action="store_true", help="show which tasks and branches of each DAG the tests ran")
    add("--dagtest-cov-fail-under", type=percentage, metavar="N", help="fail if DAG coverage is under N percent")
    add("--dagtest-report", type=Path, metavar="DIR", help="write index.html, summary.md and runs.json there")
    add("--dagtest-chaos", action="store_true", help="play each passing test's runs again, disturbed, to find faults")
    add("--dagtest-mutate", action="store_true", help="change each tested DAG in small ways, and list those unnoticed")
    add("--dagtest-mutate-fail-under", type=percentage, metavar="N", help="fail if under N percent were noticed")


def percentage(text: str) -> float:
    if not 0 <= (number := float(text.removesuffix("%"))) <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 100")
    return number


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None, None, None]:
    """The sandbox must stand before a conftest imports Airflow, or a warning filter that names one of its classes."""
    # An optional value would swallow a test path that follows the flag.
    for at, arg in enumerate(args):
        args[at] += "=missing" * (arg == "--dagtest-record" and args[at + 1 : at + 2] != ["all"])
    if not early_config.pluginmanager.has_plugin("dagtest-fixtures"):
        wake_in_a_project(early_config)
    return (yield)


def wake_in_a_project(config: pytest.Config) -> bool:
    try:
        if project := _project(config):
            sys.meta_path.insert(0, _Unrewritten)
            from dagtest.plugin.fixtures import wake

            wake(config, project)
    except DagtestError as error:
        raise pytest.UsageError(str(error)) from None
    return project is not None


class _Unrewritten:
    """pytest would rewrite the asserts in all of our modules, and compile them anew wherever it cannot cache that."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path, target) if name.startswith("dagtest.") else None


def _project(config: pytest.Config) -> Project | None:
    settings = {name: config.getini(name) for name in SETTINGS}
    if any(settings.values()) or has_dags(config.rootpath):
        return Project.from_settings(config.rootpath, settings | {"pythonpath": config.getini("pythonpath")})
    return None if config.inipath else Project.find(config.rootpath)
