"""`dagtest_paths`. Each project runs in a process of its own, since a namespace is for good."""

import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from dagtest import DagtestError
from dagtest.project import Project
from dagtest.sandbox.files.mounts import DeployedFolders

pytestmark = [pytest.mark.any_airflow, pytest.mark.skipif(sys.platform != "linux", reason="it takes Linux")]

TOP = f"/dagtest-{uuid.uuid4().hex}"
DAG = f"""
    import os, pathlib, subprocess
    os.makedirs("{TOP}/data/out", exist_ok=True)
    SQL = pathlib.Path("{TOP}/airflow/include/load.sql").read_text()
    with DAG("d", schedule=None):
        @task
        def load():
            assert os.listdir("{TOP}/data/out") == []
            subprocess.run("cp ref/load.sql out/copy; chmod 500 out", shell=True, cwd="{TOP}/data", check=True)
        load()
"""
TESTS = f"""
    import pathlib, pytest

    @pytest.mark.parametrize("number", range(4))
    def test_it(run_dag, number):
        data = pathlib.Path("{TOP}/data")
        assert sorted(path.name for path in [*data.iterdir(), *data.glob("in/*")]) == ["a", "b", "in", "ref"]
        (data / "in/left").symlink_to("{TOP}/airflow/include")
        run_dag("d")
        assert pathlib.Path("{TOP}/data/out/copy").read_text() == "select 1"
"""
# Gives up root, or only root's right to mount, and then makes the mounts, as a worker would too.
IN_A_NAMESPACE = f"""
import ctypes, os, pathlib, struct, subprocess, sys, tempfile, threading
from dagtest.project import Project
from dagtest.sandbox.files.mounts import DeployedFolders

libc, is_root = ctypes.CDLL(None), os.getuid() == 0 and sys.argv[1] == "root"
if is_root:
    libc.capget(header := struct.pack("Ii", 0x20080522, 0), held := (ctypes.c_uint * 6)())
    held[0] &= ~(1 << 21)
    libc.capset(header, held)
elif os.getuid() == 0:
    os.setgid(65534), os.setuid(65534), libc.prctl(4, 1, 0, 0, 0)
me = os.getuid()
with tempfile.TemporaryDirectory() as name:
    os.chdir(root := pathlib.Path(name))
    (root / "locked").touch(0o400)
    project = Project.from_settings(root, {{"dagtest_paths": ["{TOP}/a = .", "{TOP}/data"]}})
    if sys.argv[1] == "threaded":
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    DeployedFolders().prepare(project)
    assert (os.getuid(), os.listdir("{TOP}/a"), os.access("locked", os.W_OK)) == (me, ["locked"], is_root)
    subprocess.run(["unshare", "--mount", "touch", "{TOP}/data/x"], check=True)
    if is_root:
        subprocess.run(["touch", "{TOP}/data/y"], user=65534, group=65534, extra_groups=[], check=True)
        assert os.stat("{TOP}/data/y").st_uid == 65534
"""


@pytest.fixture
def deployed(repo):
    lines = [f"{TOP}/airflow = .", f"{TOP}/data", f"{TOP}/data/ref = include", f"{repo.root.parent}/real"]
    lines += [f"{TOP}/data/in/a = include", f"{TOP}/data/in/b", f"{TOP}/airflow/logs"]
    repo.write("pytest.ini", "\n  ".join(["[pytest]\ndagtest_paths =", *lines]))
    kept = [repo.write("include/load.sql", "select 1"), repo.write("../real/kept", "kept")]
    repo.dag("d", DAG)
    yield repo
    assert (Path(TOP).exists(), [path.read_text() for path in kept]) == (False, ["select 1", "kept"])
    assert not (repo.root / "logs").exists()


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
def test_each_test_sees_the_folders_and_an_empty_scratch(deployed, options):
    deployed.write("test_it.py", TESTS)
    done = deployed.pytest(*options)
    assert "4 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("command", [["run", "d"], ["check"]])
def test_the_commands_see_the_folders(deployed, command):
    done = deployed.python("-m", "dagtest", *command)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("who", ["user", "root", "threaded"])
def test_without_the_right_to_mount(repo, who):
    done = repo.python("-c", IN_A_NAMESPACE, who)
    if who == "threaded":
        assert "Put `unshare --map-current-user --keep-caps` before the command" in done.stdout
    else:
        assert done.returncode == 0, done.stdout


def test_a_system_that_forbids_namespaces(deployed):
    """The limit is set in a user namespace of the test's own."""
    forbid = 'echo 0 > /proc/sys/user/max_mnt_namespaces; exec "$@"'
    command = ["unshare", "--map-root-user", "sh", "-ec", forbid, "sh", sys.executable, "-m", "dagtest", "run", "d"]
    done = subprocess.run(command, cwd=deployed.root, capture_output=True, text=True)
    assert (done.returncode, "needs a private mount namespace" in done.stderr) == (2, True), done.stderr


def test_mistakes_and_folders_mapped_to_themselves_make_no_namespace(tmp_path):
    before = Path("/proc/thread-self/ns/mnt").readlink()
    for line, error in {f"{TOP} = nothing": "which is not a folder", str(tmp_path): "that would hide"}.items():
        with pytest.raises(DagtestError, match=error):
            DeployedFolders().prepare(Project.from_settings(tmp_path, {"dagtest_paths": line}))
    DeployedFolders().prepare(Project.from_settings(tmp_path, {"dagtest_paths": f"{tmp_path} = ."}))
    assert Path("/proc/thread-self/ns/mnt").readlink() == before
