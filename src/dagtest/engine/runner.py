"""One run from start to end: the clock, the guard, the scheduler and the results."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from dagtest.engine import entry
from dagtest.engine.binding import settle_collector
from dagtest.engine.options import Options
from dagtest.engine.outcome import results_of
from dagtest.engine.scheduler import Scheduler
from dagtest.engine.script import Script, split_by_dag
from dagtest.engine.timetable import FIXED_DAY, as_moment, slot_for
from dagtest.engine.workers import Workers
from dagtest.errors import DagtestError, Unsound
from dagtest.recording.library import Tape
from dagtest.results import Request, Run
from dagtest.sandbox.clock import Clock
from dagtest.sandbox.fibers import Hub
from dagtest.sandbox.traffic import Caller, Traffic
from dagtest.sandbox.values import fixture_pools
from dagtest.sandbox.waits import Waits

if TYPE_CHECKING:
    from dagtest.engine.harness import Harness


def run(
    harness: "Harness",
    dag: Any,
    options: Options,
    tape: Tape,
    parse_requests: list[Request],
    *,
    only: str | None = None,
    plain: Mapping[str, Any] | None = None,
) -> tuple[Run, Any]:
    """Gives the result and Airflow's DagRun. `plain` holds the arguments of a test's own call of `dag.test()`."""
    project, database, catalog = harness.project, harness.database, harness.catalog
    now = None if options.now is None else as_moment(options.now, "now")
    from_file = isinstance(dag, str)
    dag = harness.loader.find(dag) if from_file else dag
    # A scheduler parses the file before the run, and a worker during it. Neither does so on the day of the test.
    parse_again = from_file and not tape.live
    if parse_again:
        dag = harness.loader.as_of(dag, as_moment(options.logical_date or now or FIXED_DAY, "logical_date"))
    scripts = _scripts(harness, dag, options, only)
    slot = slot_for(dag, options.logical_date, manual=options.manual, now=now)
    start = now or tape.recorded_at or slot.run_after
    hub = Hub(Clock(None if tape.live else datetime.fromtimestamp(start.timestamp(), UTC)))
    workers = Workers(hub, harness.modules, harness.lookups, catalog, echo=plain is not None)
    catalog.add(dag)
    if parse_again:
        catalog.dags[dag.dag_id] = harness.loader.as_of(dag, start)
    scheduler = Scheduler(database, catalog, workers, scripts, fixture_pools(project), tape.also)

    settle_collector()

    def caller() -> Caller:
        if job := workers.job:
            return Caller(job.name, job.instance.task_id if job.instance else None, job.requests)
        return Caller(f"DAG {dag.dag_id!r}", None, parse_requests)

    traffic = Traffic(tape, scrubber=harness.scrubber, allow_hosts=project.allow_hosts, caller=caller)
    try:
        with ExitStack() as stack:
            for scope in (traffic, hub.clock.running(), Waits(hub).diverted(), workers.ready(scheduler.airflow)):
                stack.enter_context(scope)
            # Two runs that trigger one DAG must not do so in the same microsecond, which would be its date.
            hub.clock.advance_to(len(harness.runs) * 1e-5)
            arguments = {"run_conf": _as_json(options.conf), **(plain or {})}
            dag_run = entry.run_dag_test(dag, slot, hub.clock.now(), scripts[""], scheduler, catalog, arguments)
    except DagtestError as error:
        # What a guard has stopped is the likelier cause of a run that cannot move.
        kind = Unsound if traffic.violations else type(error)
        raise kind("\n\n".join([*traffic.violations, harness.scrubber.text(str(error))])) from None
    result = results_of([*scheduler.board.runs.values()], project, harness.scrubber.text, workers.airflow.read_xcoms)
    result.requests[:0], result.unused_replies = parse_requests, tape.unused()
    harness.runs.append(result)
    if traffic.violations:
        raise Unsound("\n\n".join([*traffic.violations, *filter(None, [result.unused_note])]))
    for failure in workers.callback_errors:
        raise type(failure)(harness.scrubber.text(str(failure)))
    return result, dag_run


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
