import random
import subprocess
import sys
from datetime import timedelta

import pytest
from toy import START, Toy

from dagtest.errors import Unsound
from dagtest.simulation import stalls


@pytest.fixture
def toy():
    toy = Toy()
    with toy.clock.running():
        yield toy
        toy.fibers.kill_all()


def works_for(toy, seconds, *upstream):
    return lambda _: toy.sleep(seconds) or "success", upstream


def seconds(run):
    return round((run.started - START).total_seconds()), round(run.result.elapsed.total_seconds())


def states(run):
    return {task.task_id: task.state for task in run.all_tasks()}


def test_it_imports_no_airflow():
    script = "import sys, dagtest.simulation.simulation; print({'airflow', 'sqlalchemy'} & set(sys.modules))"

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_tasks_overlap_and_wait_for_those_upstream(toy):
    run = toy.submit({"a": works_for(toy, 60), "b": works_for(toy, 100), "c": works_for(toy, 5, "a", "b")})

    toy.simulation.run_until()

    assert (run.state, seconds(run), list(run.order)) == ("success", (0, 105), ["a", "b", "c"])
    assert toy.callbacks == [("dag0", "success")]


def test_runs_overlap_and_one_that_fails_leaves_the_others_alone(toy):
    long = toy.submit({"a": works_for(toy, 100)})
    failing = toy.submit({"a": (lambda _: "failed", [])}, after=10)
    late = toy.submit({"a": works_for(toy, 20)}, after=500)

    toy.simulation.run_until()

    assert [(run.state, seconds(run)) for run in (long, failing, late)] == [
        ("success", (0, 100)),
        ("failed", (10, 0)),
        ("success", (500, 20)),
    ]


def test_it_stops_where_it_is_told_to_and_goes_on_from_there(toy):
    run, seen = toy.submit({"a": works_for(toy, 60), "b": works_for(toy, 60, "a")}), []
    toy.simulation.at(START + timedelta(seconds=90), lambda: seen.append(states(run)))
    toy.simulation.at(START + timedelta(days=1), lambda: seen.append("unwanted"), lambda: run.is_open)

    toy.simulation.run_until(lambda: bool(seen))
    assert (seen, round(toy.clock.seconds)) == ([{"a": "success", "b": "running"}], 90)

    toy.simulation.run_until()
    assert (run.state, len(seen), round(toy.clock.seconds)) == ("success", 1, 120)


@pytest.mark.parametrize("state", ["up_for_retry", "up_for_reschedule"])
def test_each_task_comes_back_at_its_own_time(toy, state):
    def once_after(wait):
        return lambda task: toy.wait(task, state, wait) if task.launches == 1 else "success", []

    runs = [toy.submit({"a": once_after(wait)}) for wait in (300, 30)]

    toy.simulation.run_until()

    assert [seconds(run) for run in runs] == [(0, 300), (0, 30)]
    assert [span.kind for span in runs[0].tasks["a"][0].result.spans] == ["running", state, "running"]


def test_a_deferral_times_out_and_a_worker_that_says_nothing_has_failed(toy):
    run = toy.submit({"waits": (lambda task: toy.wait(task, "deferred", 40), []), "dies": (lambda _: None, [])})

    toy.simulation.run_until()

    assert (states(run), seconds(run)) == ({"waits": "failed", "dies": "failed"}, (0, 40))


def test_a_runs_timeout_kills_its_tasks_only(toy):
    late, other = toy.submit({"a": works_for(toy, 100)}, timeout=30), toy.submit({"a": works_for(toy, 100)})

    toy.simulation.run_until()

    assert (states(late), seconds(late), other.state) == ({"a": "skipped"}, (0, 30), "success")
    assert "dagrun_timeout" in late.result.reason


def test_a_triggered_run_belongs_to_the_run_that_started_it(toy):
    toy.submit({"a": works_for(toy, 50)})
    parent = toy.submit({"a": (lambda _: toy.trigger({"b": works_for(toy, 5)}) or "success", [])})

    toy.simulation.run_until()

    assert (toy.simulation.runs[2].parent, toy.simulation.runs[2].state) == (parent, "success")


def test_runs_that_trigger_each_other_for_ever_are_stopped(toy):
    dag = {"again": (lambda _: toy.trigger(dag) or "success", [])}
    toy.submit(dag)

    with pytest.raises(Unsound, match="Runs keep triggering runs"):
        toy.simulation.run_until()


def test_a_run_that_cannot_move_says_why(toy, monkeypatch):
    monkeypatch.setattr(stalls, "OPEN_ENDED_WAITS", 20)
    toy.submit({"poke": (lambda task: toy.wait(task, "up_for_reschedule", 60), [])})

    with pytest.raises(Unsound, match="task 'poke' of DAG 'dag0' is up_for_reschedule, past the limit of 20 waits"):
        toy.simulation.run_until()


@pytest.mark.parametrize("seed", range(25))
def test_no_task_starts_early_or_beyond_the_limit(toy, seed):
    rng, running, most = random.Random(seed), set(), 0
    toy.parallelism = rng.randint(1, 4)

    def work(task):
        nonlocal most
        assert all(states(task.run)[each] == "success" for each in task.run.dag[task.task_id][1])
        running.add(task)
        most = max(most, len(running))
        toy.sleep(rng.randint(1, 100))
        running.remove(task)
        return "success"

    def random_dag():
        return {f"t{n}": (work, [f"t{k}" for k in range(n) if rng.random() < 0.2]) for n in range(8)}

    runs = [toy.submit(random_dag()) for _ in range(4)]
    toy.simulation.run_until()

    assert (most, {run.state for run in runs}) == (toy.parallelism, {"success"})
