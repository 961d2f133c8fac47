"""Runs commands as a user would: in a process of their own, with none of this test run's Airflow settings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

REPOSITORY = Path(__file__).parents[2]


def run(folder, *command):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTEST_", "GITHUB_"))}
    env.pop("PYTHONPATH", None)
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}", "COLUMNS": "200", "NO_COLOR": "1"}
    done = subprocess.run(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
    )
    return done.returncode, done.stdout


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(dedent(text), encoding="utf-8")


def copy_examples(folder, *more):
    for name in ("dags", "fixtures", *more):
        shutil.copytree(REPOSITORY / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pytest.ini").write_text("[pytest]\n")
