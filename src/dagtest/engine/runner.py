"""One run from start to end: the clock, the guard, the scheduler and the results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from dagtest.engine import entry
from dagtest.engine.binding import settle_collector
from dagtest.engine.options import Options
from dagtest.engine.outcome import results_of
from dagtest.engine.scheduler import Scheduler
from dagtest.engine.script import Script, split_by_dag
from dagtest.engine.timetable import FIXED_DAY, as_moment, slot_for
from dagtest.engine.workers import Workers
from dagtest.errors import DagtestError, RunFailed, Unsound
from dagtest.recording.library import Tape
from dagtest.results import Request, Run
from dagtest.sandbox.clock import Clock
from dagtest.sandbox.fibers import Hub
from dagtest.sandbox.traffic import Caller, Traffic
from dagtest.sandbox.values import fixture_pools
from dagtest.sandbox.waits import Waits

if TYPE_CHECKING:
    from dagtest.engine.harness import Harness


@dataclass
class Runner:
    harness: "Harness"
    options: Options
    tape: Tape
    requests: list[Request]
    """Those made outside any task, such as at parse time."""
    only: str | None = None
    plain: Mapping[str, Any] | None = None
    """The arguments of a test's own call of `dag.test()`."""
    _workers: Workers | None = None

    def run(self, dag: Any) -> tuple[Run, Any]:
        """Gives the result and Airflow's DagRun. Timetables and XCom backends are DAG code too, so all is guarded."""
        harness, scrub = self.harness, self.harness.scrubber.text
        hosts = harness.project.allow_hosts
        try:
            with Traffic(self.tape, scrubber=harness.scrubber, allow_hosts=hosts, caller=self._caller) as traffic:
                result, dag_run = self._play(dag)
        except DagtestError as error:
            # What the guard has stopped is the likelier cause of a run that cannot move.
            kind = Unsound if traffic.violations else type(error)
            raise kind("\n\n".join([*traffic.violations, scrub(str(error))])) from None
        result.requests[:0], result.unused_replies = self.requests, self.tape.unused()
        harness.runs.append(result)
        if traffic.violations:
            raise Unsound("\n\n".join([*traffic.violations, *filter(None, [result.unused_note])]))
        if self._workers and self._workers.callback_errors:
            raise RunFailed(scrub(str(self._workers.callback_errors[0])))
        return result, dag_run

    def _play(self, dag: Any) -> tuple[Run, Any]:
        harness, options, catalog = self.harness, self.options, self.harness.catalog
        now = None if options.now is None else as_moment(options.now, "now")
        # A scheduler parses the file before the run, and a worker during it. Neither does so on the day of the test.
        parse_again = isinstance(dag, str) and not self.tape.live
        dag = harness.loader.find(dag) if isinstance(dag, str) else dag
        if parse_again:
            dag = harness.loader.as_of(dag, as_moment(options.logical_date or now or FIXED_DAY, "logical_date"))
        scripts = _scripts(harness, dag, options, self.only)
        slot = slot_for(dag, options.logical_date, manual=options.manual, now=now)
        start = now or self.tape.recorded_at or slot.run_after
        catalog.add(dag)
        if parse_again:
            catalog.dags[dag.dag_id] = harness.loader.as_of(dag, start)
        hub = Hub(Clock(None if self.tape.live else start))
        self._workers = workers = Workers(hub, harness.modules, harness.lookups, catalog, echo=self.plain is not None)
        scheduler = Scheduler(catalog, workers, scripts, fixture_pools(harness.project), self.tape.also)
        parse_time = patch.object(harness.modules, "moment", start if parse_again else None)
        with parse_time, hub.clock.running(), Waits(hub).diverted(), workers.ready(scheduler.airflow):
            settle_collector()
            # Two runs that trigger one DAG must not do so in the same microsecond, which would be its date.
            hub.clock.advance_to(len(harness.runs) * 1e-5)
            arguments = {"run_conf": _as_json(options.conf), **(self.plain or {})}
            dag_run = entry.run_dag_test(dag, slot, hub.clock.now(), scripts[""], scheduler, catalog, arguments)
        runs = [*scheduler.board.runs.values()]
        return results_of(runs, harness.project, harness.scrubber.text, workers.airflow.read_xcoms), dag_run

    def _caller(self) -> Caller:
        if job := self._workers and self._workers.job:
            return Caller(job.name, job.instance.task_id if job.instance else None, job.requests)
        return Caller("code outside the DAG's tasks", None, self.requests)


def _scripts(harness: "Harness", dag: Any, options: Options, only: str | None) -> dict[str, Script]:
    stubs, fail = split_by_dag(options.stubs), split_by_dag(options.fail)
    scripts = {"": Script.for_dag(dag, stubs.pop("", {}), fail.pop("", {}), only)}
    for dag_id in stubs.keys() | fail.keys():
        triggered = harness.catalog.dags.get(dag_id) or harness.loader.find(dag_id)
        scripts[dag_id] = Script.for_dag(triggered, stubs.get(dag_id, {}), fail.get(dag_id, {}))
    return scripts


def _as_json(conf: Mapping[str, Any] | None) -> Any:
    try:
        return json.loads(json.dumps(dict(conf or {})))
    except (TypeError, ValueError) as error:
        raise DagtestError(f"conf reaches a real run as JSON, and this one cannot: {error}") from None
