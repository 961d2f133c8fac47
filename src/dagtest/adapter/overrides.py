"""What a test has decided for some tasks: `stubs`, `fail`, and the one task of `run_task`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from dagtest.adapter.choices import AfterWork, ByInstance, Choices
from dagtest.adapter.names import is_a, moved, moved_target
from dagtest.adapter.structure import BRANCHES, SHORT_CIRCUITS, argument_sources, expansion_sources, is_mapped_operator
from dagtest.errors import DagtestError, did_you_mean
from dagtest.patching import mends
from dagtest.results import TaskRun


class EmptyStub(DagtestError):
    pass


@dataclass
class Overrides:
    """For one DAG, by task id."""

    stubs: dict[str, ByInstance] = field(default_factory=dict)
    fail: dict[str, ByInstance] = field(default_factory=dict)
    only: str | None = None
    idle: str | None = None  # The task whose work a mutant leaves out.

    @classmethod
    def for_dag(cls, dag: Any, stubs: Choices, fail: Choices, is_own: bool, only: str | None) -> Self:
        overrides = cls(stubs.for_dag(dag, is_own=is_own), fail.for_dag(dag, is_own=is_own), only)
        if only is not None:
            overrides._narrow_to(dag, only, any(each.tasks == only for each in stubs.entries))
        return overrides

    def apply(self, task: Any, result: TaskRun, context: Any, *, may_feed: bool) -> None:
        """Change this try's copy of `task` to do what the test has decided, and note what that is.

        `may_feed` says whether any task of the DAG expands over a result.
        """
        error, stubs = self._planned_error(result), self.stubs.get(task.task_id, {})
        if error is not None and not isinstance(error, AfterWork):
            _replace_execute.apply(partial(_raise, error), to=task)
        elif result.map_index in stubs or None in stubs:
            result.stubbed, value = True, stubs.get(result.map_index, stubs.get(None))
            self._stub(task, partial(_result_of_stub, task, value, context, may_feed and result.map_index < 0))
        else:
            result.ran = True
            if task.task_id == self.idle:
                _replace_execute.apply(lambda _: None, to=task)

    def after_work(self, result: TaskRun) -> None:
        if isinstance(planned := self._planned_error(result), AfterWork):
            _raise(planned.error, None)

    def _planned_error(self, result: TaskRun) -> Any:
        planned = self.fail.get(result.task_id, {})
        errors = planned.get(result.map_index, planned.get(None))
        if isinstance(errors, list | tuple):
            return errors[result.tries - 1] if result.tries <= len(errors) else None
        return errors

    def _stub(self, task: Any, value: Callable[[], Any]) -> None:
        if self.only_feeds(task.task_id) or not is_a(task, *SHORT_CIRCUITS, *BRANCHES):
            _replace_execute.apply(lambda _: value(), to=task)
        elif is_a(task, *SHORT_CIRCUITS):
            _STUB_DECISION.apply(value, to=task)
            _NO_ARGUMENTS.apply(dict, to=task)
        elif hasattr(task, "do_branch"):
            _replace_execute.apply(lambda context: task.do_branch(context, value()), to=task)
        else:
            _replace_execute.apply(lambda context: task.skip_all_except(context["ti"], value()), to=task)

    def only_feeds(self, task_id: str) -> bool:
        """Whether the task is there only to hand its stub to the one task that runs."""
        return self.only not in (None, task_id)

    def operator_for(self, task: Any) -> Any:
        """One that only feeds gets a copy with nothing to render, since the results that it takes do not exist."""
        if self.only_feeds(task.task_id) and not is_mapped_operator(task):
            task = copy.copy(task)
            vars(task).update(template_fields=(), outlets=[])
        if task.task_id in self.stubs and not is_mapped_operator(task):
            # An operator may do its work before `execute`, as SubDagOperator does.
            for name in ("pre_execute", "post_execute"):
                if getattr(type(task), name) is not (plain := getattr(moved("BaseOperator"), name)):
                    task = copy.copy(task)
                    vars(task)[name] = plain.__get__(task)
        return task

    def prepare(self, scheduler_dag: Any) -> None:
        """Make the scheduler send each overridden task to a worker, and under `run_task` whatever lies upstream."""
        for task_id in {
            *self.stubs,
            *self.fail,
            *filter(None, [self.only]),
            *{self.idle} & scheduler_dag.task_dict.keys(),
        }:
            task = scheduler_dag.task_dict[task_id]
            changes: dict[str, Any] = {}
            if task_id in self.stubs or task_id in self.fail or task_id == self.idle:
                changes |= {"_is_empty": False, "start_from_trigger": False, "start_trigger_args": None}
            if self.only:
                changes |= {"trigger_rule": "all_done", "depends_on_past": False, "wait_for_downstream": False}
            for name, value in changes.items():
                if isinstance(getattr(type(task), name, None), property) and is_mapped_operator(task):
                    task.partial_kwargs[name] = value
                elif hasattr(task, name):
                    setattr(task, name, value)
        if self.only:  # The tasks between it and the stubs are passed over, so it must wait for the stubs itself.
            only = scheduler_dag.task_dict[self.only]
            for task_id in self.stubs.keys() - {self.only}:
                only.upstream_task_ids.add(task_id)
                scheduler_dag.task_dict[task_id].downstream_task_ids.add(self.only)

    def _narrow_to(self, dag: Any, only: str, is_stubbed_by_name: bool) -> None:
        if only not in dag.task_dict:
            raise DagtestError(f"DAG {dag.dag_id!r} has no task {only!r}. {did_you_mean(only, dag.task_dict)}")
        if not is_stubbed_by_name:
            self.stubs.pop(only, None)
        for task_id in self.stubs.keys() & dag.task_dict[only].get_flat_relative_ids(upstream=False):
            del self.stubs[task_id]
        for task_id in list(self.stubs):
            self._expand_for(dag.task_dict[task_id])
        needed = {(only, source) for source in argument_sources(dag.task_dict[only])}
        for each in (only, *self.stubs):
            needed |= {(each, source.task_id) for source in expansion_sources(dag.task_dict[each])}
        for user, source in sorted(needed):
            if source not in self.stubs:
                fix = f"Give it: stubs={{{source!r}: ...}}."
                raise DagtestError(f"Task {user!r} takes the result of {source!r}, which does not run here. {fix}")

    def _expand_for(self, task: Any) -> None:
        """With nothing to expand over, a mapped task's stub is the list of its results. Make that many instances."""
        results = self.stubs[task.task_id].get(None)
        sources = [source for source in expansion_sources(task) if source.task_id not in self.stubs]
        if sources and isinstance(results, list):
            self.stubs[task.task_id] = dict(enumerate(results))
            for source, count in zip(sources, [len(results)] + [1] * len(sources), strict=False):
                self.stubs[source.task_id] = {None: [{}] * count}
                self._expand_for(source)


@mends(moved_target("BaseOperator.execute"))
def _replace_execute(function: Callable[[Any], Any], _: Any, context: Any, **__: Any) -> Any:
    """A stub or a planned failure runs in its place."""
    return function(context)


def _gives(value: Callable[[], Any], *_: Any) -> Any:
    """A stub steers a short circuit."""
    return value()


_STUB_DECISION = mends(moved_target("ShortCircuitOperator.execute_callable"))(_gives)
_NO_ARGUMENTS = mends(moved_target("ShortCircuitOperator.determine_kwargs"))(_gives)


def _result_of_stub(task: Any, value: Any, context: Any, may_feed: bool) -> Any:
    output = value(context) if callable(value) else value
    if output is None and may_feed:
        # Airflow's own error would blame the DAG.
        for user in (each for each in task.dag.tasks if task.task_id in (s.task_id for s in expansion_sources(each))):
            raise EmptyStub(
                f"The stub of {task.task_id!r} gives None, and {user.task_id!r} expands over that, so it needs a "
                f"list: stubs={{{task.task_id!r}: [...]}}."
            )
    return output


def _raise(error: Any, context: Any) -> None:
    raise error if isinstance(error, type) else error.with_traceback(None)
