"""Finds what is wrong with DAG files, with no tests and without running a task."""

from collections.abc import Callable

from dagtest.checks.findings import CheckResult, FileResult, Finding
from dagtest.checks.folder import check_project

__all__ = ["CheckResult", "FileResult", "Finding", "check_project", "test_dag_file", "test_dag_structure"]


def test_dag_file(dagtest_findings: list[Finding]) -> None:
    """Imported into a test module, this is `dagtest check` with a test for each DAG file."""
    import pytest

    if dagtest_findings:
        pytest.fail("\n".join(map(str, dagtest_findings)), pytrace=False)


def test_dag_structure(dagtest_changes: Callable[[], list[str]]) -> None:
    """Imported into a test module, this compares each DAG with its file in the `snapshots` folder beside it."""
    import pytest

    if changes := dagtest_changes():
        pytest.fail("\n".join([*changes, "If that is meant, run `pytest --dagtest-update`."]), pytrace=False)
