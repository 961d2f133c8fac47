"""Finds what is wrong with DAG files, with no tests and without running a task."""

from pathlib import Path
from typing import Any

from dagtest.checks.findings import CheckResult, FileResult, Finding
from dagtest.checks.folder import check_project

__all__ = ["CheckResult", "FileResult", "Finding", "check_project", "test_dag_file"]


def test_dag_file(dagtest_file: Path, dagtest_findings: dict[Path, list[Finding]], request: Any) -> None:
    """Imported into a test module, this is `dagtest check` with a test for each DAG file."""
    import pytest

    if findings := dagtest_findings[dagtest_file]:
        annotations = (finding.annotation(request.config.rootpath) for finding in findings)
        request.node.user_properties += [("dagtest_annotation", line) for line in annotations]
        pytest.fail("\n".join(map(str, findings)), pytrace=False)
