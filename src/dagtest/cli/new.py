"""`dagtest new`: starts a DAG with its test."""

import re
from importlib.util import find_spec
from pathlib import Path

from dagtest.cli.scaffold import module_name, run_test_of, template, write, write_dag
from dagtest.errors import DagtestError
from dagtest.project import Project


def main(name: str) -> int:
    dag_id, module = name, module_name(name)
    if not re.fullmatch(r"[^\W\d_][\w.-]{0,199}", dag_id) or dag_id.endswith(".py"):
        raise DagtestError(f"NAME is a DAG id: a letter, then up to 199 letters, digits, _ - or dots. Not {dag_id!r}.")
    project = Project.find(Path.cwd()) or Project.from_settings(Path.cwd(), {})
    test, dag = run_test_of(project, dag_id), project.dags / f"{module}.py"
    # pytest cannot collect two test files of one name.
    for path in (dag, project.dags / module, *(project.root / "tests").rglob(test.name)):
        if path.exists():
            raise DagtestError(f"{project.relative(path)} exists already. Choose another name.")
    if (spec := find_spec(module)) and spec.origin:
        raise DagtestError(f"{project.relative(dag)} would clash with Python's module {module!r}. Choose another name.")
    write_dag(project, dag_id, body='"""Write the code that makes the test pass."""')
    write(project, project.fixtures / "http" / dag_id / "default.yaml", template("recording"))
    print(f"\nNext: `pytest {project.relative(test)}` fails. Say there what the DAG must do, then make it pass.")
    return 0
