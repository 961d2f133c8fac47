"""Writes new files into a project from templates, and never over an old one."""

import re
from datetime import date
from pathlib import Path
from string import Template

from dagtest.errors import DagtestError
from dagtest.project import Project
from dagtest.versions import since


def template(name: str, **values: object) -> str:
    text = (Path(__file__).parent / "templates" / f"{name}.txt").read_text(encoding="utf-8")
    return Template(text).safe_substitute(values)


def write(project: Project, path: Path, text: str) -> None:
    if path.exists() or path.is_symlink():
        print(f"kept   {project.relative(path)}")
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise DagtestError(f"{project.relative(path)} cannot be written: {error}") from None
    print(f"wrote  {project.relative(path)}")


def write_dag(project: Project, dag_id: str, body: str) -> None:
    """A DAG of one task, and a test that expects "done" from it."""
    decorators = "airflow.sdk" if since(3) else "airflow.decorators"
    dag = template("dag", dag_id=dag_id, decorators=decorators, year=date.today().year, body=body)
    write(project, run_test_of(project, dag_id), template("run", dag_id=dag_id))
    write(project, project.dags / f"{module_name(dag_id)}.py", dag)


def run_test_of(project: Project, dag_id: str) -> Path:
    return project.root / "tests" / "runs" / f"test_{module_name(dag_id)}.py"


def module_name(dag_id: str) -> str:
    return re.sub(r"\W", "_", dag_id.lower())
