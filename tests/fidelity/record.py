"""Run the cases on a real Airflow, compare with the committed outcomes, then run them through dagtest.

Run it with the Python of the Airflow version to record. It needs PostgreSQL from the system's packages.
"""

import argparse
import difflib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
from deployment import Deployment

CASES_AT_ONCE = 12
CASE_SECONDS = 480
STUCK_SECONDS = 100
# A DAG callback can wait for the next time that its file is parsed.
QUIET_SECONDS = 55


def play(airflow, case, dag_ids, pressed):
    """Starts the case's runs one after another, and yields while any is under way."""
    deadline = time.monotonic() + (STUCK_SECONDS if "_stuck_" in case else CASE_SECONDS)

    def until_idle():
        unfinished = "select 1 from dag_run where dag_id = any(:ids) and state in ('queued', 'running')"
        due = "select 1 from dag where dag_id = any(:ids) and next_dagrun_create_after < now() and not is_paused"
        while airflow.rows(unfinished, ids=dag_ids) or (cases.is_scheduled(case) and airflow.rows(due, ids=dag_ids)):
            if time.monotonic() > deadline:
                print(f"{case} is still running", file=sys.stderr)
                return
            yield True

    airflow.rows("update dag set is_paused = false where dag_id = any(:ids)", ids=dag_ids)
    for trigger in cases.triggers_of(case):
        dag_id = trigger.dag_id or case
        pressed.add((dag_id, airflow.trigger(dag_id, trigger.date, trigger.conf, trigger.variables)))
        yield from until_idle()
    if (task_ids := cases.cleared_tasks(case)) is not None:
        settled = time.monotonic() + QUIET_SECONDS  # So that the first ending's callbacks have run.
        while time.monotonic() < settled:
            yield True
        airflow.clear(case, next(run_id for dag_id, run_id in pressed if dag_id == case), task_ids)
    if case.startswith("backfill_"):
        command = airflow.backfill(case, *cases.BACKFILL)
        while command and command.poll() is None:
            yield True
    yield from until_idle()


def wait_for_quiet(airflow):
    last, since = None, time.monotonic()

    def quiet():
        nonlocal last, since
        now = airflow.notes.read_text(), airflow.rows("select id, state from dag_run order by id")
        if now != last or airflow.rows("select 1 from task_instance where state in ('queued', 'running')"):
            last, since = now, time.monotonic()
        return time.monotonic() - since > QUIET_SECONDS

    airflow.wait_until(quiet)


def record(airflow, chosen):
    for error in airflow.rows("select * from import_error"):
        sys.exit(f"{error['filename']} cannot be imported:\n{error['stacktrace']}")
    dag_ids = {}
    for row in airflow.rows("select dag_id from dag"):
        dag_ids.setdefault(cases.case_of(row["dag_id"]), []).append(row["dag_id"])
    if unknown := set(chosen) - set(dag_ids):
        sys.exit(f"No such case: {', '.join(sorted(unknown))}")
    chosen, pressed = chosen or sorted(dag_ids), set()

    waiting, playing = [play(airflow, case, dag_ids[case], pressed) for case in chosen], []
    while waiting or playing:
        if waiting and len(playing) < CASES_AT_ONCE:
            playing.append(waiting.pop(0))
        playing = [case for case in playing if next(case, False)]
        airflow.check_services()
        time.sleep(0.7)
    wait_for_quiet(airflow)

    tasks, runs = airflow.task_instances(), {case: [] for case in chosen}
    for run in airflow.rows("select * from dag_run"):
        case, key = cases.case_of(run["dag_id"]), (run["dag_id"], run["run_id"])
        scheduled = run["run_type"] == "scheduled"
        # An example DAG also gets a run for today, which is no part of its case.
        if case in runs and (cases.is_scheduled(case) or not scheduled):
            date = run.get("logical_date", run.get("execution_date"))
            interval = run["data_interval_start"], run["data_interval_end"]
            facts = run["dag_id"], run["run_type"], run["state"], date, interval, tasks.get(key, [])
            runs[case].append(
                cases.run_lines(*facts, given_date=cases.has_fixed_dates(case, run["run_type"]) or key in pressed)
            )
    raced = {
        cases.case_of(dag_id) for dag_id in airflow.raced_dags() if not dag_id.startswith(cases.WORKER_SAYS_NOTHING)
    }
    return {case: cases.case_lines(case, found, airflow.notes) for case, found in runs.items()}, raced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--update", action="store_true", help="write the outcomes instead of failing on a change")
    parser.add_argument("--keep-logs", action="store_true", help="keep Airflow's home folder also when all is well")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    environment = dict(os.environ)
    home = Path(tempfile.mkdtemp(prefix="fidelity-"))
    print(f"Airflow {cases.AIRFLOW} logs to {home}", flush=True)
    with Deployment(cases.HERE / "dags", home) as airflow:
        airflow.start()
        recorded, raced = record(airflow, args.cases)

    committed = cases.read_outcomes()
    outcomes = committed | recorded if args.cases else recorded
    if raced:
        print(f"The machine was too busy for these, so run them again: {' '.join(sorted(raced))}")
        outcomes = {case: lines for case, lines in outcomes.items() if case not in raced}
        outcomes |= {case: committed[case] for case in raced & committed.keys()}
    changed = [case for case in sorted(committed | outcomes) if committed.get(case) != outcomes.get(case)]
    for case in changed:
        lines = committed.get(case, []), outcomes.get(case, [])
        print(*difflib.unified_diff(*lines, f"{case}, committed", f"{case}, now", lineterm=""), sep="\n")
    print(
        f"{len(recorded)} cases ran on the scheduler, and {len(changed)} differ from {cases.OUTCOMES.name}", flush=True
    )
    if args.update:
        cases.write_outcomes(outcomes)
    if raced or (changed and not args.update):
        return 1
    if not args.keep_logs:
        shutil.rmtree(home)

    tests = [f"{cases.HERE}/test_scheduler.py::test_ends_as_on_the_scheduler[{case}]" for case in args.cases]
    return subprocess.call([sys.executable, "-m", "pytest", "-q", *(tests or [cases.HERE])], env=environment)


if __name__ == "__main__":
    sys.exit(main())
