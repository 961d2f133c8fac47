"""Sockets, C drivers and child processes. Every address here is a loopback port that the test itself has opened."""

import asyncio
import contextlib
import importlib
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from network import dag_code, guarded, listening, serving

from dagtest.errors import DagtestError
from dagtest.sandbox.guard import Caller
from dagtest.sandbox.hosts import AllowedHosts
from dagtest.sandbox.network import children, seccomp
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.playback import Playback

pytestmark = pytest.mark.any_airflow
needs_seccomp = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can watch any child")


def connect(port):
    socket.create_connection(("127.0.0.1", port)).close()


def connect_quietly(port):
    with contextlib.suppress(Exception):
        connect(port)


def connect_in_thread(port):
    with ThreadPoolExecutor() as pool:
        pool.submit(connect, port).result()


def connect_with_asyncio(port):
    asyncio.run(asyncio.open_connection("127.0.0.1", port))


def connect_ex(port):
    with socket.socket() as sock:
        sock.connect_ex(("127.0.0.1", port))


def connect_psycopg2(port):
    import psycopg2

    psycopg2.connect(host="127.0.0.1", port=port, password="hunter2-db", connect_timeout=1)


def connect_psycopg2_by_url(port):
    import psycopg2

    psycopg2.connect(f"postgresql://me:hunter2-db@127.0.0.1:{port}/db?connect_timeout=1")


def connect_psycopg(port):
    pytest.importorskip("psycopg").connect(f"host=127.0.0.1 port={port} connect_timeout=1")


def connect_async_psycopg(port):
    asyncio.run(pytest.importorskip("psycopg").AsyncConnection.connect(host="127.0.0.1", port=port, connect_timeout=1))


def connect_grpc(port):
    import grpc

    grpc.channel_ready_future(grpc.insecure_channel(f"dns:///127.0.0.1:{port}")).result(1)


@pytest.mark.parametrize("record", ["no", "missing"])
@pytest.mark.parametrize(
    "attempt",
    [
        *(connect, connect_ex, connect_in_thread, connect_with_asyncio),
        *(connect_psycopg2, connect_psycopg2_by_url, connect_psycopg, connect_async_psycopg, connect_grpc),
    ],
)
def test_a_connection_is_stopped_before_it_is_made(attempt, record, tmp_path):
    with listening() as target:
        with dag_code(tmp_path, record) as traffic, pytest.raises(DagtestError):
            attempt(target.port)
        assert not target.was_reached()
    [violation] = traffic.violations
    assert f"task 'fetch' of DAG 'd' tried to reach {target.address}" in violation
    assert "dagtest_allow_hosts" in violation
    assert "hunter2" not in violation


@pytest.mark.parametrize(
    ("module", "source", "call"),
    [
        ("pymssql", "def connect(*a, **k): pass", "connect(server='127.0.0.1', port='PORT')"),
        ("pyodbc", "def connect(*a, **k): pass", "connect('DRIVER={x};Server=tcp:127.0.0.1,PORT;PWD=x')"),
        ("confluent_kafka", "class Producer(dict): pass", "Producer({'bootstrap.servers': 'ssl://127.0.0.1:PORT'})"),
        ("MySQLdb.connections", "class Connection(dict): pass", "Connection(host='127.0.0.1', port=PORT)"),
    ],
)
def test_a_driver_is_watched_from_when_it_is_imported(module, source, call, tmp_path, monkeypatch):
    """These drivers are not installed, so each is a stand-in that takes the same arguments."""
    path = tmp_path.joinpath(*module.split(".")).with_suffix(".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with listening() as target, dag_code(tmp_path), mock.patch.dict(sys.modules):
        driver = importlib.import_module(module)
        with pytest.raises(DagtestError, match=f"{target.address} through {module.partition('.')[0]}"):
            eval(call.replace("PORT", str(target.port)), vars(driver))


def test_datagrams_unix_sockets_and_lookups_are_stopped(tmp_path):
    with listening(socket.SOCK_DGRAM) as target, tempfile.TemporaryDirectory() as folder:
        with socket.create_server(f"{folder}/s", family=socket.AF_UNIX), dag_code(tmp_path) as traffic:
            with socket.socket(type=socket.SOCK_DGRAM) as sock, pytest.raises(DagtestError, match=target.address):
                sock.sendto(b"metric", ("127.0.0.1", target.port))
            with socket.socket(socket.AF_UNIX) as sock, pytest.raises(DagtestError, match=f"{folder}/s"):
                sock.connect(f"{folder}/s")
            with pytest.raises(DagtestError, match=r"db\.invalid:5432"):
                socket.getaddrinfo("db.invalid", 5432, flags=socket.AI_NUMERICHOST)  # Never asks a name server.
            with contextlib.suppress(socket.gaierror):
                socket.getaddrinfo(socket.gethostname(), None, flags=socket.AI_NUMERICHOST)
        assert not target.was_reached()
    assert len(traffic.violations) == 3


def test_only_the_allowed_port_is_let_through(tmp_path):
    with listening() as allowed, listening() as other:
        with dag_code(tmp_path, allow=[f"localhost:{allowed.port}"]) as traffic:
            connect(allowed.port)
            for _ in range(3):
                connect_quietly(other.port)
        assert (allowed.was_reached(), other.was_reached()) == (True, False)
    assert len(traffic.violations) == 1


@pytest.mark.parametrize(
    ("entry", "host", "port", "expected"),
    [
        ("DB", "db", 1, True),
        ("db:5432", "db", 5433, False),
        ("db", "db2", 5432, False),
        ("::1", "localhost", 1, True),
        ("[::1]:5432", "127.0.0.1", 5432, True),
        ("http://localhost:9000/", "::1", 9000, True),
        ("/run/postgresql", "/run/postgresql/.s.PGSQL.5432", None, True),
        ("/run/post", "/run/postgresql/.s.PGSQL.5432", None, False),
    ],
)
def test_what_an_entry_allows(entry, host, port, expected):
    assert AllowedHosts([entry]).may_reach(host, port) is expected


def test_an_allowed_name_allows_its_addresses(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: [(0, 0, 0, "", ("127.0.0.2", 0))])
    allowed = AllowedHosts(["db:5432"])
    assert [allowed.may_reach(*each) for each in [("127.0.0.2", 5432), ("127.0.0.2", 1), ("127.0.0.3", 5432)]] == [
        True,
        False,
        False,
    ]
    with pytest.raises(DagtestError, match="takes host or host:port, not 'db:port'"):
        AllowedHosts(["db:port"])


def test_the_tests_own_threads_are_free_but_a_tasks_thread_never_is(tmp_path):
    with listening() as target, ThreadPoolExecutor(1) as own, ThreadPoolExecutor(1) as left_behind:
        own.submit(int).result()
        with dag_code(tmp_path) as traffic:
            own.submit(connect, target.port).result()
            left_behind.submit(int).result()
        assert target.was_reached()
        assert traffic.violations == []
        with pytest.raises(DagtestError):
            left_behind.submit(connect, target.port).result()
        connect(target.port)


def test_a_live_run_may_reach_anything(tmp_path):
    scrubber, caller = Scrubber(), Caller("task", "t", [])
    tape = Playback(scrubber, live=True)
    with listening() as target, serving({"/": (200, [], b"real")}) as server:
        with guarded(tape, caller) as traffic:
            connect(target.port)
            assert subprocess.check_output(["curl", "-s", "--noproxy", "*", server.url]) == b"real"
            assert urllib.request.urlopen(server.url).read() == b"real"
        assert target.was_reached()
    assert (traffic.violations, [request.status for request in caller.requests]) == ([], [200])
    assert list(tmp_path.iterdir()) == []


def with_system(command):
    os.system(command)


def with_posix_spawn(command):
    os.waitpid(os.posix_spawnp("sh", ["sh", "-c", command], os.environ), 0)


def with_an_empty_environment(command):
    subprocess.run(["sh", "-c", command], env={}, preexec_fn=os.setsid, check=False)


def with_asyncio(command):
    async def run():
        await (await asyncio.create_subprocess_shell(command)).wait()

    asyncio.run(run())


def with_multiprocessing(command):
    (process := multiprocessing.get_context("spawn").Process(target=subprocess.getoutput, args=[command])).start()
    process.join()


@pytest.mark.parametrize(
    "spawn",
    [
        subprocess.getoutput,
        with_system,
        with_posix_spawn,
        with_an_empty_environment,
        with_asyncio,
        with_multiprocessing,
    ],
)
def test_on_any_system_a_child_that_honours_proxies_is_stopped(spawn, tmp_path, monkeypatch):
    monkeypatch.setattr(seccomp, "watch_this_thread", lambda: None)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with listening() as plain, listening() as secure:
        with dag_code(tmp_path) as traffic:
            spawn(f"curl -sm1 http://me:pw@{plain.address}/x?token=abc; curl -sm1 https://{secure.address}")
        assert (plain.was_reached(), secure.was_reached()) == (False, False)
    assert [violation.partition(",")[0] for violation in traffic.violations] == [
        f"task 'fetch' of DAG 'd' tried to reach {target.address} through a child process" for target in (plain, secure)
    ]
    assert os.environ["NO_PROXY"] == "127.0.0.1"


@needs_seccomp
@pytest.mark.parametrize(
    ("kind", "command"),
    [
        (socket.SOCK_STREAM, "curl -sm1 --noproxy '*' http://127.0.0.1:PORT"),
        (socket.SOCK_STREAM, "env -i bash -c '(echo hi > /dev/tcp/127.0.0.1/PORT)'"),
        (socket.SOCK_DGRAM, "bash -c 'echo hi > /dev/udp/127.0.0.1/PORT'"),
        (socket.SOCK_DGRAM, """PYTHON -Sc 'import socket; socket.socket(2, 2).sendto(b"x", ("127.0.0.1", PORT))'"""),
        (
            socket.SOCK_DGRAM,
            """PYTHON -Sc 'import socket as s; s.socket(2, 2).sendmsg([b"x"], [], 0, ("127.0.0.1", PORT))'""",
        ),
    ],
)
def test_on_linux_any_child_is_stopped(kind, command, tmp_path):
    with listening(kind) as target:
        command = command.replace("PORT", str(target.port)).replace("PYTHON", sys.executable)
        with dag_code(tmp_path) as traffic:
            assert subprocess.getstatusoutput(command)[0] != 0
        assert not target.was_reached()
        with dag_code(tmp_path, allow=[target.address]) as allowing:
            subprocess.getoutput(command)
        assert target.was_reached()
    [violation] = traffic.violations
    assert f"{target.address} through a child process" in violation
    assert allowing.violations == []


@needs_seccomp
def test_a_childs_lookup_is_reported_by_the_name_that_it_asks_for(tmp_path, monkeypatch):
    query = r"\0\1\1\0\0\1\0\0\0\0\0\0\2db\7invalid\0\0\1\0\1"
    with listening(socket.SOCK_DGRAM) as resolver:
        monkeypatch.setattr(children, "_DNS_PORT", resolver.port)
        with dag_code(tmp_path) as traffic:
            subprocess.run(
                ["bash", "-c", f"exec 3<>/dev/udp/127.0.0.1/{resolver.port}; printf '{query}' >&3; cat <&3"], check=True
            )
        assert not resolver.was_reached()
    [violation] = traffic.violations
    assert "tried to reach db.invalid through a child process" in violation


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_tells_of_what_it_was_stopped_from(tmp_path):
    with listening() as target:
        with dag_code(tmp_path) as traffic:
            (process := multiprocessing.get_context("fork").Process(target=connect_quietly, args=[target.port])).start()
            process.join()
        assert not target.was_reached()
    [violation] = traffic.violations
    assert target.address in violation


def test_a_fork_server_that_is_running_already_hides_nothing(tmp_path):
    def call(command):
        (process := multiprocessing.get_context("forkserver").Process(target=os.system, args=[command])).start()
        process.join()

    call("true")
    for _ in ("one run", "the next"):
        with listening() as target:
            with dag_code(tmp_path) as traffic:
                call(f"curl -sm1 http://{target.address}")
            assert not target.was_reached()
        [violation] = traffic.violations
        assert target.address in violation
    with listening() as target:
        call(f"curl -sm1 --noproxy '*' http://{target.address}")
        assert target.was_reached()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Python has no subinterpreters")
def test_a_subinterpreter_is_refused(tmp_path):
    from concurrent.futures import BrokenExecutor, InterpreterPoolExecutor

    with listening() as target:
        with dag_code(tmp_path) as traffic, InterpreterPoolExecutor(1) as pool, pytest.raises(BrokenExecutor):
            pool.submit(exec, f"import socket; socket.create_connection(('127.0.0.1', {target.port}))").result()
        assert not target.was_reached()
    [violation] = traffic.violations
    assert "tried to start a subinterpreter" in violation


def test_a_child_without_network_works_as_usual_and_leaves_nothing_behind(tmp_path):
    before = set(threading.enumerate())
    with dag_code(tmp_path) as traffic:
        done = subprocess.run(
            "id -u; echo $A; cat; exit 3", shell=True, input=b"in", capture_output=True, env={"A": "b"}
        )
        with pytest.raises(FileNotFoundError):
            subprocess.run([tmp_path / "nothing"], check=False)
    assert (done.returncode, done.stdout, traffic.violations) == (3, b"%d\nb\nin" % os.getuid(), [])
    assert pickle.loads(pickle.dumps(os.system)) is os.system
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    with listening() as target:
        subprocess.run(["bash", "-c", f"echo > /dev/tcp/127.0.0.1/{target.port}"], check=True)
