"""Time whole processes of dagtest and its peers on this Python's Airflow, and print Markdown tables."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import stand_ins
from processes import Failed, Workshop, medians
from repos import (
    failing_chain,
    graph,
    hour_of_pokes,
    hours_claim,
    mapped,
    reschedules,
    variables_and_assets,
    writing_graph,
)

PEERS = {"stock": "stock `dag.test()`", "box": "pytest-airflow-in-a-box"}
SMALL = [graph(3)]

MEMORY_PROBE = """\
import psutil


def pytest_runtest_logfinish():
    with open("rss", "a") as file:
        print(psutil.Process().memory_info().rss / 2**20, file=file)
"""


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def many(dags, tasks):
    return [graph(tasks, seed) for seed in range(dags)]


class Bench:
    def __init__(self, workshop, repeats, peers):
        self.job, self.repeats, self.wanted_peers = workshop.job, repeats, peers
        self.workshop, self.peers = workshop, None
        self.job("dagtest", SMALL).measure()

    def working_peers(self):
        """Runs each once, which also fills its caches."""
        if self.peers is None:
            self.peers = []
            for peer in self.wanted_peers:
                try:
                    self.job(peer, SMALL).measure()
                    self.peers.append(peer)
                except Failed as error:
                    print(f"\n{PEERS[peer]} is left out: it fails on this Airflow.")
                    print(error, file=sys.stderr)
        return self.peers

    def seconds(self, *jobs):
        return [cost.seconds for cost in medians(list(jobs), self.repeats)]

    def ratios(self):
        peers = self.working_peers()
        table(
            "Against the peers: time and peak memory", "Work", "dagtest", *map(PEERS.get, peers), "Ratio to the faster"
        )
        works = {"1 DAG of 3 tasks": SMALL, "20 DAGs of 10 tasks": many(20, 10), "1 DAG of 200 tasks": many(1, 200)}
        for name, bodies in works.items():
            costs = ours, *theirs = medians([self.job(tool, bodies) for tool in ["dagtest", *peers]], self.repeats)
            ratio = f"{min(theirs).seconds / ours.seconds:.2f}" if theirs else "-"
            row(name, *(f"{cost.seconds:.2f} s, {cost.megabytes:.0f} MB" for cost in costs), ratio)

    def growth(self):
        columns = "Process, 3", "Process, 100", "Process, 1,000", "Each of 100", "Each of 1,000", "Growth"
        table("Growth: the cost of each beyond the first 3", "Work", *columns)
        for name, shape in [("Tasks", graph), ("Mapped instances", mapped)]:
            times = base, few, lots = self.seconds(*(self.job("dagtest", [shape(size)]) for size in (3, 100, 1000)))
            each = (few - base) / 97, (lots - base) / 997
            row(name, *(f"{t:.2f} s" for t in times), *(f"{t * 1000:.1f} ms" for t in each), f"{each[1] / each[0]:.2f}")

    def kinds(self):
        table("The cost of one more, from 3 to 303", "Work", "Each", "In plain tasks")
        kinds = {
            "A plain task": lambda count: self.job("dagtest", [graph(count)]),
            "A mapped instance": lambda count: self.job("dagtest", [mapped(count)]),
            "A reschedule of a sensor": lambda count: self.job("dagtest", [reschedules(count)]),
            "A task with a variable and an asset": lambda count: self.job("dagtest", [variables_and_assets(count)]),
            "A whole run of 3 tasks": lambda count: self.job("dagtest", SMALL, tested=[0] * count),
        }
        times = self.seconds(*(job(count) for job in kinds.values() for count in (3, 303)))
        each = [(lots - few) / 300 for few, lots in zip(times[::2], times[1::2], strict=True)]
        for name, seconds in zip(kinds, each, strict=True):
            row(name, f"{seconds * 1000:.1f} ms", f"{seconds / each[0]:.1f}")

    def faults(self):
        table("Chaos on 20 DAGs of 10 tasks", "Tasks", "Plain", "`--dagtest-chaos`", "Ratio")
        works = {
            "write nothing": many(20, 10),
            "each write and have retries": [writing_graph(10, n) for n in range(20)],
        }
        for name, bodies in works.items():
            plain, chaos = self.seconds(self.job("dagtest", bodies), self.job("dagtest", bodies, "--dagtest-chaos"))
            row(name, f"{plain:.1f} s", f"{chaos:.1f} s", f"{chaos / plain:.1f}")
        table("Mutation of a DAG of 10 tasks with one test", "Mutants", "Each", "The test, once warm", "Ratio")
        mutated = self.job("dagtest", many(1, 10), "--dagtest-mutate")
        said = subprocess.check_output(
            [sys.executable, *mutated.command], cwd=mutated.folder, env=mutated.env, text=True
        )
        count = int(re.search(r"of (\d+) mutants", said)[1])
        jobs = (self.job("dagtest", many(1, 10), tested=[0] * tests) for tests in (1, count + 1))
        once, often, mutants = self.seconds(*jobs, mutated)
        each, test = (mutants - once) / count, (often - once) / count
        row(count, f"{each * 1000:.0f} ms", f"{test * 1000:.0f} ms", f"{each / test:.2f}")

    def repository(self):
        table("One DAG's test in a large repository", "Alone", "Among 500 DAGs", "Ratio")
        bodies = many(500, 10)
        alone, among = self.seconds(self.job("dagtest", [bodies[250]]), self.job("dagtest", bodies, tested=[250]))
        row(f"{alone:.2f} s", f"{among:.2f} s", f"{among / alone:.2f}")

    def memory(self):
        marks = (1, 100, 500, 1000)
        table("Resident memory over 1,000 tests of 3 tasks (one process)", *(f"After {n:,}" for n in marks), "Process")
        job = self.job("dagtest", SMALL, tested=[0] * 1000)
        (job.folder / "conftest.py").write_text(MEMORY_PROBE)
        seconds = job.measure().seconds
        sizes = [float(line) for line in (job.folder / "rss").read_text().split()]
        row(*(f"{sizes[n - 1]:.0f} MB" for n in marks), f"{seconds:.1f} s")

    def special(self):
        table("Other runs", "Work", "dagtest")
        fails = 'run_dag(name, check=False).states["check"] == "upstream_failed"'
        waits = "run_dag(name, check=False).elapsed.total_seconds() >= 3600"
        debug, first = self.job("dagtest", SMALL), self.job("dagtest", SMALL)
        debug.command = ["dags/pipeline_0.py"]
        first.env["XDG_CACHE_HOME"] = str(first.folder / "cache")
        first.fresh[first.folder / "cache"] = None
        jobs = {
            "A chain of 100 tasks whose first fails": self.job("dagtest", [failing_chain(100)], claim=fails),
            "An hour of 5-second pokes": self.job("dagtest", [hour_of_pokes()], claim=waits),
            "The debug run of 3 tasks, `python dags/FILE.py`": debug,
            "The first ever run of 3 tasks, with an empty cache": first,
        }
        for name, seconds in zip(jobs, self.seconds(*jobs.values()), strict=True):
            row(name, f"{seconds:.2f} s")

    def watch(self):
        peers = self.seconds(*(self.job(peer, SMALL) for peer in self.working_peers()))
        table("From save to verdict, 1 DAG of 3 tasks", "`dagtest watch`", "The faster peer's re-run", "Ratio")
        ours = statistics.median(times_to_verdict(self.job("dagtest", SMALL), saves=2 * self.repeats + 1))
        row(f"{ours:.2f} s", *([f"{min(peers):.2f} s", f"{min(peers) / ours:.1f}"] if peers else ["-", "-"]))

    def xdist(self):
        table("100 DAGs of 10 tasks", "One process", "`-n 2`", "Ratio")
        bodies = many(100, 10)
        one, two = self.seconds(self.job("dagtest", bodies), self.job("dagtest", bodies, "-p", "xdist", "-n", "2"))
        row(f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}")

    def span(self):
        """A loop over stock `dag.test()` is timed for 48 runs and scaled, which leaves out its own growth."""
        columns = "dagtest", "Each of 72", "Each of 720", "Growth", "A loop over stock `dag.test()`", "Ratio"
        table("30 days of an hourly DAG of 3 tasks", *columns)

        def job(tool, runs):
            return self.job(tool, SMALL, claim=hours_claim(tool, runs), hourly=True)

        base, few, month, stock_base, stock_few = self.seconds(
            *(job("dagtest", runs) for runs in (1, 72, 720)), *(job("stock", runs) for runs in (1, 48))
        )
        each, stock = ((few - base) / 71, (month - base) / 719), stock_base + (stock_few - stock_base) / 47 * 719
        cells = f"{each[1] / each[0]:.2f}", f"{stock:.0f} s", f"{stock / month:.1f}"
        row(f"{month:.1f} s", *(f"{t * 1000:.0f} ms" for t in each), *cells)

    def services(self):
        if not find_spec("moto"):
            print("\nThe stand-ins are left out: they need the packages of tests/services/requirements.txt.")
            return
        table("A test with PostgreSQL and S3", "Way", "The first test", "Each later one", "Beyond the twin")
        ways = {
            "Its twin, with neither": stand_ins.twin(self.workshop),
            "dagtest's stand-ins": stand_ins.on_stand_ins(self.workshop),
            "pytest-postgresql and moto by hand": stand_ins.by_hand(self.workshop),
        }
        rounds = [[stand_ins.seconds_per_test(job) for job in ways.values()] for _ in range(self.repeats)]
        times = [[*map(statistics.median, zip(*each, strict=True))] for each in zip(*rounds, strict=True)]
        for name, (first, later) in zip(ways, times, strict=True):
            row(name, f"{first:.2f} s", f"{later * 1000:.0f} ms", f"{(later - times[0][1]) * 1000:.0f} ms")


def times_to_verdict(job, saves):
    command = [Path(sys.executable).with_name("dagtest"), "watch", "-q"]
    dag, times = job.folder / "dags" / "pipeline_0.py", []
    with subprocess.Popen(command, cwd=job.folder, env=job.env, stdout=subprocess.PIPE, text=True) as watch:

        def verdict():
            line = next((line for line in watch.stdout if re.search(r" in [\d.]+s", line)), "nothing")
            if not line.startswith("1 passed"):
                raise Failed(f"dagtest watch said {line}")

        try:
            verdict()
            for save in range(saves):
                time.sleep(1)
                start = time.perf_counter()
                dag.write_text(f"{dag.read_text()}saved = {save}\n")
                verdict()
                times.append(time.perf_counter() - start)
        finally:
            watch.terminate()
    return times


SECTIONS = ["ratios", "kinds", "growth", "repository", "memory", "special", "watch", "xdist", "span", "services"]
SECTIONS += ["faults"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: both")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")

    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    print(f"## Airflow {version('apache-airflow')}\n\n{machine}. Medians of {args.repeats}.")
    ram = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch, tempfile.TemporaryDirectory(dir=ram) as memory:
        try:
            bench = Bench(Workshop(Path(scratch), Path(memory)), args.repeats, args.peers)
            for section in args.sections or SECTIONS:
                start = time.perf_counter()
                getattr(bench, section)()
                print(f"({section} took {time.perf_counter() - start:.0f} s)", file=sys.stderr)
        except Failed as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
