"""What `dagtest.checks.test_dag_file` needs."""

import os
from pathlib import Path
from typing import Any

import pytest

from dagtest.session.session import Session


class FileTests:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._found: dict[Path, list[Any]] = {}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "dagtest_file" in metafunc.fixturenames:
            from dagtest.checks.discovery import files_to_check

            project = self._session.project
            if not (paths := files_to_check(self._session)):
                pytest.fail(f"There is no DAG file in {project.dags}.", pytrace=False)
            metafunc.parametrize("dagtest_file", paths, ids=project.relative)

    @pytest.fixture
    def dagtest_findings(self, dagtest_file: Path, request: pytest.FixtureRequest) -> list[Any]:
        """What `dagtest check` finds in this test's file. The whole folder is checked once, for the first such test."""
        from dagtest.checks import check_project

        project = self._session.project
        self._found = self._found or {project.root / file.file: file.findings for file in check_project(project).files}
        findings = self._found.get(dagtest_file, [])  # Only pytest's own path may have made a helper look doubtful.
        request.node.user_properties += [("dagtest_annotation", each.annotation(project.root)) for each in findings]
        return findings

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for report in terminalreporter.stats.get("failed", []) if os.environ.get("GITHUB_ACTIONS") == "true" else []:
            for name, line in getattr(report, "user_properties", []):
                if name == "dagtest_annotation":
                    terminalreporter.line(line)
