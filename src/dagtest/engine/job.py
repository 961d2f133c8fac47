"""What a fiber is doing, and the ways in which Airflow's calls into DAG code are watched."""

import functools
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dagtest.engine.board import Instance, LiveRun
from dagtest.engine.structure import SHORT_CIRCUITS, ways_out
from dagtest.engine.tracebacks import own_traceback
from dagtest.engine.versions import is_a, moved
from dagtest.errors import RunFailed
from dagtest.results import Request
from dagtest.sandbox.fibers import Hub, Killed


@dataclass(eq=False)
class Job:
    """One try of a task, one trigger, or one round of callbacks. It is its fiber's owner, and one of its scopes."""

    hub: Hub
    run: LiveRun
    instance: Instance | None
    replacements: dict[int, Any]
    """What the test has patched, by the id of the original."""
    callback_errors: list[RunFailed]
    log: list[str] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    ti: Any = None
    """Airflow 2's task instance, as this worker holds it."""
    _contexts: list[Any] = field(default_factory=list)

    def __enter__(self) -> None:
        """`get_current_context` reads a stack that Airflow keeps for the whole process."""
        stack = moved("_CURRENT_CONTEXT")
        self._outer, stack[:] = stack[:], self._contexts

    def __exit__(self, *_: object) -> None:
        stack = moved("_CURRENT_CONTEXT")
        self._contexts, stack[:] = stack[:], self._outer
        self.run.requests += self.requests
        if self.instance:
            self.instance.result.requests += self.requests
        self.requests.clear()

    @property
    def name(self) -> str:
        return self.instance.name if self.instance else f"a callback of DAG {self.run.dag_id!r}"

    @property
    def is_over(self) -> bool:
        return self.hub.fatal is not None or self.hub.current is None or self.hub.current.killed

    @contextmanager
    def dag_code(self) -> Iterator[None]:
        fiber = self.hub.current
        assert fiber
        before, fiber.in_dag_code = fiber.in_dag_code, True
        try:
            yield
        except BaseException as error:
            self.stop_run_if_meant(error)
            raise
        finally:
            fiber.in_dag_code = before

    def stop_run_if_meant(self, error: BaseException | None) -> None:
        """Mends: Airflow takes Ctrl-C, `pytest.fail` and quitting the debugger for ordinary task failures."""
        if error and (isinstance(error, KeyboardInterrupt | BdbQuit) or _is_pytest_outcome(error)):
            self.hub.fatal = error

    def execute(self, task: Any, context: Any, proceed: Callable[[], Any]) -> Any:
        """Run `task`, which is this try's own rendered copy, or do what the test has put in its place."""
        assert self.instance
        result = self.instance.result
        result.rendered = {name: _detached(getattr(task, name, None)) for name in task.template_fields}
        if patched := self.replacements.get(id(getattr(task, "python_callable", None))):
            object.__setattr__(task, "python_callable", patched)
        if not self.run.has_mapping:  # Airflow would look through the whole DAG for a task that expands over this one.
            object.__setattr__(task, "iter_mapped_dependants", lambda: iter(()))
        self.run.script.apply(task, result)
        if ways := ways_out(task):
            self._note_way_out(task, ways)
        with self.dag_code():
            return proceed()

    def watched(self, callbacks: Any, kind: str) -> list[Callable[..., Any]]:
        """Mends: Airflow logs an error in a callback and goes on."""
        if not callbacks or self.is_over or (self.instance and self.run.script.is_stand_in(self.instance.task_id)):
            return []

        def call(callback: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            (self.instance.result if self.instance else self.run).callbacks.append(kind)
            try:
                with self.dag_code():
                    self.replacements.get(id(callback), callback)(*args, **kwargs)
            except Killed:
                raise
            except BaseException as error:
                owner = self.instance.name if self.instance else f"DAG {self.run.dag_id!r}"
                self.callback_errors.append(RunFailed(f"The {kind} of {owner} raised:\n{own_traceback(error)}"))

        return [
            functools.partial(call, each)
            for each in (callbacks if isinstance(callbacks, list | tuple) else [callbacks])
        ]

    def _note_way_out(self, task: Any, ways: list[str]) -> None:
        """Branches and short circuits both end in a method of SkipMixin."""
        assert self.instance
        taken = self.instance.result.ways_taken
        if is_a(task, *SHORT_CIRCUITS):
            decide = task.execute_callable

            def note_decision() -> Any:
                taken[:] = ["continue" if (answer := decide()) else "skip"]
                return answer

            object.__setattr__(task, "execute_callable", note_decision)
        else:
            skip_others = task.skip_all_except

            def note_choice(ti: Any, branch_task_ids: Any) -> Any:
                chosen = [branch_task_ids] if isinstance(branch_task_ids, str) else branch_task_ids
                if hasattr(chosen, "__iter__"):
                    branch_task_ids = chosen = list(chosen)
                    taken[:] = [way for way in ways if way in chosen]
                return skip_others(ti, branch_task_ids)

            object.__setattr__(task, "skip_all_except", note_choice)


def _detached(value: Any) -> Any:
    """A copy that the task cannot change, and that needs no database: a mapped task's results are read lazily."""
    if is_a(value, "LazyXComSequence", "LazyXComSelectSequence"):
        with suppress(Exception):  # If they cannot be read, the task will find that out itself.
            return list(value[:])
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return type(value)(map(_detached, value)) if type(value) in (list, tuple) else value


def _is_pytest_outcome(error: BaseException) -> bool:
    return is_a(error, "OutcomeException", "Exit") and type(error).__module__ in ("builtins", "_pytest.outcomes")
