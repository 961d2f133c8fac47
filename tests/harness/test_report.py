"""Coverage, the report's three files and `dagtest diff`, on made-up runs."""

import json
import random
import re
import tempfile
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
import reviewed

from dagtest import DagtestError
from dagtest.report import coverage, diff, files, records
from dagtest.results import DagShape, Effect, Email, Interval, Request, Run, Span, TaskRun, TaskShape
from dagtest.scrubbing.scrubber import Scrubber

pytestmark = pytest.mark.any_airflow

START = datetime(2025, 1, 2, tzinfo=UTC)


def write_runs(folder, shapes, runs, scrubber):
    recorder = records.Recorder(scrubber)
    outcomes = {title: "failed" if any(each.failed for each in some) else "passed" for title, some in runs.items()}
    files.write(
        folder, records.document(shapes, [recorder.test(name, outcomes[name], "", runs[name]) for name in runs])
    )


def shape(edges=None, dag_id="etl", ways=None, file="dags/etl.py", schedule="@daily"):
    edges = edges or {"load": []}
    tasks = {name: TaskShape("Op", to, "all_success", False, (ways or {}).get(name, [])) for name, to in edges.items()}
    return DagShape(dag_id, file, schedule, tasks)


def task(task_id="load", **fields):
    spans = [Span("running", 1, START, START + timedelta(milliseconds=1))]
    return TaskRun(task_id, **{"state": "success", "tries": 1, "ran": True, "spans": spans, **fields})


def run(*tasks, of=None, **fields):
    of = of or shape({each.task_id: [] for each in tasks})
    defaults = {
        "run_type": "scheduled",
        "state": "success",
        "logical_date": START,
        "data_interval": Interval(START - timedelta(days=1), START),
        "started": START,
        "elapsed": timedelta(seconds=3),
        "order": [each.task_id for each in tasks],
    }
    return Run(of.dag_id, shape=of, tasks={each.task_id: each for each in tasks}, **defaults | fields)


def report(*runs, shapes=(), outcome="passed", root=None):
    return records.document(shapes, [records.Recorder(Scrubber(), root).test("test_it", outcome, "", runs)])


def changes(before, after):
    return [line.strip() for line in diff.differences(report(before), report(after))]


BRANCHING = shape({"pick": ["a", "b"], "a": [], "b": []}, ways={"pick": ["a", "b"]})


def test_coverage_adds_up_runs_and_counts_dags_with_no_test():
    left = run(task("pick", ways_taken=["a"]), task("a"), task("b", state="skipped", ran=False), of=BRANCHING)
    right = run(task("pick", ways_taken=["b"]), task("b"), of=BRANCHING)
    shapes = [BRANCHING, shape(dag_id="untested")]

    assert coverage.rows(coverage.measure(report(left, shapes=shapes)))[1:] == [
        ("etl", "2/3", "1/2", "60%", "b, pick -> b"),
        ("untested", "0/1", "0/0", "0%", "load"),
        ("TOTAL", "2/4", "1/2", "50%", ""),
    ]
    assert coverage.measure(report(left, right, shapes=shapes))["etl"].missing == []


def test_a_stub_covers_neither_its_task_nor_the_way_that_it_steers():
    stubbed = run(task("pick", ran=False, stubbed=True, ways_taken=["a"]), task("a"), of=BRANCHING)

    assert coverage.measure(report(stubbed))["etl"].missing == ["pick (stubbed)", "b", "pick -> a", "pick -> b"]


def test_triggered_runs_and_mapped_instances_cover_but_a_dag_built_in_a_test_does_not():
    child = run(task(ran=False, instances=[task(map_index=0)]), of=shape(dag_id="child"))
    impostor = run(task(), of=shape(file=None), triggered=[child])

    dags = coverage.measure(report(impostor, shapes=[shape()]))

    assert {dag_id: dag.missing for dag_id, dag in dags.items()} == {"child": [], "etl": ["load"]}


def test_nearly_all_is_not_shown_as_all():
    big = shape({f"t{i}": [] for i in range(1000)})

    assert coverage.rows(coverage.measure(report(run(*map(task, list(big.tasks)[1:]), of=big))))[-1][3] == "99%"


def test_any_result_becomes_strict_json(tmp_path):
    loop = []
    loop += [loop, loop]
    output = {1: float("nan"), "set": {"b", "a"}, "bytes": b"\xff", "day": START.date(), "loop": loop, "half": "\ud800"}

    write_runs(tmp_path, [DagShape("empty", "dags/e.py", "None", {})], {"it": [run(task(output=output))]}, Scrubber())

    saved = json.loads((tmp_path / "runs.json").read_text(), parse_constant=pytest.fail)
    assert saved["version"] == 1
    assert saved["tests"][0]["runs"][0]["tasks"]["load"]["output"] == {
        "1": "nan",
        "set": ["a", "b"],
        "bytes": "\\xff",
        "day": "2025-01-02",
        "loop": ["...", "..."],
        "half": "\ud800",
    }


def test_no_file_holds_a_secret(tmp_path):
    secret = "Zq7'wh\"9\\Kx41-pLm"
    scrubber = Scrubber()
    scrubber.learn(secret)
    leaky = task(
        state="failed",
        output={"deep": [secret.encode(), ValueError(secret)], secret: 1},
        xcoms={"side": secret, "api_token": "Zq7-unknown-to-the-scrubber"},
        rendered={"env": {"X": secret}},
        error=KeyError(secret),
        emails=[Email(["a@example.com"], secret, secret)],
    )

    write_runs(tmp_path, [], {f"test[{secret}]": [run(leaky, reason=secret)]}, scrubber)

    assert {path.name: "Zq7" in path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(
        ["index.html", "summary.md", "runs.json"], False
    )


def test_the_summary_has_failures_first_graphs_and_no_markup_of_the_users(tmp_path):
    failed = run(task("pick", state="failed", error=ValueError("a `b` | @c\n# d")), of=BRANCHING, state="failed")

    write_runs(tmp_path, [], {"test_bad": [failed]}, Scrubber())

    summary = (tmp_path / "summary.md").read_text()
    assert summary.index("test_bad") < summary.index("### Coverage")
    assert "- `pick`: `` ValueError: a `b` \\| @c # d ``" in summary
    assert '```mermaid\nflowchart LR\n  t0["pick"]:::failed\n  t0 --> t1\n' in summary
    assert "t0 -. not taken .-> t2" in summary


def test_the_summary_stays_under_githubs_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONGEST_SUMMARY", 5000)

    write_runs(tmp_path, [shape(dag_id=f"dag{i}") for i in range(50)], {}, Scrubber())

    summary = (tmp_path / "summary.md").read_text()
    assert len(summary) < 5100
    assert summary.endswith("</details>\n\nThe rest is in index.html.\n")


def test_mermaid_labels_hold_no_markdown_and_the_summary_no_control_character(tmp_path):
    ids = ["__init__", "1.", "-", "www.example.com", "load_all.step-1", "end", "größe"]
    failed = run(*map(task, ids), task("nul", state="failed", error=ValueError("a\0b")))

    write_runs(tmp_path, [], {"test_bad": [failed]}, Scrubber())

    summary = (tmp_path / "summary.md").read_text()
    assert re.findall(r'\["(.*)"\]', summary)[:7] == [
        *["#95;#95;init#95;#95;", "1#46;", "#45;", "www#46;example.com"],
        *ids[4:],
    ]
    assert "`ValueError: a\\x00b`" in summary
    assert not re.search(r"\0|None", summary)


def test_the_summary_lists_chaos_findings_and_surviving_mutants_and_marks_them(tmp_path):
    orders = shape({"load": [], "refunds": ["tell"], "tell": []}, dag_id="orders")

    files.write(tmp_path, report(shapes=[orders]) | reviewed.EXTRAS)

    summary = (tmp_path / "summary.md").read_text()
    assert "**Chaos:** `not-idempotent` in `orders` `load` `dags/orders.py:24`\n\n    A second run" in summary
    assert f"\n    {reviewed.HOSTILE}\n    Delete them first.\n" in summary
    assert "3 of 4 survived" in summary
    assert "**Mutant:** `downstream` in `orders` `refunds -> tell`" in summary
    assert 't0["load<br>chaos: not-idempotent"]' in summary
    assert "t1 -. mutant .-> t2" in summary
    assert not re.search("noticed|None", summary)
    assert diff.differences(report(shapes=[orders]), records.load(tmp_path)) == []


def test_the_diff_shows_structure_then_behaviour():
    before = run(task("a"), task("b"), of=shape({"a": ["b"], "b": []}))
    after = run(task("a", tries=2), task("c"), of=shape({"a": ["c"], "c": []}, schedule="@hourly"))

    assert diff.differences(report(before), report(after, outcome="failed")) == [
        "~ DAG etl",
        '    ~ schedule: "@daily" -> "@hourly"',
        "    - task b",
        "    + task c",
        "    - edge a -> b",
        "    + edge a -> c",
        "~ test test_it",
        '    ~ outcome: "passed" -> "failed"',
        "    ~ run of etl",
        "        ~ task a",
        "            ~ tries: 1 -> 2",
        "        - task b",
        "        + task c",
    ]


def test_the_diff_shows_an_interval_that_shrinks_to_nothing():
    found = changes(run(task()), run(task(), data_interval=Interval(START, START)))

    assert found[-1].startswith('~ data_interval: ["2025-01-01T00:00:00+00:00", ')


def get(url, body=None, status=200):
    return Request("GET", url, body, status, "load")


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ({"state": "success"}, {"state": "skipped"}, '~ state: "success" -> "skipped"'),
        ({"output": 1}, {"output": True}, "~ output: 1 -> true"),
        ({"output": {"a": {"b c": 1}}}, {"output": {"a": {"b c": 2}}}, '~ output.a["b c"]: 1 -> 2'),
        ({"output": {}}, {"output": {"a": None}}, "+ output.a: null"),
        ({"output": "x" * 999 + "a"}, {"output": "x" * 999 + "b"}, f'~ output: ...{"x" * 40}a" -> ...{"x" * 40}b"'),
        ({"output": [0] * 99 + [1]}, {"output": [0] * 100}, "~ output[99]: 1 -> 0"),
        ({"output": "2025-01-01 23:59:59"}, {"output": "2025-01-02 00:00:00"}, '~ output: "2025-01-01 23:59:59" -> '),
        ({"output": 1234567890}, {"output": 1234567891}, "~ output: 1234567890 -> 1234567891"),
        ({"output": "/tmp/day_20250101.csv"}, {"output": "/tmp/day_20250102.csv"}, '~ output: "/tmp/day_20250101'),
        ({"output": "/tmp/customers.csv"}, {"output": "/tmp/suppliers.csv"}, '~ output: "/tmp/customers.csv"'),
        ({"output": "/tmp/tmpab12cd_4/a"}, {"output": "/tmp/tmpzz12cd_4/b"}, '~ output: "/tmp/<tmp>/a" -> '),
        ({"rendered": {"sql": "a"}}, {"rendered": {"sql": "b"}}, '~ rendered.sql: "a" -> "b"'),
        ({"error": KeyError("x")}, {"error": OSError("x")}, '~ error: "KeyError" -> "OSError"'),
        (
            {"instances": [task(map_index=0)]},
            {"instances": [task(map_index=0), task(map_index=1)]},
            "+ instance load[1]",
        ),
        ({"requests": [get("u")]}, {"requests": [get("u", status=503)]}, '~ request "u" status: 200 -> 503'),
        ({"requests": [get("u")]}, {"requests": [get("u")] * 3}, '+ request GET "u" (2 times)'),
    ],
)
def test_the_diff_shows_a_real_change(before, after, line):
    assert changes(run(task(**before)), run(task(**after)))[-1].startswith(line)


def wrote(table, sql="insert"):
    return Effect("load", START, "postgres", "write", table, {"sql": sql})


def test_the_diff_shows_changed_effects():
    before, after = [wrote("orders"), wrote("log")], [wrote("orders", "merge"), wrote("items")]

    assert changes(run(task(effects=before)), run(task(effects=after)))[-4:] == [
        '~ effect postgres write "orders"',
        '~ detail.sql: "insert" -> "merge"',
        '- effect postgres write "log"',
        '+ effect postgres write "items"',
    ]


def test_a_file_of_the_first_release_opens_and_what_it_lacks_is_no_difference():
    old, new = (records.load(Path(__file__).with_name("runs-0.1.0.json")) for _ in range(2))
    [played], [played_before] = new["tests"][0]["runs"], old["tests"][0]["runs"]
    request = {"method": "GET", "url": "u", "body": None, "status": 200, "task_id": None}
    played_before["requests"], played["requests"] = [request], [request | {"reply": "{}"}]
    played["conf"] = {"day": 1}
    for holder in (played, *played["tasks"].values()):
        holder["effects"] = [{"service": "s3", "action": "write", "target": "lake/a", "detail": {}}]

    assert diff.differences(old, new) == diff.differences(new, old) == []


def test_the_diff_shows_a_changed_conf():
    assert changes(run(task(), conf={"day": 1}), run(task(), conf={"day": 2}))[-1] == "~ conf.day: 1 -> 2"


def noisy(rng):
    """Values of the kinds that differ each time that the same task runs."""
    now = START + timedelta(seconds=3 * rng.random())
    name = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123456789_", k=8))
    some_id = uuid.UUID(int=rng.getrandbits(128), version=4)
    return [
        *(now, str(now), f"{now:%Y%m%dT%H%M%S}", f"file_{now:%Y%m%d%H%M%S}.csv", f"{now:%Y-%m-%d_%H-%M-%S}"),
        *(now.timestamp(), int(now.timestamp()), int(now.timestamp() * 1000), now.astimezone(ZoneInfo("Asia/Tokyo"))),
        *(some_id, some_id.hex, f"asset_triggered__{now.isoformat()}_{name.replace('_', 'X')}", object()),
        *(f"{tempfile.gettempdir()}/tmp{name}/a.csv", f"cat {tempfile.gettempdir()}/dagtest-{name}.csv | wc"),
        f"/tmp/pytest-of-me/pytest-{rng.randrange(99)}/{rng.choice(['', 'popen-gw1/'])}test_it{rng.randrange(9)}/a",
        f"http://127.0.0.1:{rng.randrange(32768, 61000)}/x",
        f"--{rng.randbytes(16).hex()}\r\nContent-Disposition",
    ]


@pytest.mark.parametrize("seed", range(30))
def test_noise_is_no_difference(seed):
    rng = random.Random(seed)

    def side(root):
        values = [*noisy(rng), f"{root}/fixtures/a.txt"]
        requests = [get(f"https://example.com/{value}", str(value)) for value in values]
        rng.shuffle(requests)
        return report(run(task(output=values, requests=requests, log=str(rng.random()))), root=root)

    assert diff.differences(side(Path("/srv/base")), side(Path("/home/me/head"))) == []


def test_renamed_datasets_unset_fields_and_tests_without_runs_are_no_difference():
    assert not changes(
        run(task(rendered={}), run_type="dataset_triggered"),
        run(task(rendered={"cwd": None}), run_type="asset_triggered"),
    )
    assert diff.differences(report(), records.document([], [])) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "cannot be read"), ("{", "cannot be read"), ("[]", "is not a runs.json"), ('{"version": 2}', "newer")],
)
def test_a_file_that_is_no_report_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "runs.json").write_text(content)

    with pytest.raises(DagtestError, match=message):
        records.load(tmp_path)
