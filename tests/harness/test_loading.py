"""Finding and parsing DAG files, and the modules that tests share with runs."""

import importlib
import sys
import zipfile

import pytest

from dagtest import DagtestError, imports
from dagtest.adapter.names import moved

SIZED = """
    import helper
    SIZE = int(Variable.get("size", "1"))
    def label():
        return "real"
    class Client:
        def get(self):
            return "real"
    with DAG("sized", start_date=datetime(2025, 1, 1), schedule=None):
        for number in range(SIZE):
            task(task_id=f"t{number}")(lambda: [label(), helper.ZONE])()
        task(label)()
"""


@pytest.fixture
def sized(repo):
    repo.write("dags/helper.py", "import os\nZONE = os.environ.get('AIRFLOW_VAR_ZONE', 'none')")
    repo.dag("sized", SIZED)
    assert repo.session
    return repo


def test_parse_time_values_are_this_tests(sized, monkeypatch):
    assert len(sized.run("sized", variables={"size": 3}).states) == 4
    assert len(sized.session.load_dag("sized").tasks) == 2
    monkeypatch.setenv("AIRFLOW_VAR_ZONE", "west")
    assert sized.run("sized")["t0"].output == ["real", "west"]


def test_a_module_first_parsed_with_a_tests_values_does_not_keep_them(sized):
    sized.run("sized", variables={"size": 3})
    importlib.import_module("dags.sized")

    sized.next_test()

    from dags import sized as module

    assert module.SIZE == 1


def test_a_module_that_a_test_imports_afresh_is_the_one_that_runs(sized, mocker):
    importlib.import_module("sized")
    sized.next_test()
    del sys.modules["sized"]
    importlib.import_module("sized")
    sized.next_test()
    mocker.patch("sized.label", return_value="patched")

    assert sized.run("sized")["label"].output == "patched"


def test_a_module_is_put_back_after_a_test_that_parsed_it_again(sized):
    module = importlib.import_module("sized")
    sized.next_test()
    sized.run("sized", variables={"size": 3})
    assert module.SIZE == 3

    sized.next_test()

    assert module.SIZE == 1


@pytest.mark.parametrize("name", ["sized", "dags.sized"])
@pytest.mark.parametrize("variables", [{}, {"size": 2}], ids=["same parse", "fresh parse"])
def test_a_patch_reaches_the_run(sized, mocker, name, variables):
    sized.session.load_dag("sized")
    mocker.patch(f"{name}.label", return_value="patched")

    run = sized.run("sized", variables=variables)

    assert (run["t0"].output[0], run["label"].output) == ("patched", "patched")


@pytest.mark.parametrize("name", ["decorated.step", "decorated.step.function"])
def test_a_patch_of_a_decorated_task_reaches_the_run(repo, monkeypatch, name):
    repo.dag(
        "decorated",
        "@task\ndef step():\n    return 'real'\nwith DAG('decorated', start_date=datetime(2025, 1, 1)):\n    step()",
    )
    assert repo.session
    monkeypatch.setattr(name, lambda: "patched")

    assert repo.run("decorated")["step"].output == "patched"


def test_a_patch_that_a_fresh_parse_would_drop_is_an_error(sized, mocker):
    mocker.patch("sized.Client.get")

    with pytest.raises(DagtestError, match=r"drop the patch of Client\.get"):
        sized.run("sized", variables={"size": 2})


def test_a_mock_that_an_import_caught_does_not_outlive_its_test(repo, mocker):
    repo.write("dags/tool.py", "from textwrap import shorten")
    assert repo.session
    mocker.patch("textwrap.shorten", return_value="mocked")
    assert importlib.import_module("tool").shorten("a", 5) == "mocked"
    mocker.stopall()

    repo.next_test()

    assert importlib.import_module("tool").shorten("a", 5) == "a"


def test_no_parse_outlives_an_edit(sized):
    sized.run("sized")
    assert list(sized.session.dag_bag().dags) == ["sized"]
    sized.write("dags/helper.py", "ZONE = 'east'")
    sized.dag("added", "DAG('added').__enter__().__exit__(None, None, None)")

    assert sized.run("sized")["t0"].output == ["real", "east"]
    assert sorted(sized.session.dag_bag().dags) == ["added", "sized"]


def test_the_folder_is_listed_again_only_for_a_dag_that_the_last_listing_lacks(repo, mocker):
    for file, dag_id in [("a", "a"), ("b", "b"), ("other", "c"), ("gone", "d")]:
        repo.dag(file, f"made = DAG({dag_id!r})")
    listing = mocker.spy(repo.session.sandbox.airflow, "files_in")

    assert [repo.session.load_dag(each).dag_id for each in "abc"] == ["a", "b", "c"]
    assert listing.call_count == 1
    (repo.root / "dags/gone.py").rename(repo.root / "dags/moved.py")
    assert repo.session.load_dag("d").fileloc.endswith("moved.py")


def test_the_imports_of_a_packages_modules_are_not_looked_for_once_for_each(repo, mocker):
    repo.write("dags/kit/__init__.py", "".join(f"import kit.m{n}\n" for n in range(30)))
    for n in range(30):
        repo.write(f"dags/kit/m{n}.py", "import kit\nSIZE = 1")
    repo.dag("user", "import kit\nmade = DAG('user', description=str(kit.m7.SIZE))")
    read = mocker.spy(imports, "_imported_names")

    assert repo.session.load_dag("user").description == "1"
    assert read.call_count < 5 * 30
    repo.write("dags/kit/m7.py", "from kit.added import SIZE")
    repo.write("dags/kit/added.py", "SIZE = 2")
    assert repo.session.load_dag("user").description == "2"
    repo.write("dags/kit/added.py", "SIZE = 30")
    assert repo.session.load_dag("user").description == "30"


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("globals().update(COUNT=1)", "COUNT"),
        ("ROWS.append(1)", "len(ROWS)"),
        ("helper.STATE['rows'].add(1)", "len(helper.STATE['rows'])"),
        ("setattr(Cache, 'size', 1)", "Cache.size"),
        ("setattr(CACHE, 'size', 1)", "CACHE.size"),
        ("memo().append(1)", "len(memo())"),
        ("enclosed.append(1)", "len(enclosed)"),
    ],
)
def test_tasks_share_no_module_data(repo, change, read):
    repo.write("dags/helper.py", "STATE = {'rows': set()}")
    repo.dag(
        "shared",
        f"""
        import functools, time, helper
        COUNT, ROWS = 0, []
        class Cache:
            size = 0
        CACHE = Cache()
        memo = functools.cache(lambda: [])
        @dag(start_date=datetime(2025, 1, 1), schedule=None)
        def shared():
            enclosed = []
            @task
            def write():
                {change}
                time.sleep(1)
                return {read}
            write() >> task(task_id="read")(lambda: {read})()
        shared()
        """,
    )

    run = repo.run("shared")

    assert (run["write"].output, run["read"].output) == (1, 0)


def test_a_file_that_reads_the_clock_sees_the_runs(repo):
    repo.dag(
        "relative",
        """
        import pendulum
        TODAY = f"{datetime.now():%F}"
        with DAG("relative", start_date=pendulum.today("UTC").subtract(days=2), schedule="0 0 * * *"):
            task(task_id="it")(lambda: TODAY == f"{datetime.now():%F}")()
        """,
    )

    runs = [repo.run("relative"), repo.run("relative", logical_date="2020-05-05")]

    assert [(f"{run.logical_date:%F}", run["it"].output) for run in runs] == [
        ("2024-12-30", True),
        ("2020-05-05", True),
    ]


def test_a_broken_file_is_shown_and_harms_no_other(sized):
    sized.dag("broken", "import no_such_provider\nDAG('etl')")
    sized.dag("quits", "raise SystemExit(3)")

    assert sized.run("sized").state == "success"
    with pytest.raises(DagtestError, match=r"(?s)dags/broken.py does not import.*line 3.*no_such_provider"):
        sized.run("etl")
    with pytest.raises(DagtestError, match="Did you mean 'sized'"):
        sized.run("size")
    assert len(sized.session.dag_bag().import_errors) == 2


def test_a_variable_that_a_parse_lacks_is_named(repo):
    repo.dag("needy", "Variable.get('bucket')")

    with pytest.raises(DagtestError, match=r"`bucket: .* to fixtures/variables\.yaml"):
        repo.run("needy")


def test_layouts(repo):
    repo.write("include/names.py", "NAMES = ['a', 'b']")
    repo.write("dags/.airflowignore", "old")
    repo.dag("old/gone", "raise RuntimeError")
    repo.write("dags/sql/query.sh", "echo {{ ds }}")
    repo.dag(
        "my téam/factory",
        """
        from airflow.providers.standard.operators.bash import BashOperator
        from include.names import NAMES
        for name in NAMES:
            with DAG(f"made_{name}", start_date=datetime(2025, 1, 1), template_searchpath=SQL):
                BashOperator(task_id="it", bash_command="query.sh")
        """.replace("SQL", repr(str(repo.root / "dags/sql"))),
    )
    repo.dag("json", "with DAG('shadowed', start_date=datetime(2025, 1, 1)):\n    task(task_id='it')(lambda: 1)()")

    with zipfile.ZipFile(repo.root / "dags/packed.zip", "w") as packed:
        packed.writestr("zipped.py", (repo.root / "dags/json.py").read_text().replace("shadowed", "zipped"))

    assert repo.run("zipped").state == "success"
    assert repo.run("made_b")["it"].output == "2025-01-01"
    assert repo.run("shadowed").state == "success"
    assert not repo.session.dag_bag().import_errors


def test_a_relative_import_fails_as_in_production(repo):
    repo.write("dags/team/tools.py", "X = 1")
    repo.dag("team/etl", "from .tools import X\nDAG('etl')")

    with pytest.raises(DagtestError, match="relative import"):
        repo.run("etl")


def test_a_parse_is_guarded_also_in_a_plain_dag_bag(repo):
    repo.dag(
        "eager", "import socket\ntry:\n    socket.create_connection(('127.0.0.1', 9))\nexcept Exception:\n    pass"
    )
    assert repo.session

    [error] = moved("DagBag")(str(repo.root / "dags")).import_errors.values()

    assert "parsing dags/eager.py tried to reach 127.0.0.1:9" in error
    with pytest.raises(DagtestError, match=r"127\.0\.0\.1:9"):
        repo.run("eager")


def test_a_policy_meets_each_dag_once(sized, mocker):
    policy = mocker.patch("airflow.settings.dag_policy")

    sized.session.load_dag("sized")
    sized.session.load_dag("sized")
    sized.session.dag_bag()

    assert policy.call_count == 1


def test_a_dag_that_does_not_serialize_is_refused(repo):
    repo.dag(
        "odd",
        """
        from airflow.timetables.trigger import CronTriggerTimetable
        class Unregistered(CronTriggerTimetable):
            pass
        with DAG("odd", start_date=datetime(2025, 1, 1), schedule=Unregistered("0 0 * * *", timezone="UTC")):
            task(task_id="it")(lambda: 1)()
        """,
    )

    with pytest.raises(DagtestError, match="does not serialize"):
        repo.run("odd")
