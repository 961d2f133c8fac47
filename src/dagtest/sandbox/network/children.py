"""Keeps the processes that DAG code starts off the network and the user's files, and learns what they tried.

Everywhere, their proxy variables point at a proxy that refuses all. On Linux the kernel also asks before any connects
or changes a file.
"""

import contextlib
import errno
import functools
import os
import re
import selectors
import shlex
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from dagtest.errors import DagtestError
from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.files import landlock
from dagtest.sandbox.files.home import child_defaults
from dagtest.sandbox.guard import Guard, current_guard, network_guard
from dagtest.sandbox.hosts import is_own_name, show
from dagtest.sandbox.network import seccomp
from dagtest.sandbox.own_work import own_sockets

Environ = dict[str, str]
_PROXIES = ["http_proxy", "https_proxy", "all_proxy", "ftp_proxy", "grpc_proxy"]
_REFUSAL = b"HTTP/1.1 403 Stopped by dagtest\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_DNS_PORT = 53
_starting = threading.local()
GUARD_CHILDREN = PatchGroup()


class ChildWatcher:
    """Watches one child and all of its descendants, from a thread of its own."""

    def __init__(self, guard: Guard) -> None:
        self._guard, self._allowed = guard, guard.allowed
        self._writable, who = guard.writable, guard.caller().name
        self._report = functools.partial(guard.refuse, who, through="a child process")
        self._report_change = functools.partial(guard.refuse_change, who, through="a child process")

    def start(self, spawn: Callable[[Environ], Any]) -> Any:
        """Call `spawn` with the variables that the child must get, and give back what it gives."""
        proxy = socket.create_server(("127.0.0.1", 0))
        self._proxy_address = proxy.getsockname()
        environ = dict.fromkeys(_PROXIES, f"http://{show(*self._proxy_address)}")
        environ["no_proxy"] = ",".join(self._allowed.hosts)
        environ |= {name.upper(): value for name, value in environ.items()}
        environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"  # Else even a pip that installs nothing calls home.
        result: Future[Any] = Future()
        listener: Future[int | None] = Future()

        # A filter can never be lifted, but it binds only the thread that sets it, and what that thread starts.
        def spawn_under_filter() -> None:
            _starting.now = True
            try:
                try:
                    listener.set_result(seccomp.watch_this_thread())
                finally:
                    listener.cancel()
                landlock.confine_this_thread(self._writable, is_watched=listener.result() is not None)
                result.set_result(spawn(environ))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=self._serve, args=[proxy, listener], daemon=True).start()
        (spawner := threading.Thread(target=spawn_under_filter, daemon=True)).start()
        spawner.join()
        return result.result()

    def _serve(self, proxy: socket.socket, promised: "Future[int | None]") -> None:
        with selectors.DefaultSelector() as self._selector:
            self._selector.register(proxy, selectors.EVENT_READ, self._accept)
            if (listener := promised.result()) is not None:
                self._selector.register(listener, selectors.EVENT_READ, self._answer)
            while True:
                ready = self._selector.select(1)
                if self._guard.is_over if listener is None else seccomp.is_over(listener):
                    break
                for key, _ in ready:
                    with contextlib.suppress(OSError):  # The child has gone.
                        key.data(key.fileobj)
            for key in self._selector.get_map().values():
                key.fileobj.close() if isinstance(key.fileobj, socket.socket) else os.close(key.fd)

    def _accept(self, proxy: socket.socket) -> None:
        self._selector.register(proxy.accept()[0], selectors.EVENT_READ, self._refuse_request)

    def _refuse_request(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        with client:
            if line := re.match(rb"\S+ (?:(\w+)://(?:[^/\s]*@)?)?([^/?\s]+)", client.recv(65536)):
                address = line[2].decode(errors="replace")
                port = {b"http": ":80", b"https": ":443"}.get(line[1], "")
                self._report(address if re.search(r":\d+$", address) else address + port)
                client.sendall(_REFUSAL)

    def _answer(self, listener: int) -> None:
        question = seccomp.Question(listener)
        (self._answer_change if question.is_about_files else self._answer_address)(question)

    def _answer_change(self, question: seccomp.Question) -> None:
        with contextlib.suppress(OSError, OverflowError):  # If its memory is closed to us, Landlock alone decides.
            for change in question.changes():
                if path := self._writable.refused(change, question.pid):
                    self._report_change(change.verb, path)
                    return question.refuse(errno.EACCES)
        return question.allow()

    def _answer_address(self, question: seccomp.Question) -> None:
        try:
            address = question.address()
        except OSError:  # Its memory is closed to us, as that of ssh-agent and gpg is.
            address = "an address that could not be read", None
        is_lookup = address is not None and address[1] == _DNS_PORT
        is_needed = address == self._proxy_address or (is_lookup and self._allowed.names)  # To find allowed hosts.
        if address is None or is_needed or address[0] in own_sockets or self._allowed.may_reach(*address):
            question.allow()
        elif is_lookup and question.is_connect:
            self._selector.register(question.divert(), selectors.EVENT_READ, self._refuse_lookup)
        else:
            if address[1] != 0:  # libc connects to port 0, sending nothing, to choose among a name's addresses.
                self._report(show(*address))
            question.refuse()

    def _refuse_lookup(self, resolver: socket.socket) -> None:
        """The name in a DNS query says more than the address of the name server."""
        self._selector.unregister(resolver)
        with resolver:
            query, labels = resolver.recv(512)[12:], []
            while query and query[0]:
                labels.append(query[1 : 1 + query[0]].decode(errors="replace"))
                query = query[1 + query[0] :]
            if (name := ".".join(labels)) and not is_own_name(name) and not name.endswith(".arpa"):
                self._report(name)


def _popen(start: Any, args: Any, environ: Environ) -> Any:
    return start(*args[:7], _with(args[7], environ), *args[8:])


def _posix_spawn(start: Any, args: Any, environ: Environ) -> Any:
    # It holds the GIL until the child has opened its files, so nobody could answer the kernel about them.
    with contextlib.ExitStack() as opened:
        actions = list(start.keywords.get("file_actions") or ())
        for at, (kind, descriptor, *how) in enumerate(actions):
            if kind == os.POSIX_SPAWN_OPEN:
                opened.callback(os.close, file := os.open(*how))
                actions[at] = os.POSIX_SPAWN_DUP2, file, descriptor
        return start(*args[:2], _with(args[2], environ), file_actions=actions)


def _system(start: Any, args: Any, environ: Environ) -> Any:
    return start(f"export {shlex.join(map('='.join, environ.items()))}; " * bool(environ) + os.fsdecode(args[0]))


def _multiprocessing(start: Any, args: Any, environ: Environ) -> Any:
    return start(b"/usr/bin/env", ["env", *map("=".join, environ.items()), args[0], *args[1][1:]], *args[2:])


def _with(given: Mapping[Any, Any] | None, environ: Environ) -> dict[Any, Any]:
    if given is None:
        return {**os.environ, **environ}
    return child_defaults() | {os.fsdecode(name): value for name, value in given.items()} | environ


def _guard_spawns(target: str, spawn: Callable[[Any, Any, Environ], Any]) -> None:
    @mends(target, GUARD_CHILDREN)
    def start(start: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A child process of DAG code is guarded too."""
        if hasattr(_starting, "now") or not (guard := current_guard()):
            return start(*args, **options)
        call = functools.partial(spawn, functools.partial(start, **options), args)
        return call({}) if guard.mode == "live" else ChildWatcher(guard).start(call)


_guard_spawns("subprocess:Popen._execute_child", _popen)
_guard_spawns("os:system", _system)
_guard_spawns("os:posix_spawn", _posix_spawn)
_guard_spawns("os:posix_spawnp", _posix_spawn)
_guard_spawns("multiprocessing.util:spawnv_passfds", _multiprocessing)


@mends("multiprocessing.forkserver:ForkServer.ensure_running", GUARD_CHILDREN)
def _own_fork_server(ensure: Callable[[Any], None], server: Any) -> None:
    """All later children would have the guard and the environment of whoever started the first."""
    caller = guard.caller() if (guard := current_guard()) else None
    with server._lock:
        if server._forkserver_pid and vars(server).get("dagtest_caller") is not caller:
            os.close(server._forkserver_alive_fd)  # It ends with its last child.
            server._forkserver_pid = None
        server.dagtest_caller = caller
    ensure(server)


@mends("_interpreters:create", GUARD_CHILDREN)
def _refuse_interpreter(create: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """No guard holds in another interpreter."""
    if guard := network_guard():
        who, advice = guard.caller().name, "Use threads or processes, or give the task a result with `stubs`."
        message = f"{who} tried to start a subinterpreter, where dagtest cannot guard it, and was stopped.\n{advice}"
        raise DagtestError(guard.report(who, "a subinterpreter", lambda: message))
    return create(*args, **options)
