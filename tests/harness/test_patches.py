"""The registry of patches, and what a Patch does."""

import importlib
import pickle
import re
import sys
from types import SimpleNamespace

import pytest
from commands import REPOSITORY

from dagtest import DagtestError, patching
from dagtest.patching import mends, speeds_up

APPLY_AND_UNDO = """
import importlib.util, inspect, sys
from unittest.mock import MagicMock
from dagtest.sandbox.files.home import AirflowHome

AirflowHome().enforce()
from dagtest.adapter.registry import all_patches

def is_installed(module):
    try:
        return importlib.util.find_spec(module.rpartition(".")[0] or module) is not None
    except ModuleNotFoundError:
        return False

for patch in all_patches():
    module = patch.target.partition(":")[0]
    if not is_installed(module):
        print("not installed:", module.removeprefix("airflow.providers.").partition(".")[0])
        continue
    assert patch.reason.endswith("."), patch.target
    assert patch.is_open, f"The shortcut {patch.target} is closed"
    owner, name = patch.find()
    assert sys.modules[module].__spec__, f"{module} is only an alias, of whose import a patch does not hear"
    read = lambda: inspect.getattr_static(owner, name, None) if name != "__class__" else type(owner)
    before = read()
    if patch.build:
        wanted = inspect.signature(patch.build).parameters.values()
        state = [MagicMock() for each in wanted if each.default is each.empty][1:]
        with patch.apply(*state):
            assert read() is not before, patch.target
        assert read() is before or name == "__new__", patch.target
    print("ok:", patch.target)

import http.client
assert http.client.HTTPConnection("host").host == "host"
"""
# The tests of the guard use stand-ins for these.
OPTIONAL = {"MySQLdb", "mysql", "pymssql", "pyodbc", "confluent_kafka", "psycopg", "httpx2", "grpc"}
OPTIONAL |= {"cncf", "docker", "sftp", "ssh", "slack", "amazon", "google"}  # Providers, in tests/services.
OPTIONAL |= {"asyncpg", "asyncssh", "fakesnow", "moto", "pandas", "paramiko", "snowflake"}  # tests/services
OPTIONAL |= {"pyarrow", "polars", "duckdb", "urllib3", "urllib3_future"}
OPTIONAL |= {"_interpreters"}  # From Python 3.13.


def test_every_patch_is_applied_and_undone(repo):
    done = repo.python("-c", APPLY_AND_UNDO)

    assert done.returncode == 0, done.stdout
    assert done.stdout.count("ok:") > 60
    assert set(re.findall(r"not installed: (\w+)", done.stdout)) <= OPTIONAL


@pytest.mark.any_airflow
def test_the_package_patches_in_no_other_way():
    sources = {path.name: path.read_text() for path in (REPOSITORY / "src").rglob("*.py")}

    assert [
        name for name, text in sources.items() if re.search(r"import patch\b|\bpatch\.(object|multiple)", text)
    ] == []


@pytest.mark.any_airflow
def test_the_registry_can_be_listed_and_leaves_the_home_folder_alone(repo, tmp_path):
    done = repo.python("-m", "dagtest.adapter.registry", env={"HOME": str(tmp_path)})

    assert "time:sleep\n    Mends: " in done.stdout
    assert "\n    Speeds up: " in done.stdout
    assert not (tmp_path / "airflow").exists()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """An installed package that nothing has imported yet."""
    name = re.sub(r"\W", "_", tmp_path.name)
    (folder := tmp_path / "site-packages" / name).mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "client.py").write_text(
        "def send(): return 'real'\nclass Pool:\n  @classmethod\n  def size(cls): return 1"
    )
    monkeypatch.syspath_prepend(folder.parent)
    monkeypatch.setattr(patching, "REGISTRY", [])
    return SimpleNamespace(name=name, load=lambda: importlib.import_module(f"{name}.client"))


def shout(real, *args):
    """It is too quiet."""
    return f"{real(*args)}!"


@pytest.mark.any_airflow
def test_a_patch_waits_for_the_import_and_can_be_undone(library):
    with mends(f"{library.name}.client:send")(shout).apply_on_import():
        assert library.name not in sys.modules
        assert pickle.loads(pickle.dumps(library.load().send))() == "real!"
        with mends(f"{library.name}.client:Pool.size")(shout).apply():
            assert library.load().Pool().size() == "1!"

    assert (library.load().send(), library.load().Pool.size()) == ("real", 1)


@pytest.mark.any_airflow
@pytest.mark.parametrize("target", ["client:post", "client:Session.send", "moved:send"])
def test_a_library_that_has_moved_a_target_is_refused_when_it_is_imported(library, target):
    mends(f"{library.name}.{target}")(shout).apply_on_import()

    with pytest.raises(DagtestError, match=f"must patch {library.name}.{target}.*It is too quiet"):
        library.load()


@pytest.mark.any_airflow
def test_a_shortcut_with_no_target_closes(library):
    shortcut = speeds_up(f"{library.name}.client:post")(shout)

    with shortcut.apply_on_import():
        assert not hasattr(library.load(), "post")
        assert not shortcut.is_open


@pytest.mark.any_airflow
def test_an_untested_airflow_gets_one_warning(repo):
    repo.dag("one", "with DAG('one', schedule=None): task(lambda: 1, task_id='it')()")
    repo.write("older.py", "import dagtest.versions\ndagtest.versions.UNTESTED = (2, 0)")
    repo.write("test_it.py", "def test_a(run_dag): run_dag('one')\ndef test_b(run_dag): run_dag('one')")

    for done in (
        repo.python("-c", "import older, pytest; pytest.console_main()", "-q"),
        repo.python("-c", "import older, dagtest.cli; dagtest.cli.main(['run', 'one'])"),
    ):
        assert re.search("2 passed|success", done.stdout), done.stdout
        assert done.stdout.count("is newer than any") == 1
