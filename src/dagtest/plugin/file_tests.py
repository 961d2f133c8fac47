"""What the tests in `dagtest.checks` need."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from dagtest.errors import UnknownDag
from dagtest.session.session import Session


class FileTests:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._checked = functools.cache(self._check)

    def _check(self) -> dict[Path, Any]:
        from dagtest.checks import check_project

        return {self._session.project.root / file.file: file for file in check_project(self._session.project).files}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "dagtest_file" in metafunc.fixturenames:
            from dagtest.checks.discovery import files_to_check

            project = self._session.project
            if not (paths := files_to_check(self._session)):
                pytest.fail(f"There is no DAG file in {project.dags}.", pytrace=False)
            metafunc.parametrize("dagtest_file", paths, ids=project.relative)
        if "dagtest_dag_id" in metafunc.fixturenames:
            ids = {path.stem for path in metafunc.definition.path.parent.glob("snapshots/*.yaml")}
            if metafunc.config.option.dagtest_update:
                ids.update(*(file.snapshots for file in self._checked().values()))
            metafunc.parametrize("dagtest_dag_id", sorted(ids))

    @pytest.fixture
    def dagtest_findings(self, dagtest_file: Path, request: pytest.FixtureRequest) -> list[Any]:
        """What `dagtest check` finds in this test's file. The whole folder is checked once, for the first such test."""
        file, root = self._checked().get(dagtest_file), self._session.project.root
        findings = file.findings if file else []  # Only pytest's own path may have made a helper look doubtful.
        request.node.user_properties += [("dagtest_annotation", each.annotation(root)) for each in findings]
        return findings

    @pytest.fixture
    def dagtest_changes(self, dagtest_dag_id: str, load_dag: Any, request: Any) -> Callable[[], list[str]]:
        """Tells how this test's DAG differs from its snapshot. With --dagtest-update, it renews that instead."""
        from dagtest.adapter.snapshot import snapshot
        from dagtest.checks import snapshots

        path, renews = (
            request.path.parent / "snapshots" / f"{dagtest_dag_id}.yaml",
            request.config.option.dagtest_update,
        )

        def changes() -> list[str]:
            try:
                structure = snapshot(load_dag(dagtest_dag_id))
            except UnknownDag as error:
                if not renews:
                    return [str(error)]
                path.unlink()
                return []
            if renews:
                path.parent.mkdir(exist_ok=True)
                path.write_text(snapshots.text_of(structure), encoding="utf-8")
            return snapshots.changes(path, structure)

        return changes

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for report in terminalreporter.stats.get("failed", []) if os.environ.get("GITHUB_ACTIONS") == "true" else []:
            for name, line in getattr(report, "user_properties", []):
                if name == "dagtest_annotation":
                    terminalreporter.line(line)
