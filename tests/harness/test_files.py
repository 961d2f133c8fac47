"""The guard on files. Every file that is aimed at here is one that the test itself has made."""

import contextlib
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from building import BashOperator, dag_of, new_dag
from network import dag_code, guarded

from dagtest import DagtestError
from dagtest.sandbox.guard import Caller
from dagtest.sandbox.network import seccomp
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.playback import Playback

any_airflow = pytest.mark.any_airflow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can confine a child")


def fill(folder):
    (folder / "sub").mkdir(parents=True)
    (folder / "kept").write_text("kept")
    return folder


@pytest.fixture
def outside():
    with tempfile.TemporaryDirectory(dir=Path.home(), prefix="dagtest-test-") as folder:
        yield fill(Path(folder).resolve())


def state(folder):
    stats = {path: path.lstat() for path in (folder, *folder.rglob("*"))}
    return {path: (each.st_mode, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in stats.items()}


def check(attempt, outside, tmp_path):
    """`attempt(folder, spare)` is stopped outside, even if it hides the error, and goes through inside."""
    before, inside = state(outside), fill(tmp_path / "inside")
    with dag_code(tmp_path) as guard, contextlib.suppress(Exception):
        attempt(outside, fill(tmp_path / "one"))
    assert state(outside) == before
    assert guard.violations
    assert guard.violations[0].startswith("task 'fetch' of DAG 'd' tried to ")
    assert f"`{outside}" in guard.violations[0]
    before = state(inside)
    with dag_code(tmp_path) as guard:
        attempt(inside, fill(tmp_path / "two"))
    assert (guard.violations, state(inside) != before) == ([], True)


def in_a_fork(function, *args):
    (process := multiprocessing.get_context("fork").Process(target=function, args=args)).start()
    process.join()


@any_airflow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    "code",
    [
        "(d / 'kept').write_text('x')",
        "open(bytes(d / 'new'), 'ab').close()",
        "os.truncate(d / 'kept', 0)",
        "os.utime(d / 'kept', (1, 1))",
        "os.chmod(d / 'kept', 0o700)",
        "os.fchmod(fd, 0o711)",
        "os.makedirs(d / 'a/b')",
        "os.mkfifo(d / 'pipe')",
        "os.rmdir(d / 'sub')",
        "os.unlink('kept', dir_fd=fd)",
        "os.close(os.open('kept', os.O_WRONLY | os.O_TRUNC, dir_fd=fd))",
        "shutil.rmtree(d, ignore_errors=True); d.mkdir()",
        "shutil.move(d / 'kept', spare / 'taken')",
        "os.replace(spare / 'kept', d / 'kept')",
        "shutil.copy(spare / 'kept', d / 'sub')",
        "os.symlink(spare, d / 'link')",
        "os.link(d / 'kept', spare / 'twin')",
        "os.symlink(d / 'kept', spare / 'link'); (spare / 'link').write_text('x')",
        "os.symlink(d / 'sub', spare / 'link'); os.remove(f'{spare}/link/../kept')",
        "os.remove(f'{spare}/{os.path.relpath(d, spare)}/kept')",
        "sqlite3.connect(d / 'db').execute('create table t(a)').connection.close()",
        "sqlite3.dbapi2.connect(f'file:{d}/db?mode=rwc', uri=True).execute('create table t(a)').connection.close()",
        """sqlite3.connect(':memory:').execute(f"vacuum into '{d}/db'").connection.close()""",
        "with ThreadPoolExecutor() as pool: pool.submit(os.remove, d / 'kept')",
        "in_a_fork(os.remove, d / 'kept')",
    ],
)
def test_python_changes_nothing_outside(code, outside, tmp_path):
    def attempt(folder, spare):
        names = {"d": folder, "spare": spare, "fd": os.open(folder, os.O_RDONLY)}
        try:
            exec(code, globals() | {"shutil": shutil, "ThreadPoolExecutor": ThreadPoolExecutor}, names)
        finally:
            os.close(names["fd"])

    check(attempt, outside, tmp_path)


@any_airflow
@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("pyarrow.parquet", "it.write_table(table, path)"),
        ("pyarrow.parquet", "it.write_to_dataset(table, path)"),
        ("pyarrow.parquet", "from pyarrow import fs; it.write_table(table, path, filesystem=fs.LocalFileSystem())"),
        (
            "pyarrow.parquet",
            "from pyarrow import fs; under = fs.SubTreeFileSystem(path[:-3], fs.LocalFileSystem());"
            "it.write_table(table, 'out', filesystem=under)",
        ),
        ("pyarrow.csv", "it.write_csv(table, output_file=path)"),
        ("pyarrow.ipc", "it.new_file(path, table.schema).close()"),
        ("polars", "it.from_arrow(table).write_parquet(path)"),
        ("polars", "it.from_arrow(table).lazy().sink_csv(path)"),
        ("duckdb", "it.connect(path).close()"),
        ("duckdb", "it.sql('select 1').write_csv(path)"),
        ("duckdb", """rows = table; it.connect().execute(f"copy (select * from rows) to '{path}'")"""),
        ("duckdb", """it.sql(f"attach '{path}' as other; detach other")"""),
    ],
)
def test_a_library_that_writes_in_c_changes_nothing_outside(module, code, outside, tmp_path):
    names = {"it": pytest.importorskip(module), "table": pytest.importorskip("pyarrow").table({"a": [1]})}
    check(lambda folder, _: exec(code, {}, names | {"path": f"{folder}/out"}), outside, tmp_path)


COMMANDS = [
    "rm -f $D/kept || true",
    "cd $D && rm -rf sub",
    "echo x >> $D/kept",
    "mkdir -p $D/a/b",
    "mv $D/kept $SPARE/taken",
    "sed -i s/k/x/ $D/kept",
    "ln -s $D/kept $SPARE/link; echo x > $SPARE/link",
    "env -i find $D -name kept -delete",
]


def shell(command):
    return lambda folder, spare: subprocess.run(command, shell=True, env={"D": folder, "SPARE": spare})


@any_airflow
@on_linux
@pytest.mark.parametrize("command", [*COMMANDS, "chmod 700 $D/kept", "touch -c -d 2020-01-01 $D/kept"])
def test_a_child_changes_nothing_outside(command, outside, tmp_path):
    check(shell(command), outside, tmp_path)


@any_airflow
@on_linux
def test_a_file_that_posix_spawn_opens(outside, tmp_path):
    def attempt(folder, _):
        actions = [(os.POSIX_SPAWN_OPEN, 1, f"{folder}/kept", os.O_WRONLY | os.O_TRUNC, 0o600)]
        os.waitpid(os.posix_spawnp("echo", ["echo"], os.environ, file_actions=actions), 0)

    check(attempt, outside, tmp_path)


@any_airflow
@on_linux
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_landlock_holds_where_seccomp_cannot_watch(outside, tmp_path, monkeypatch):
    monkeypatch.setattr(seccomp, "watch_this_thread", lambda: None)
    before = state(outside)
    with dag_code(tmp_path):
        for number, command in enumerate(COMMANDS):
            shell(command)(outside, fill(tmp_path / str(number)))
        in_a_fork(os.execvp, "rm", ["rm", outside / "kept"])
        assert shell("mv $SPARE/kept $SPARE/sub > /dev/null")(outside, fill(tmp_path / "spare")).returncode == 0
    assert state(outside) == before


@any_airflow
def test_what_harms_nothing_is_let_through(outside, tmp_path):
    (outside / "helper.py").touch()
    sqlite3.connect(outside / "db").close()
    script = f"""set -e; mkdir -p {outside}/sub; echo > /dev/null; echo > /dev/stderr; echo | tee >(cat)
        ln -s {outside}/kept link; touch -h link; cp -a link twin; rm link twin; cp {outside}/kept .
        {sys.executable} -Sc 'import sys; sys.path.append("{outside}"); import helper'"""
    with dag_code(tmp_path) as guard:
        outside.mkdir(exist_ok=True)
        shutil.rmtree(outside / "nothing", ignore_errors=True)
        Path(os.devnull).write_text((outside / "kept").read_text())
        (outside / "__pycache__").mkdir()
        sqlite3.connect(f"file:{outside}/db?mode=ro", uri=True).close()
        (tmp_path / "pointer").symlink_to(outside)
        (tmp_path / "pointer").unlink()
        multiprocessing.Lock()
        for descriptor in os.openpty():
            os.close(descriptor)
        subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert guard.violations == []


@any_airflow
def test_a_live_run_may_change_anything_and_probe_its_cloud(outside):
    with guarded(Playback(Scrubber(), live=True), Caller("task")):
        (outside / "sub").rmdir()
        subprocess.run(["rm", outside / "kept"], check=True)
        assert subprocess.check_output("echo $AIRFLOW_HOME", shell=True, env={}).strip()
    assert list(outside.iterdir()) == []


@any_airflow
def test_telemetry_and_cloud_probes_are_off_also_in_a_child_with_its_own_environment(tmp_path):
    command = "echo $DO_NOT_TRACK $AWS_EC2_METADATA_DISABLED $NO_GCE_CHECK $AIRFLOW_HOME"
    with dag_code(tmp_path):
        said = subprocess.check_output(command, shell=True, env={}, text=True)
    assert said.split() == ["true", "true", "true", os.environ["AIRFLOW_HOME"]]


@any_airflow
def test_no_message_advises_allowing_a_metadata_address():
    """Only the text is made. Nothing is looked up or connected to."""
    guard = guarded(Playback(Scrubber()), Caller("task"))
    for address in ("169.254.169.254:80", "[fd00:ec2::254]:80", "metadata.google.internal"):
        message = guard.refuse("task", address)
        assert ("dagtest_allow_hosts" in message, "made-up credentials" in message) == (False, True)
    assert "record it" not in guard.report("task", "GET http://169.254.170.2/v2", lambda: "record it")
    assert "dagtest_allow_hosts" in guard.refuse("task", "metadata.shop.invalid:80")


@on_linux
def test_a_run_fails_until_the_folder_is_mapped_to_itself(repo, outside, run_dag):
    with new_dag() as dag:
        BashOperator(task_id="tidy", bash_command=f"rm -f {outside}/kept || true")
    with pytest.raises(DagtestError, match=f"(?s)task 'tidy'.* delete {outside}/kept .*`{outside} = {outside}`"):
        run_dag(dag, check=False)
    assert (outside / "kept").exists()

    repo.settings["dagtest_paths"] = f"{outside} = {outside}"
    repo.run(dag)
    repo.run(dag_of(lambda: (outside / "sub").rmdir()))
    assert list(outside.iterdir()) == []


def test_plugins_and_local_settings_are_guarded(repo, outside):
    repo.write("plugins/cron.py", f"import cron_helper\nopen('{outside}/a', 'w')")
    repo.write("plugins/cron_helper.py", f"try: open('{outside}/b', 'w')\nexcept Exception: pass")
    repo.write("config/airflow_local_settings.py", f"open('{outside}/c', 'w')")
    repo.dag("d", "with DAG('d', schedule=None): task(lambda: 1, task_id='t')()")
    repo.write(
        "test_it.py",
        """
        from airflow import plugins_manager
        plugins_manager.get_plugin_info()
        def test_one(run_dag): run_dag("d")
        def test_two(run_dag): run_dag("d")
        """,
    )
    before, done = state(outside), repo.pytest()

    assert (state(outside), "2 failed" in done.stdout) == (before, True), done.stdout
    assert f"parsing plugins/cron.py tried to write {outside}/a" in done.stdout
    assert f"parsing plugins/cron_helper.py tried to write {outside}/b" in done.stdout
    assert f"parsing config/airflow_local_settings.py tried to write {outside}/c" in done.stdout


@any_airflow
@on_linux
def test_caches_and_basetemp_are_open_and_the_rest_of_home_is_not(repo, outside):
    repo.write(
        "test_it.py",
        """
        import os, pathlib, subprocess, pytest
        from dagtest import DagtestError
        from dagtest.session.session import Session

        def test_it(tmp_path):
            home = pathlib.Path.home()
            with Session.current._guard_parse(pathlib.Path(__file__)):
                script = "mkdir -p ~/.cache/a ~/.config/matplotlib; cd ~/.cache; echo > f; mv f ~/.config/matplotlib"
                subprocess.run(["sh", "-ec", script], check=True)
                (home / ".cache/a/b").mkdir()
                (tmp_path / "out").touch()
            with pytest.raises(DagtestError, match=".aws"), Session.current._guard_parse(pathlib.Path(__file__)):
                os.system("mkdir ~/.aws")
        """,
    )
    (home := repo.root.parent / "home").mkdir()
    done = repo.pytest(f"--basetemp={outside}/base", env={"HOME": str(home)})

    assert (done.returncode, sorted(path.name for path in home.iterdir())) == (0, [".cache", ".config"]), done.stdout
