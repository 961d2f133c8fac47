"""SFTP and SSH, served by asyncssh from a scratch folder for each host. Clients get to it through a socket pair."""

import os
import shutil
import socket
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dagtest.errors import DagtestError, did_you_mean
from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.sandbox.own_work import unguarded
from dagtest.services.files import as_bytes, engine, files_in
from dagtest.services.service import Connection, Service, Surroundings, refusal
from dagtest.services.sftp_server import serve

_CLIENTS = PatchGroup()


class Host:
    """One server's files, which is what `services[conn_id]` gives."""

    def __init__(self, name: str, surroundings: Surroundings) -> None:
        self.name, self.root = name, Path(tempfile.mkdtemp(prefix="dagtest-sftp-"))
        self._surroundings = surroundings
        self._undated: list[Path] = []

    def write(self, path: str, content: str | bytes) -> None:
        (file := self._file(path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(as_bytes(content))
        self.date(path)

    def read(self, path: str) -> bytes:
        if not self._file(path).is_file():
            raise DagtestError(f"There is no file {path!r}. {did_you_mean(path, self.list())}")
        return self._file(path).read_bytes()

    def list(self, prefix: str = "/") -> list[str]:
        paths = (f"/{each.relative_to(self.root)}" for each in self.root.rglob("*") if each.is_file())
        return sorted(path for path in paths if path.startswith("/" + prefix.lstrip("/")))

    def date(self, *paths: str) -> None:
        """Give these files the run's time. Those from before the run get it when the run first looks."""
        self._undated += map(self._file, paths)
        while (now := self._surroundings.now()) and self._undated:
            with suppress(FileNotFoundError):
                os.utime(self._undated.pop(), (now.timestamp(),) * 2)

    def _file(self, path: str) -> Path:
        return self.root / os.path.normpath(f"/{path}").lstrip("/")


class Sftp(Service):
    def start(self) -> None:
        self._hosts: dict[str, Host] = {}
        self._filled: set[str] = set()
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self.at_exit.callback(self.reset)
        _CLIENTS.apply(self, on_import=True)

    def open(self, connection: Connection) -> Host:
        return self._host(str(connection.host).lower())

    def reset(self) -> None:
        for each in list(self._sockets):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        while self._hosts:
            shutil.rmtree(self._hosts.popitem()[1].root, ignore_errors=True)
        self._filled.clear()

    def snapshot(self) -> dict[str, Any]:
        return {name + path: host.read(path) for name, host in self._hosts.items() for path in host.list()}

    def stubbed(self, operator: Any, context: Any) -> None:
        if any(kind.__name__ in ("SSHOperator", "SSHRemoteJobOperator") for kind in type(operator).__mro__):
            hook = vars(operator).get("ssh_hook")
            conn_id = str(getattr(hook, "ssh_conn_id", None) or operator.ssh_conn_id)
            connection = self.surroundings.connections.get(conn_id.lower())
            found = hook.remote_host if hook else connection and connection.host
            note_effect("sftp", "start", operator.remote_host or found or conn_id, command=operator.command)

    def _host(self, name: str) -> Host:
        with unguarded():
            host = self._hosts[name] = self._hosts.get(name) or Host(name, self.surroundings)
            for each in self.connections:
                if str(each.host).lower() == name and each.conn_id not in self._filled:
                    self._filled.add(each.conn_id)
                    for folder in data.rglob("*/") if (data := self.data_folder(each)) else []:
                        if data and folder.is_dir():
                            (host.root / folder.relative_to(data)).mkdir(parents=True, exist_ok=True)
                    for path, content in files_in(data):
                        host.write(path, content)
            host.date()
        return host

    def _stands_in_for(self, name: str, port: int | None) -> bool:
        if not (guard := current_guard()):
            return self.is_asked and name.lower() in self._hosts
        is_known = any(str(each.host).lower() == name.lower() for each in self.connections)
        return self.is_asked and is_known and not guard.allowed.may_reach(name, int(port or 22))

    def _connect(self, name: str) -> socket.socket:
        asyncssh, guard, host = engine("asyncssh", "sftp"), current_guard(), self._host(name.lower())
        if guard and guard.is_forked:
            raise refusal("The sftp stand-in cannot serve a forked process. Use threads, or give the task a stub.")
        ours, theirs = socket.socketpair()
        self._sockets.add(ours)
        with unguarded():
            serve(asyncssh, ours, host, guard)
        return theirs

    @mends("paramiko.client:SSHClient.connect", _CLIENTS)
    def _paramiko(self, connect: Any, client: Any, hostname: str, port: int = 22, *args: Any, **options: Any) -> None:
        """The stand-in takes the place of a connection's host, and asks for no password and no key."""
        if not self._stands_in_for(hostname, port):
            return connect(client, hostname, port, *args, **options)
        client._transport = transport = sys.modules["paramiko"].Transport(self._connect(hostname))
        transport.start_client()
        transport.auth_none("airflow")
        return None

    @mends("asyncssh:connect", _CLIENTS)
    def _asyncssh(self, connect: Any, host: str = "", port: Any = (), **options: Any) -> Any:
        """The same for the client of deferred tasks."""
        if not self._stands_in_for(host, port):
            return connect(host, port, **options)
        nothing_of_the_users = dict.fromkeys(["config", "known_hosts", "client_keys", "agent_path", "gss_host"])
        options = {"username": "airflow", "x509_trusted_certs": None} | nothing_of_the_users
        return connect("127.0.0.1", sock=self._connect(host), **options)  # It would look a name up.

    @mends("airflow.providers.ssh.hooks.ssh:SSHHook.__init__", _CLIENTS)
    def _without_proxy(self, create: Callable[..., None], hook: Any, *args: Any, **options: Any) -> None:
        """A proxy command, perhaps from ~/.ssh/config, would be started before the stand-in is asked."""
        create(hook, *args, **options)
        if self._stands_in_for(hook.remote_host, hook.port):
            hook.host_proxy_cmd = None

    def _read_key(self, read: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """A private key in the fixtures is made up, and the stand-in needs none."""
        try:
            return read(*args, **options)
        except Exception:
            if not (self.is_asked and any(each.extra.get("private_key") in args for each in self.connections)):
                raise
            return None


mends("airflow.providers.ssh.hooks.ssh:SSHHook._pkey_from_private_key", _CLIENTS)(Sftp._read_key)
mends("asyncssh:import_private_key", _CLIENTS)(Sftp._read_key)
