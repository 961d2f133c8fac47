"""What the tests in `dagtest.checks` need."""

import functools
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

    def _check(self) -> Any:
        from dagtest.checks import check_project

        return check_project(self._session.project)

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
                ids.update(*(file.snapshots for file in self._checked().files))
            metafunc.parametrize("dagtest_dag_id", sorted(ids))

    @pytest.fixture
    def dagtest_findings(self, dagtest_file: Path, request: pytest.FixtureRequest) -> list[Any]:
        """What `dagtest check` finds in this test's file. The whole folder is checked once, for the first such test."""
        from dagtest.checks.findings import CheckResult

        result, project = self._checked(), self._session.project
        name = project.relative(dagtest_file)
        findings = CheckResult([file for file in result.files if file.file == name]).findings
        lines = [each.annotation(project.root) for each in result.findings if each.file == name]
        request.node.user_properties += [("dagtest_annotation", line) for line in lines]
        request.node.user_properties += [("dagtest_mended", result.mended.pop()) for _ in range(len(result.mended))]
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
        reports = [*terminalreporter.stats.get("failed", []), *terminalreporter.stats.get("passed", [])]
        told = [pair for each in reports for pair in getattr(each, "user_properties", [])]
        for line in sorted({line for name, line in told if name == "dagtest_mended"}):
            terminalreporter.line(line, green=True)
        if lines := [line for name, line in told if name == "dagtest_annotation"]:
            from dagtest.checks.findings import annotate

            annotate(lines, terminalreporter.line)
