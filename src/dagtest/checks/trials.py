"""Finds the stubs with which each DAG runs green, by running it in a worker process and stubbing what fails."""

import faulthandler
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dagtest.adapter import templates
from dagtest.adapter.checking import neutral_result
from dagtest.adapter.lookups import Lookup
from dagtest.adapter.names import is_a
from dagtest.adapter.structure import ways_out
from dagtest.checks.findings import MADE_UP
from dagtest.checks.importing import environment
from dagtest.checks.placeholders import Placeholders
from dagtest.checks.processes import Progress, job_and_sender, replies, started
from dagtest.checks.waivers import excuse_plugins
from dagtest.errors import DagtestError, RunFailed
from dagtest.imports import closure
from dagtest.patching import swapped
from dagtest.project import Project
from dagtest.sandbox.environment import laid_over
from dagtest.sandbox.writable import Change, Writable
from dagtest.session.options import Options
from dagtest.session.session import Session
from dagtest.simulation import stalls

_SECONDS_FOR_A_RUN, _MOST_WAITS, _MOST_RUNS = 60, 200, 25
_NEVER_RUN = {
    ("KubernetesPodOperator", "DockerOperator"): "It starts a pod or a container.",
    ("ExternalTaskSensor", "SubDagOperator", "TriggerDagRunOperator"): "It starts or waits for another DAG.",
}
_OWN_CODE = ("PythonOperator", "BashOperator", "BaseSQLOperator")  # Where one task's failure says nothing of another's.


@dataclass
class Trial:
    dag_id: str
    tasks: int = 0
    ran: int = 0
    stubs: dict[str, tuple[Any, str]] = field(default_factory=dict)  # Each task's result, and the reason.
    learned: dict[Lookup, Any] = field(default_factory=dict)  # Placeholders for what its tasks looked up.
    failure: str = ""  # Why it does not run green, if it does not.


def try_dags(project: Project, dag_ids: list[str], progress: Progress) -> list[Trial]:
    trials: list[Trial] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log:
        while rest := dag_ids[len(trials) :]:
            with started("trials", 0, scratch, log) as worker:
                for trial in replies(worker, (project, rest)):
                    trials.append(trial)
                    progress(len(trials), len(dag_ids))
                with suppress(subprocess.TimeoutExpired):
                    worker.wait(10)  # It stops its stand-ins.
            failure = f"A run crashes Python, or takes over {_SECONDS_FOR_A_RUN} s."
            trials += [Trial(dag_id, failure=failure) for dag_id in dag_ids[len(trials) :][:1]]
    return trials


def _try(session: Session, trial: Trial) -> None:
    dag, greens = session.load_dag(trial.dag_id), 0
    trial.tasks = len(dag.tasks)

    def stub(task: Any, reason: str) -> None:
        reason = " ".join(re.sub(r"[\0-\x1f\ud800-\udfff]", " ", session.scrubber.text(reason)).split())
        reason = reason.replace(f"{session.project.root}/", "")
        trial.stubs.setdefault(task.task_id, (neutral_result(task, MADE_UP), reason))

    for task in dag.tasks:
        for reason in (reason for kinds, reason in _NEVER_RUN.items() if is_a(task, *kinds)):
            stub(task, reason)
        text = templates.work_as_text(task)
        if re.search(r"\b(random|randint|choice)\b", text) and (ways_out(task) or "raise" in text):
            stub(task, "How it ends is left to chance.")
    for number in range(_MOST_RUNS + 5):
        faults, missing = _run(session, trial)
        if (greens := 0 if trial.failure else greens + 1) == 2:  # The second shows that the first left nothing behind.
            return
        before = trial.stubs.copy()
        for each in missing:
            asked = Placeholders(closure(Path(dag.fileloc), session.project.import_roots))
            kind = session.sandbox.lookups.wanted_types.get(key := each.key, "")
            trial.learned[each] = asked.variable(key) if each.kind == "variable" else asked.connection(key, kind)
        for task_id, reason in () if missing else faults.items():
            task, earlier = dag.task_dict[task_id], trial.stubs.copy()
            # Templates render even for a stub, and may take a key from a stub upstream.
            for key in re.findall(r"^UndefinedError: '(?:None|dict object)' has no attribute '(\w+)'", reason):
                for name in task.get_flat_relative_ids(upstream=True) & before.keys():
                    if not isinstance((old := trial.stubs[name])[0], list | bool):
                        trial.stubs[name] = (old[0] or {}) | {key: MADE_UP}, old[1]
            if trial.stubs == earlier:
                stub(task, reason)
            if not is_a(task, *_OWN_CODE) and "was stopped" in reason:
                for other in (each for each in dag.tasks if each.operator_name == task.operator_name):
                    stub(other, f"As for {task_id}: {reason}")
            for other in task.get_flat_relatives(upstream=False) if number >= _MOST_RUNS else ():
                stub(other, f"It was not tried. It comes after {task_id}.")
        if trial.failure and not missing and trial.stubs == before:
            return


def _run(session: Session, trial: Trial) -> tuple[dict[str, str], list[Lookup]]:
    """Why each task failed, and what they asked for and did not get."""
    faulthandler.dump_traceback_later(_SECONDS_FOR_A_RUN, exit=True, file=2)
    stubs, said = {name: value for name, (value, _) in trial.stubs.items()}, ""
    try:
        with session.test(), laid_over(environment(trial.learned)):
            session.run_dag(trial.dag_id, Options(stubs=stubs, follow=False, check=False))
    except (DagtestError, RunFailed) as error:
        said = str(error)
    tasks = [task for run in session.runs[:1] for task in run.tasks.values()]
    trial.ran = sum((not task.stubbed and task.state == "success") or task.ran for task in tasks)
    is_late = any("dagrun_timeout" in run.reason for run in session.runs)  # That skips a task that waits to retry.
    failed = [task for task in tasks if task.state == "failed" or (is_late and task.ran and task.state == "skipped")]
    last = {task.task_id: task.error or next((each.error for each in task.attempts), None) for task in failed}
    faults = {name: f"{type(error).__name__}: {error}" if error else "It does not end." for name, error in last.items()}
    errors = " ".join([*faults.values(), said]).lower()
    unset = [each for each, value in session.asked.items() if value is None and re.fullmatch(r"[\w.-]+", each.key)]
    missing = [each for each in unset if re.search(rf"{each.kind[:4]}.*\b{re.escape(each.key.lower())}\b", errors)]
    # The guard's own words say more than the error that a library makes of them, and a task may hide that error.
    stopped = re.findall(rf"task '([^'\[]+)[^']*' of DAG '{re.escape(trial.dag_id)}':? (.*(?:\n  [A-Z]+ .*)?)", said)
    faults |= {task_id: what for task_id, what in reversed(stopped) if task_id not in stubs}
    reasons = [*faults.values(), said, *(run.reason or "It fails." for run in session.runs if run.failed)]
    trial.failure = next(filter(None, reasons), "")
    return faults, [each for each in missing if each not in trial.learned]


def main() -> None:
    (project, dag_ids), send = job_and_sender()
    session, refused, made = Session(project), Writable.refused, set[Path]()
    folders = {project.root, *(point for point, here in project.paths.items() if here)}

    def keeps_the_project(writable: Writable, change: Change, pid: int | str = "self") -> Path | None:
        """A task may add files to the project, and change none that was there."""
        path = Path(os.path.realpath(change.path))
        if not os.path.lexists(change.path):
            made.add(path)
        is_old = (
            change.verb != "create"
            and made.isdisjoint(above := [path, *path.parents])
            and "__pycache__" not in path.parts
        )
        if is_old and (not folders.isdisjoint(above) or project.root.is_relative_to(path)):
            return path
        return refused(writable, change, pid)

    excuse_plugins(project)
    few_waits = swapped(stalls, OPEN_ENDED_WAITS=_MOST_WAITS, BOUNDED_WAITS=_MOST_WAITS)
    with swapped(Writable, refused=keeps_the_project), few_waits:
        for trial in map(Trial, dag_ids):
            try:
                _try(session, trial)
            except Exception as error:
                trial.failure = session.scrubber.text(str(error)) or repr(error)
            send(trial)


if __name__ == "__main__":
    from dagtest.checks import trials  # Under this name, the parent can unpickle a Trial.

    trials.main()
