"""Which of a project's folders stand for those that its deployment names."""

from pathlib import Path

import pytest

from dagtest import DagtestError
from dagtest.project import Project

pytestmark = pytest.mark.any_airflow


@pytest.fixture
def root(tmp_path):
    for name in ("dags", "plugins", "pkg/flows", "pkg/plugins", "lib"):
        (tmp_path / "repo" / name).mkdir(parents=True)
    return tmp_path.resolve() / "repo"


@pytest.mark.parametrize(
    ("dags", "plugins", "expected"),
    [
        ("", "", ("dags", "plugins")),
        ("/opt/airflow/pkg/flows", "/opt/airflow/pkg/plugins", ("pkg/flows", "pkg/plugins")),
        ("./pkg/flows", "$AIRFLOW_HOME/pkg/plugins", ("pkg/flows", "pkg/plugins")),
        ("ROOT/pkg/flows", "/srv/etl/pkg/plugins", ("pkg/flows", "pkg/plugins")),
        ("/home/airflow/gcs/dags", "/home/airflow/gcs/plugins", ("dags", "plugins")),
        ("/opt/airflow/dags/repo/dags", "/opt/airflow/dags/repo/plugins", ("dags", "plugins")),
        ("/opt/airflow/dags/repo", "~/airflow/plugins", ("dags", "plugins")),
        ("", "/usr/local/airflow/other/plugins", ("dags", "other/plugins")),
        ("/srv/etl/dags", "/srv/etl/other/plugins", ("dags", "other/plugins")),
        ("/opt/airflow/flows", "../elsewhere", ("flows", ".no-such-folder")),
    ],
)
def test_airflow_cfg_names_the_folders(root, dags, plugins, expected):
    text = f"[core]\ndags_folder = {dags}\nplugins_folder = {plugins}\n[logging]\nlog_format = %(message)s"
    (root / "airflow.cfg").write_text(text.replace("ROOT", str(root)))
    project = Project.from_settings(root, {})
    assert (project.relative(project.dags), project.relative(project.plugins)) == expected
    assert Project.from_settings(root, {"dagtest_dags": "lib"}).dags == root / "lib"


def test_a_project_is_found_by_its_airflow_cfg(root):
    (root / "dags").rmdir()
    (root / ".git").mkdir()
    assert Project.find(root / "lib") is None
    (root / "config").mkdir()
    (root / "config/airflow.cfg").write_text("[core]\ndags_folder = /opt/airflow/pkg/flows")
    assert Project.find(root / "lib").dags == root / "pkg/flows"


def test_a_deployments_python_path_is_matched_to_the_project(root):
    entries = f"/opt/airflow:/opt/airflow/dags:/app/lib:pkg:/code/plugins:/no/such:$PYTHONPATH:{root.parent}"
    settings = {"dagtest_env": f"PYTHONPATH={entries}", "dagtest_dags": "pkg/flows", "dagtest_paths": "/code = pkg"}
    project = Project.from_settings(root, settings)
    expected = [".", "pkg/flows", "lib", "pkg", "pkg/plugins", str(root.parent)]
    assert [*map(project.relative, project.deployed_python_path)] == expected
    assert set(project.deployed_python_path) <= set(project.import_roots)


def test_the_lines_of_dagtest_paths(root):
    project = Project.from_settings(root, {"dagtest_paths": ["/opt/airflow = .", "/data/"]})
    assert project.paths == {Path("/opt/airflow"): root, Path("/data"): None}
    for line in ("data", "/", "/data =", "= ."):
        with pytest.raises(DagtestError, match="dagtest_paths takes lines such as"):
            Project.from_settings(root, {"dagtest_paths": line})
