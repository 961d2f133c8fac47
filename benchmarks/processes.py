"""Starts each tool as a whole process, with only its own pytest plugins, and measures it."""

import compileall
import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from repos import write_repo

BOX = "pytest-airflow-in-a-box==0.13.1"
PLUGINS = {"dagtest": "dagtest.plugin", "stock": "", "box": "pytest_airflow_in_a_box.plugin,pytest_timeout"}
RSS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


class Failed(Exception):
    """The process did not exit with 0, so its time means nothing."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float


@dataclass
class Job:
    folder: Path
    env: dict[str, str]
    command: list[str] = field(default_factory=list)
    fresh: dict[Path, Path | None] = field(default_factory=dict)
    """Folders that each run gets anew: as a copy of another, or absent."""
    prefix: list[str] = field(default_factory=list)  # A command that starts Python.

    def measure(self) -> Cost:
        for folder, template in self.fresh.items():
            shutil.rmtree(folder, ignore_errors=True)
            if template:
                shutil.copytree(template, folder)
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            process = subprocess.Popen(
                [*self.prefix, sys.executable, *self.command],
                cwd=self.folder,
                env=self.env,
                stdout=output,
                stderr=output,
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                output.seek(0)
                raise Failed(f"{' '.join(self.command)} failed in {self.folder}:\n{output.read()[-3000:]}")
        return Cost(seconds, usage.ru_maxrss / RSS_PER_MB)


def medians(jobs: list[Job], repeats: int) -> list[Cost]:
    """Takes turns between the jobs, so that a busy moment costs all of them alike."""
    rounds = [[job.measure() for job in jobs] for _ in range(repeats)]
    return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


class Workshop:
    """Makes jobs in a scratch folder. `memory` is a scratch folder in RAM, where the system has one."""

    def __init__(self, scratch: Path, memory: Path):
        self.scratch, self.memory = scratch, memory
        dropped = ("AIRFLOW", "PYTEST", "COV", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)} | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "XDG_CACHE_HOME": str(scratch / "cache"),
            "AIRFLOW_HOME": str(memory / "home"),
        }

    def job(self, tool: str, bodies: list[str], *pytest_args: str, **test) -> Job:
        folder = write_repo(Path(tempfile.mkdtemp(prefix=f"{tool}-", dir=self.scratch)), tool, bodies, **test)
        compileall.compile_dir(folder / "dags", quiet=1)
        job = Job(folder, self.env | {"PYTEST_PLUGINS": PLUGINS[tool]}, ["-m", "pytest", "-q", *pytest_args])
        if tool == "stock":
            # The fastest that we could make it: migrated beforehand, on a RAM disk, with no examples and few logs.
            job.env |= self._stock_settings | {"AIRFLOW__CORE__DAGS_FOLDER": str(folder / "dags")}
            job.fresh[self.memory / "home"] = self._migrated_home
        elif tool == "box":
            del job.env["AIRFLOW_HOME"]
            job.env["PYTHONPATH"] = str(self._box_packages)
        return job

    _stock_settings = {"AIRFLOW__CORE__LOAD_EXAMPLES": "false", "AIRFLOW__LOGGING__LOGGING_LEVEL": "WARNING"}  # noqa: RUF012

    @functools.cached_property
    def _migrated_home(self) -> Path:
        Job(self.scratch, self.env | self._stock_settings, ["-m", "airflow", "db", "migrate"]).measure()
        return (self.memory / "home").rename(self.memory / "migrated")

    @functools.cached_property
    def _box_packages(self) -> Path:
        return self.installed_beside(BOX, "pytest-timeout")

    def installed_beside(self, *packages: str) -> Path:
        """Not in the environment, so that every tool runs on the very same Airflow."""
        target = Path(tempfile.mkdtemp(prefix="packages-", dir=self.scratch))
        uv = shutil.which("uv")
        install = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
        subprocess.run([*install, "-q", "--no-deps", "--target", target, *packages], check=True)
        compileall.compile_dir(target, quiet=1)
        return target
