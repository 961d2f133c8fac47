"""Asks Airflow which tasks are ready, but only about those whose answer can have changed."""

from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from airflow.utils.session import create_session

from dagtest.adapter.database import stored_time
from dagtest.adapter.names import moved_target
from dagtest.adapter.rows import load_dag_run, load_tis
from dagtest.adapter.schema import XCOMS
from dagtest.adapter.structure import is_mapped_operator
from dagtest.adapter.tracked import FINISHED, TrackedRun, TrackedTask
from dagtest.adapter.waiting import Waiting
from dagtest.patching import Patch, Target, skips
from dagtest.versions import UNTESTED, since

_WAITING = (None, "up_for_retry", "up_for_reschedule")
# One success alone never settles these: they wait until everything upstream has finished.
_PATIENT_RULES = ("all_success", "all_done", "none_failed", "none_failed_min_one_success", "none_skipped")
_READY: Target = {(2,): "airflow.models.dagrun:DagRun._get_ready_tis", UNTESTED: None}
_ASK_ABOUT_A_FEW = Patch(_READY, "It is called on a few tasks, in place of a pass over the run.", is_shortcut=True)
_SCHEDULE: Target = {(2,): "airflow.models.dagrun:DagRun.schedule_tis", UNTESTED: None}
_PLAINLY_READY = Patch(_SCHEDULE, "After nothing but successes, a plain task that is due is ready.", is_shortcut=True)
_USUAL_DEPS = {"NotInRetryPeriodDep", "PrevDagrunDep", "TriggerRuleDep", "NotPreviouslySkippedDep"}
_USUAL_DEPS |= {"MappedTaskUpstreamDep", "ReadyToRescheduleDep"}
_SKIPS = f"{XCOMS} WHERE key = 'skipmixin_key'"
_SETUPS = moved_target("SerializedBaseOperator.get_upstreams_only_setups")
_NO_SETUPS = skips(_SETUPS, "It walks all that lies above each task, and most DAGs have none.", (), is_shortcut=True)


class Readiness(Waiting):
    def __init__(self) -> None:
        self._candidates: defaultdict[TrackedRun, dict[TrackedTask, None]] = defaultdict(dict)
        self._affected: defaultdict[TrackedRun, dict[str, bool]] = defaultdict(dict)
        """By task id: whether it may be settled although tasks above it are unfinished."""
        self._paused: set[str] = set()
        self._need_their_past: defaultdict[str, dict[TrackedRun, list[str]]] = defaultdict(dict)
        """By DAG, the running runs that have tasks with depends_on_past, and those tasks."""
        self._asks_about_a_few = _ASK_ABOUT_A_FEW.is_open
        self._knows_plain_cases = _PLAINLY_READY.is_open

    def has_tasks_to_consider(self) -> bool:
        return bool(self._candidates or self._affected)

    def consider(self, task: TrackedTask) -> None:
        self._candidates[task.run][task] = None

    def _consider_run(self, run: TrackedRun) -> None:
        self._need_their_past[run.dag_id].pop(run, None)
        for operator in run.scheduler_dag.tasks if run.state == "running" else ():
            self._affected[run][operator.task_id] = False
            if operator.depends_on_past:
                self._need_their_past[run.dag_id].setdefault(run, []).append(operator.task_id)
            if (
                not run.setups
                and not is_mapped_operator(operator)
                and "get_upstreams_only_setups" not in vars(operator)
            ):
                _NO_SETUPS.apply(to=operator)

    def _consider_below(self, task: TrackedTask) -> None:
        done, affected = task.serialized, self._affected[task.run]
        for task_id in done.get_flat_relative_ids(upstream=False) if done.is_setup else done.downstream_task_ids:
            affected[task_id] = affected.get(task_id, False) or task.state != "success"
            for group in task.run.scheduler_dag.task_dict[task_id].iter_mapped_task_groups():
                affected |= {member.task_id: True for member in group.iter_tasks()}
        # A task looks only at the run before its own.
        date, runs = task.run.result.logical_date, self._need_their_past[task.run.dag_id]
        later = [run for run in runs if date and (run.result.logical_date or date) > date]
        for run in sorted(later, key=lambda run: run.result.logical_date or run.due):
            self._affected[run] |= dict.fromkeys(runs[run], True)
            if run.result.run_type != "manual":  # With catchup, the later ones look past a manual run.
                break

    def schedule_ready_tasks(self) -> list[tuple[TrackedTask, datetime]]:
        for run, affected in self._affected.items():
            for task_id, urgent in affected.items():
                if urgent or not _must_wait(run, run.scheduler_dag.task_dict[task_id]):
                    self._candidates[run] |= dict.fromkeys(run.tasks[task_id].values())
        candidates, self._candidates, self._affected = self._candidates, defaultdict(dict), defaultdict(dict)
        retries = []
        for run, tasks in candidates.items():
            waiting = [each for each in tasks if each.state in _WAITING and not each.has_worker]
            if run.state == "running" and waiting and run.dag_id not in self._paused:
                waiting.sort(key=lambda each: (each.task_id, each.result.map_index))
                if waiting := [each for each in waiting if not self._schedule_if_plain(each)]:
                    with create_session() as session:
                        retries += self._decide_for(run, waiting, session)
        return retries

    def _schedule_if_plain(self, task: TrackedTask) -> bool:
        now = datetime.now(UTC)
        if task.state == "up_for_reschedule":
            is_due = (self.end_of_wait(task) or now) <= now
        else:
            is_due = not task.state and not task.result.tries
        if not (self._knows_plain_cases and is_due and _follows_successes(task)) or self._has(_SKIPS):
            return False
        changes = "state = 'scheduled', try_number = max(try_number, 1)" + ", scheduled_dttm = :now" * since(3)
        self._ask(f"UPDATE task_instance SET {changes} WHERE rowid = :row", {"row": task.row, "now": stored_time(now)})
        return True

    def _decide_for(self, run: TrackedRun, waiting: list[TrackedTask], session: Any) -> list[tuple[TrackedTask, Any]]:
        if self._asks_about_a_few:
            above = run.setups.union(*map(_judges_of, {each.task_id: each.serialized for each in waiting}.values()))
            finished = [each for task_id in above for each in run.tasks[task_id].values() if each.state in FINISHED]
            tis = load_tis([*waiting, *(each for each in finished if each.finished_ti is None)], session)
            for each in finished:
                each.finished_ti = each.finished_ti or tis[each]
            dag_run, asked = load_dag_run(run, session), [tis[each] for each in waiting]
            ready = dag_run._get_ready_tis(asked, [each.finished_ti for each in finished], session=session)[0]
        else:
            dag_run, tis = load_dag_run(run, session), load_tis(waiting, session)
            ready = dag_run.task_instance_scheduling_decisions(session=session).schedulable_tis
        late = [each for each in waiting if each.state == tis[each].state == "up_for_retry" and tis[each] not in ready]
        dag_run.schedule_tis(ready, session=session)
        return [(each, tis[each].next_retry_datetime()) for each in late]


def _must_wait(run: TrackedRun, operator: Any) -> bool:
    return operator.trigger_rule in _PATIENT_RULES and any(run.unfinished[each] for each in operator.upstream_task_ids)


def _follows_successes(task: TrackedTask) -> bool:
    """Whether it is an ordinary task that waits only for those above it, and they have all succeeded."""
    run, operator = task.run, task.serialized
    if run.setups or not task.is_plain or operator.get_needs_expansion():
        return False
    if operator.depends_on_past or operator.inherits_from_empty_operator or operator.start_trigger_args:
        return False
    above = [run.tasks[task_id].values() for task_id in operator.upstream_task_ids]
    return (
        operator.trigger_rule in _PATIENT_RULES
        and all(type(each).__name__ in _USUAL_DEPS for each in operator.deps)
        and all(tasks and all(each.is_plain and each.state == "success" for each in tasks) for tasks in above)
    )


def _judges_of(operator: Any) -> set[str]:
    """The tasks whose states Airflow's dependency rules read when they judge this one."""
    judges = set(operator.upstream_task_ids)
    for group in operator.iter_mapped_task_groups():
        judges |= {each.task_id for each in (*group.iter_tasks(), *group.iter_mapped_dependencies())}
    return judges
