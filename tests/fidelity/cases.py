"""Which runs each case gets, and how their outcome is written down. Both sides of the comparison use this."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
AIRFLOW = version("apache-airflow")
OUTCOMES = HERE / "outcomes" / f"{AIRFLOW}.txt"
HEADER = f"# Format 1. How each case ended on a real Airflow {AIRFLOW}. Written by record.py: do not edit."


@dataclass(frozen=True)
class Trigger:
    """One press of the Trigger button. `dag_id` defaults to the case's name."""

    date: str = "2025-03-01T00:00:00+00:00"
    dag_id: str | None = None
    conf: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)


NEXT_DAY = "2025-03-02T00:00:00+00:00"
SPAN = "2027-01-04T14:00:00+00:00", "2027-01-04T16:00:00+00:00"
BACKFILL = "2025-01-01T00:00:00+00:00", "2025-01-03T00:00:00+00:00"
TRIGGERS = {
    "SPELLS": [
        Trigger(variables={"spell": "alohomora"}, conf={"message": "The Goblet of Fire"}),
        Trigger(NEXT_DAY, variables={"spell": "lumos"}),
    ],
    "word_count": [Trigger(variables={"word_count_file": str(HERE / "words.txt")})],
    "conf_overrides_params": [Trigger(conf={"rows": 5, "extra": "yes"})],
    "assets_from_two_runs": [Trigger(dag_id="assets_from_two_runs__earlier"), Trigger()],
    "depends_on_past_after_success": [Trigger(), Trigger(NEXT_DAY)],
    "depends_on_past_after_failure": [Trigger(conf={"how": "fail"}), Trigger(NEXT_DAY)],
    "wait_for_downstream_after_a_failure": [Trigger(conf={"how": "fail"}), Trigger(NEXT_DAY)],
    "second_run_after_a_failed_one": [Trigger(conf={"how": "fail"}), Trigger(NEXT_DAY)],
    "run_sees_the_previous_one": [Trigger(), Trigger(NEXT_DAY)],
    "external_sensor": [Trigger(dag_id="external_sensor__upstream"), Trigger()],
    "manual_run_of_a_cron_dag": [Trigger("2025-03-01T07:00:00+00:00")],
    "manual_run_of_an_interval_dag": [Trigger("2025-03-01T07:00:00+00:00")],
}
# In these the scheduler is right to find that a worker has gone without a word.
WORKER_SAYS_NOTHING = ("worker_", "map_label_length")


def case_of(dag_id):
    return dag_id.split("__")[0]


def is_scheduled(case):
    """Whether the scheduler makes the case's runs. A span's are made together, and the others' one by one."""
    return case.startswith(("scheduled_", "span_"))


def triggers_of(case):
    """In order: each waits for the runs before it to end."""
    return [] if case.startswith(("scheduled_", "span_", "backfill_")) else TRIGGERS.get(case, [Trigger()])


def cleared_tasks(case):
    """What the Clear button is pressed on once the run has ended. With no task it is the run, and None is no press."""
    return None if not case.startswith("clear_") else [] if case == "clear_the_whole_run" else ["cleared"]


def has_fixed_dates(case, run_type):
    return run_type in ("scheduled", "backfill") and case != "span_starts_at_once_without_catchup"


def run_lines(dag_id, run_type, state, logical_date, interval, tasks, given_date):
    """A line for the run, and one for each of `tasks`, which are (task_id, map_index, state, tries, output).

    Unless the case has `given_date`, the run's dates follow the wall clock, and only their presence counts.
    """

    def show(moment: datetime | None):
        return moment and (f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M}" if given_date else "set")

    start, end = interval or (None, None)
    lines = [f"{dag_id}: {state} {run_type} date={show(logical_date)} interval={show(start)}/{show(end)}"]
    for task_id, index, task_state, tries, output in sorted(tasks, key=lambda task: task[:2]):
        line = f"  {task_id}{f'[{index}]' if index >= 0 else ''}: {task_state} tries={tries}"
        if task_state == "success" and output is not None:
            line += " " + json.dumps(
                output, sort_keys=True, default=lambda value: sorted(value) if isinstance(value, set) else str(value)
            )
        lines.append(line)
    return lines


def case_lines(case, runs, notes: Path):
    """The whole outcome: `runs`, each from `run_lines`, then what the callbacks noted."""
    noted = [line.split(" ", 1) for line in sorted(notes.read_text().splitlines())]
    if case.startswith(("worker_", "span_sla")):  # Airflow 2 repeats these until its DAG processor has caught up.
        noted = list(dict.fromkeys(map(tuple, noted)))
    return [line for run in sorted(runs) for line in run] + [
        f"  note: {text}" for dag_id, text in noted if case_of(dag_id) == case
    ]


def read_outcomes():
    if not OUTCOMES.exists():
        return {}
    _header, *blocks = OUTCOMES.read_text().split("\n\n")
    return {case_of(block.split(":")[0]): block.splitlines() for block in blocks}


def write_outcomes(outcomes):
    OUTCOMES.write_text("\n\n".join([HEADER, *("\n".join(lines) for _, lines in sorted(outcomes.items()))]) + "\n")
