import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from dagtest.cli.affected import Known, mark_due
from dagtest.project import Project

DAGTEST = Path(sys.executable).with_name("dagtest")
PATIENCE = 120

DAG = """\
from airflow.providers.common.compat.sdk import DAG, Variable, task
{imports}

with DAG("{name}", schedule=None):

    @task
    def answer():
        return {value}

    answer()
"""
FILES = {
    "pytest.ini": "[pytest]\nfilterwarnings = error::pytest.PytestWarning\n",
    "dags/apples.py": DAG.format(name="apples", imports="from prices import PRICE", value="PRICE"),
    "dags/pears.py": DAG.format(name="pears", imports="", value="Variable.get('colour')"),
    "dags/prices.py": "PRICE = 1\n",
    "fixtures/variables.yaml": "colour: green\n",
    "tests/test_runs.py": """\
def test_apples(run_dag):
    assert run_dag("apples")["answer"].output == 1

def test_pears(run_dag):
    assert run_dag("pears")["answer"].output == "green"
""",
    "tests/test_prices.py": "import prices\n\ndef test_price():\n    assert prices.PRICE > 0\n",
}
ALL_PASS = ["test_price PASSED", "test_apples PASSED", "test_pears PASSED"]


class Watch:
    def __init__(self, root, *args):
        self.root, self.lines, self.output = root, queue.Queue(), ""
        env = {name: value for name, value in os.environ.items() if not name.startswith(("AIRFLOW", "PYTEST"))}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        self.process = subprocess.Popen(
            [DAGTEST, "watch", "-v", *args],
            cwd=root,
            env=env,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=lambda: [self.lines.put(line) for line in self.process.stdout], daemon=True).start()

    def verdicts(self):
        self.output = ""
        while not self.output.endswith("Ctrl-C stops.\n"):
            try:
                self.output += self.lines.get(timeout=PATIENCE)
            except queue.Empty:
                pytest.fail(f"No verdict came after:\n{self.output}")
        lines = [line.partition("::")[2] for line in self.output.splitlines() if line.startswith("tests/")]
        return [" ".join(line.split()[:2]) for line in lines if line]

    def save(self, name, text):
        """As editors do: through another file, which is then renamed."""
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        draft = path.with_name(f".{path.name}.tmp")
        draft.write_text(text)
        draft.replace(path)

    def edit(self, name, old, new):
        self.save(name, (self.root / name).read_text().replace(old, new))
        return self.verdicts()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@pytest.fixture
def watch(tmp_path):
    started = []

    def start(*args, files=FILES):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        started.append(Watch(tmp_path, *args))
        return started[-1]

    yield start
    for session in started:
        session.process.terminate()
        session.process.wait(PATIENCE)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_each_save_runs_what_it_affects_in_one_warm_parent(watch):
    session = watch()
    assert session.verdicts() == ALL_PASS, session.output
    parent = session.family()

    assert session.edit("dags/pears.py", "Variable.get('colour')", "'red'") == ["test_pears FAILED"]
    assert session.edit("dags/prices.py", "1", "2") == ["test_pears FAILED", "test_price PASSED", "test_apples FAILED"]
    assert session.edit("dags/prices.py", "2", "1") == ["test_apples PASSED", "test_pears FAILED", "test_price PASSED"]
    assert session.edit("dags/pears.py", "'red'", "Variable.get('colour'") == ["test_pears FAILED"]
    assert "SyntaxError" in session.output
    assert session.edit("dags/pears.py", "'colour'", "'colour')") == ["test_pears PASSED"]

    assert session.edit("tests/test_prices.py", "():", "(:") == []
    assert "SyntaxError" in session.output
    assert session.edit("tests/test_prices.py", "(:", "():") == ["test_price PASSED"]
    assert session.edit("fixtures/variables.yaml", "green", "brown") == [*ALL_PASS[:2], "test_pears FAILED"]
    assert session.family() == parent


@pytest.mark.any_airflow
def test_what_airflow_reads_at_import_gets_a_new_parent(watch, tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("environment") / "site-packages"
    site.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(site))
    test = """\
from airflow.configuration import conf

def test_setting():
    assert conf.get("core", "default_timezone") == "Europe/Oslo"
"""
    session = watch("-n", "2", files={"pytest.ini": "[pytest]\n", "dags/empty.py": "", "tests/test_it.py": test})
    assert session.verdicts() == ["test_setting FAILED"], session.output
    [parent] = session.family()

    session.save("pytest.ini", "[pytest]\ndagtest_env = AIRFLOW__CORE__DEFAULT_TIMEZONE=Europe/Oslo\n")
    assert session.verdicts() == ["test_setting PASSED"], session.output
    assert has_ended(parent)

    session.save("config/airflow_local_settings.py", "def (")
    assert session.verdicts() == []
    assert "SyntaxError" in session.output
    session.save("config/airflow_local_settings.py", "")
    assert session.verdicts() == ["test_setting PASSED"], session.output

    [parent] = session.family()
    (site / "new_package.py").touch()
    assert session.verdicts() == ["test_setting PASSED"], session.output
    assert has_ended(parent)

    session.save("tests/conftest.py", "import os\nos._exit(7)\n")
    assert session.verdicts() == []
    assert "without a verdict" in session.output
    (session.root / "tests/conftest.py").unlink()
    assert session.verdicts() == ["test_setting PASSED"]


@pytest.mark.any_airflow
def test_files_that_tests_write_do_not_keep_it_running(watch, tmp_path):
    test = "import uuid\n\ndef test_writes():\n    open(f'{uuid.uuid4()}.csv', 'w').close()\n"
    session = watch(files={"dags/empty.py": "", "tests/test_it.py": test})
    assert session.verdicts() == session.verdicts() == ["test_writes PASSED"]
    time.sleep(2)
    assert len(list(tmp_path.glob("*.csv"))) == 2


@pytest.mark.any_airflow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_no_process_is_left_when_it_is_stopped_in_a_test(watch, stop):
    test = "import subprocess, time\n\ndef test_hangs():\n    subprocess.Popen(['sleep', '600'])\n    time.sleep(600)\n"
    session = watch(files={"dags/empty.py": "", "tests/test_it.py": test})
    eventually(lambda: len(session.family()) == 3 and session.family()[-1].name() == "sleep")
    family = session.family()

    session.process.send_signal(stop)

    assert session.process.wait(PATIENCE) == (0 if stop == signal.SIGINT else -stop)
    eventually(lambda: all(map(has_ended, family)))


@pytest.mark.any_airflow
def test_outside_a_dag_repository_it_is_wrong_use(tmp_path):
    result = subprocess.run([DAGTEST, "watch"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "no dags folder" in result.stderr


@pytest.mark.parametrize(
    ("changed", "runs"),
    [
        ("dags/a.py", {"a", "opaque"}),
        ("fixtures/http/b/default.yaml", {"b", "opaque"}),
        ("tests/test_a.py", {"a"}),
        ("tests/test_new.py", set()),
        ("dags/new.py", {"a", "b", "opaque"}),
        ("dags/query.sql", {"a", "b", "opaque"}),
        ("fixtures/variables.yaml", {"a", "b", "opaque"}),
        ("conftest.py", {"a", "b", "opaque"}),
    ],
)
def test_which_known_tests_a_change_makes_due(tmp_path, changed, runs):
    project = Project.from_settings(tmp_path, {})
    uses = {"a": ["dags/a.py", "fixtures/variables.yaml"], "b": ["fixtures/http/b"], "opaque": []}
    files = {name: project.root / f"tests/test_{name}.py" for name in uses}
    history = {
        file: {name: Known({file, *(project.root / path for path in uses[name])}, opaque=not uses[name], due=False)}
        for name, file in files.items()
    }

    mark_due(history, {project.root / changed}, project)

    assert {name for name, file in files.items() if file not in history or history[file][name].due} == runs
