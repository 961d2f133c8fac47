"""What only a new process shows: start-up, the user's real Airflow, the template, debuggers and coverage."""

import json
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import platformdirs
import pytest

SCRIPT = """
    if __name__ == "__main__":
        import dagtest

        dagtest.debug(__file__)

    import time
    from datetime import datetime
    from airflow.providers.common.compat.sdk import DAG, BaseHook, Variable, task

    with DAG("script", start_date=datetime(2025, 1, 1), schedule=None):
        @task(retries=1)
        def first():
            secret = "a local"
            {}
        first() >> task(task_id="second")(lambda: print("second ran"))()
"""


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_real_airflow_stays_byte_for_byte_the_same(repo, tmp_path):
    real = tmp_path / "real"
    (real / "airflow").mkdir(parents=True)
    with closing(sqlite3.connect(real / "real.db")) as database:
        database.execute("CREATE TABLE dag_run (id)")
    url = f"sqlite:///{real}/real.db"
    (real / "airflow/airflow.cfg").write_text(f"[database]\nsql_alchemy_conn = {url}\n")
    (real / "secrets.json").write_text('{"vaulted": "real"}')
    shell = {
        "HOME": str(real),
        "XDG_CACHE_HOME": str(platformdirs.user_cache_path()),
        "AIRFLOW_HOME": str(real / "airflow"),
        "AIRFLOW_CONFIG": str(real / "airflow/airflow.cfg"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": url,
        "AIRFLOW__CORE__SQL_ALCHEMY_CONN": url,
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN_CMD": f"touch {real}/asked",
        "AIRFLOW__SECRETS__BACKEND": "airflow.secrets.local_filesystem.LocalFilesystemBackend",
        "AIRFLOW__SECRETS__BACKEND_KWARGS": json.dumps({"variables_file_path": str(real / "secrets.json")}),
        "AIRFLOW_VAR_SHELL": "from the shell",
        "AIRFLOW_CONN_SHELL": "http://real.example.com",
    }
    repo.write("dags/script.py", SCRIPT.format('print(Variable.get("shell", "-"), Variable.get("vaulted", "-"))'))
    repo.write(
        "conftest.py",
        f"""
        import os
        os.environ.update({shell!r}, AIRFLOW_VAR_OWN="from conftest")
        del os.environ["AIRFLOW_VAR_SHELL"]
        import airflow
        """,
    )
    repo.write(
        "test_it.py",
        """
        from airflow.models import Variable
        def test_it(run_dag, load_dag):
            assert run_dag("script")["first"].log.startswith("- -")
            assert load_dag("script").test().state == "success"
            assert Variable.get("own") == "from conftest"
        """,
    )
    before = snapshot(real)

    tests, debug = repo.pytest(env=shell), repo.python("dags/script.py", env=shell)

    assert (tests.returncode, debug.returncode) == (0, 0), tests.stdout + debug.stdout
    assert "from the shell -" in debug.stdout
    assert snapshot(real) == before


def test_an_airflow_that_came_first_is_refused(repo, tmp_path):
    script = repo.write("dags/late.py", "import airflow, dagtest\ndagtest.debug(__file__)")

    done = repo.python(script, env={"AIRFLOW_HOME": str(tmp_path / "home")})

    assert done.returncode == 2
    assert "block above the Airflow imports" in done.stdout


@pytest.mark.any_airflow
def test_the_plugin_sleeps_outside_a_dag_repository(repo):
    (repo.root / "dags").rmdir()
    repo.write(
        "test_it.py",
        """
        import os, sys, time
        def test_it(request):
            assert not {"airflow", "sqlalchemy", "dagtest.session.session"} & set(sys.modules)
            assert os.environ["AIRFLOW_HOME"] == "mine"
            assert type(time.sleep) is type(len)
            assert "_dagtest_sandbox" not in request.fixturenames
        """,
    )

    assert repo.pytest(env={"AIRFLOW_HOME": "mine"}).returncode == 0


@pytest.mark.any_airflow
def test_a_missing_damaged_or_stale_template_is_rebuilt_also_by_two_at_once(repo, tmp_path):
    repo.write("dags/script.py", SCRIPT.format("pass"))

    def debug(_=None):
        return repo.python("dags/script.py", env={"XDG_CACHE_HOME": str(tmp_path / "cache")}).returncode

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(debug, range(2))) == [0, 0]
    [template] = (tmp_path / "cache/dagtest").glob("*.db")
    size = template.stat().st_size
    template.write_bytes(template.read_bytes()[: size // 2])
    assert (debug(), template.stat().st_size) == (0, size)
    with closing(sqlite3.connect(template)) as database:
        database.executescript("DROP TABLE task_instance; PRAGMA user_version=1")
    assert debug() == 0


def test_the_debugger_stops_in_a_task_and_quitting_ends_the_run(repo):
    repo.write(
        "dags/script.py",
        SCRIPT.format("breakpoint()\n            print('went on')").replace(
            "retries=1", "retries=1, execution_timeout=__import__('datetime').timedelta(seconds=0.5)"
        ),
    )

    resumed = repo.python("dags/script.py", input="p secret\n!import threading; threading.Event().wait(1.5)\nc\n")
    quitted = repo.python("dags/script.py", input="q\ny\n")

    assert (resumed.returncode, quitted.returncode) == (0, 1), resumed.stdout + quitted.stdout
    assert "(Pdb) 'a local'" in resumed.stdout
    assert "first   success\n" in resumed.stdout
    assert (quitted.stdout.count("(Pdb)"), "second ran" in quitted.stdout) == (1, False)


@pytest.mark.any_airflow
def test_a_breakpoint_under_pytest_leaves_the_log_whole(repo):
    repo.write("dags/script.py", SCRIPT.format("breakpoint()\n            print('went on')"))
    repo.write("test_it.py", "def test_it(run_dag):\n    assert 'went on' in run_dag('script')['first'].log")

    done = repo.pytest(input="p secret\nc\n")

    assert (done.returncode, "(Pdb) 'a local'" in done.stdout) == (0, True), done.stdout


def test_ctrl_c_stops_at_once(repo):
    repo.write(
        "dags/script.py", SCRIPT.format("import os, threading; os.write(1, b'working\\n'); threading.Event().wait()")
    )
    environment = {"PATH": "/usr/bin:/bin", "HOME": str(Path.home())}
    command = [sys.executable, "dags/script.py"]

    with subprocess.Popen(command, cwd=repo.root, env=environment, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "working\n"
        process.send_signal(signal.SIGINT)

        assert (process.stdout.read(), process.wait()) == ("", 130)


@pytest.mark.any_airflow
def test_coverage_follows_tasks_that_take_turns(repo):
    repo.dag(
        "naps",
        """
        import time
        with DAG("naps", start_date=datetime(2025, 1, 1), schedule=None):
            @task
            def one():
                time.sleep(2)
                return 1
            @task
            def two():
                time.sleep(1)
                time.sleep(2)
                return 2
            one(), two()
        """,
    )
    repo.write("test_it.py", "def test_it(run_dag):\n    run = run_dag('naps')\n    assert run.order\n")
    repo.write(".coveragerc", "[run]\nbranch = True\ninclude = dags/*,test_it.py")
    alone = {
        "COVERAGE_PROCESS_START": "",
        "COVERAGE_PROCESS_CONFIG": "",
        "COVERAGE_FILE": "own",
        "COVERAGE_RCFILE": ".coveragerc",
    }

    assert repo.python("-m", "coverage", "run", "-m", "pytest", env=alone).returncode == 0
    assert repo.python("-m", "coverage", "report", "--fail-under=100", env=alone).returncode == 0


@pytest.mark.any_airflow
@pytest.mark.parametrize(
    ("args", "code", "text"),
    [
        (["script", "--var", "who=a=b", "--date", "2025-03-01", "--stub", "second=1"], 0, "manual run for 2025-03-01"),
        (["script"], 1, "Add the line `who:"),
        (["scrpit"], 2, "Did you mean 'script'"),
        (["dags/none.py"], 2, "There is no file"),
        (["script", "--conf", "[]"], 2, "must be a JSON object"),
    ],
)
def test_dagtest_run(repo, args, code, text):
    repo.write("dags/script.py", SCRIPT.format('print("[red]", Variable.get("who"))'))

    done = repo.python("-m", "dagtest", "run", *args, cwd=repo.root / "dags")

    assert (done.returncode, text in done.stdout) == (code, True), done.stdout
    assert ("[red] a=b" in done.stdout) == (code == 0)


def test_a_deployments_plugins_and_policies_apply_from_a_subfolder(repo):
    repo.write("config/airflow_local_settings.py", "def task_policy(task):\n    task.retries += 2")
    repo.write(
        "plugins/ours.py",
        """
        from airflow.plugins_manager import AirflowPlugin
        from airflow.timetables.trigger import CronTriggerTimetable
        class Noon(CronTriggerTimetable):
            def __init__(self):
                super().__init__("0 12 * * *", timezone="UTC")
            def serialize(self):
                return {}
            @classmethod
            def deserialize(cls, data):
                return cls()
        def shout(text):
            return text.upper()
        class Ours(AirflowPlugin):
            name, macros, timetables = "ours", [shout], [Noon]
        """,
    )
    repo.dag(
        "custom",
        """
        from ours import Noon
        with DAG("custom", start_date=datetime(2025, 1, 1), schedule=Noon()):
            task(task_id="it")(lambda text: text)("{{ macros.ours.shout('hi') }} {{ ts }}")
        """,
    )
    repo.write(
        "tests/test_it.py",
        """
        def test_it(run_dag):
            assert run_dag("custom")["it"].output == "HI 2025-01-01T12:00:00+00:00"
            assert run_dag("custom", fail={"it": OSError}, check=False)["it"].tries == 3
        """,
    )
    (repo.root / "pytest.ini").unlink()

    done = repo.pytest(cwd=repo.root / "tests")

    assert done.returncode == 0, done.stdout
