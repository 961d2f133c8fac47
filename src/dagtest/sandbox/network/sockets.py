"""Sees every way in which this process opens a connection: Python's sockets, and the drivers written in C."""

import os
import re
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.guard import Guard, network_guard
from dagtest.sandbox.own_work import own_sockets

Address = tuple[str, int | None]

_SENDS = frozenset({"socket.connect", "socket.sendto", "socket.sendmsg"})
_EVENTS = _SENDS | {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}
GUARD_SOCKETS = PatchGroup()

postgres_diversions: list[Callable[[str, int | None], str | None]] = []
"""Each gives the folder of the socket that stands in for a host and port, if it has one."""


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if guard := network_guard():
        if event in _SENDS:
            _check(guard, *args)
        elif args[0]:
            guard.check_lookup(os.fsdecode(args[0]), _port(args[1]) if args[1:] else None)


SOCKET_AUDITS = dict.fromkeys(_EVENTS, _audit)


def _check(guard: Guard, sock: socket.socket, address: Any) -> None:
    if sock.family in (socket.AF_INET, socket.AF_INET6) and isinstance(address, tuple):
        guard.check_connection(os.fsdecode(address[0]), address[1])
    elif sock.family == socket.AF_UNIX and address and os.fsdecode(address) not in own_sockets:
        path = os.fsdecode(address)
        guard.check_connection("@" + path[1:] if path[0] == "\0" else os.path.abspath(path), None)  # noqa: PTH100


def _connect(connect: Callable[..., Any], sock: socket.socket, *args: Any) -> Any:
    """Python looks a name up before it raises the audit event, and one that is not found never gets that far."""
    if args and (guard := network_guard()):
        _check(guard, sock, args[-1])
    return connect(sock, *args)


def _guard_driver(addresses: Callable[..., Iterator[Address]], target: str, *more: str) -> None:
    module, _, name = target.partition(":")

    @mends(target, GUARD_SOCKETS)
    def connect(connect: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """This driver opens its sockets in C, where Python does not see them."""
        if guard := network_guard():
            for host, port in addresses(*args["." in name :], **options):
                guard.check_connection(host, port, through=module.partition(".")[0])
        return connect(*args, **options)

    if more:
        _guard_driver(addresses, *more)


def _port(value: object) -> int | None:
    return int(str(value)) if str(value).isdigit() else None


def _host_and_port(text: str, default: int | None) -> Address:
    found = re.fullmatch(r"\[?(.*?)\]?(?:[:,](\d+))?", text.strip(), re.DOTALL)
    assert found
    return found[1], _port(found[2]) or default


def _libpq(given: dict[str, Any]) -> Iterator[Address]:
    def setting(name: str) -> str:
        return str(given.get(name) or os.environ.get(f"PG{name.upper()}", ""))

    hosts = setting("hostaddr") or setting("host") or (setting("service") and f"service {setting('service')}")
    ports = setting("port").split(",")
    for index, host in enumerate(hosts.split(",")):
        port = _port(ports[min(index, len(ports) - 1)]) or 5432
        yield (host, port) if host[:1] not in "/" else (f"{host or '/var/run/postgresql'}/.s.PGSQL.{port}", None)


def _divert_or_check(given: dict[str, Any], driver: str) -> dict[str, str]:
    """The settings that lead to a stand-in. With none for it, the guard decides."""
    for host, port in (each for each in _libpq(given) if each[0] not in own_sockets):  # A client may ask where it is.
        guard, is_default = network_guard(), not (port or given.get("host"))
        name, number = ("localhost", _port(host.rpartition(".")[2])) if is_default else (host, port)
        folders = (divert(name, number) for divert in postgres_diversions)
        if not (guard and guard.allowed.may_reach(host, port)) and (folder := next(filter(None, folders), None)):
            unsecured: dict[str, str] = {name: "disable" for name in ("channel_binding", "gssencmode") if name in given}
            return {"host": folder, "hostaddr": "", "port": str(number), **unsecured}
        if guard:
            guard.check_connection(host, port, through=driver)
    return {}


@mends("psycopg2:_connect", GUARD_SOCKETS)
def _connect_psycopg2(connect: Callable[..., Any], dsn: str, *args: Any, **options: Any) -> Any:
    """This driver opens its sockets in C, where Python does not see them."""
    extensions = sys.modules["psycopg2.extensions"]
    if changes := _divert_or_check(extensions.parse_dsn(dsn), "psycopg2"):
        dsn = extensions.make_dsn(dsn, **changes)
    return connect(dsn, *args, **options)


def _guard_psycopg(target: str) -> None:
    @mends(target, GUARD_SOCKETS)
    def connect(connect: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        """This driver opens its sockets in C, where Python does not see them."""
        conninfo = next((each for each in args if isinstance(each, str)), options.get("conninfo", ""))
        given = sys.modules["psycopg.conninfo"].conninfo_to_dict(conninfo) | {k: v for k, v in options.items() if v}
        return connect(*args, **options | _divert_or_check(given, "psycopg"))


def _grpc(target: str, *args: Any, **options: Any) -> Iterator[Address]:
    if target.startswith("unix:"):
        yield "/" + urlsplit(target).path.lstrip("/"), None
    else:
        yield from (_host_and_port(each, 443) for each in re.sub(r"^(dns|ipv[46]):(//.*/)?", "", target).split(","))


def _mysql(host: str = "", *args: Any, port: int = 0, unix_socket: str = "", **options: Any) -> Iterator[Address]:
    yield (unix_socket, None) if unix_socket else (host or "localhost", _port(port) or 3306)


def _mssql(server: str = "", *args: Any, host: str = "", port: int = 0, **options: Any) -> Iterator[Address]:
    yield _host_and_port(host or server or "localhost", _port(port) or 1433)


def _odbc(text: str = "", *args: Any, **options: Any) -> Iterator[Address]:
    given = {name.strip().lower(): value for name, value in [*re.findall(r"([^;=]+)=([^;]*)", text), *options.items()]}
    if server := next((given[name] for name in ("server", "host", "hostname", "dsn") if name in given), None):
        yield _host_and_port(str(server).removeprefix("tcp:"), _port(given.get("port")))


def _kafka(config: dict[str, Any] | None = None, *args: Any, **options: Any) -> Iterator[Address]:
    servers = ((config or {}) | options).get("bootstrap.servers", "")
    yield from (_host_and_port(each.rpartition("://")[2], 9092) for each in servers.split(",") if each)


def _snowflake(**options: Any) -> Iterator[Address]:
    account = ".".join(str(options[name]) for name in ("account", "region") if options.get(name)) or "*"
    yield options.get("host") or f"{account}.snowflakecomputing.com", _port(options.get("port")) or 443


for _owner in ("", "Connection.", "AsyncConnection."):
    _guard_psycopg(f"psycopg:{_owner}connect")
_guard_driver(_grpc, "grpc._channel:Channel.__init__", "grpc.aio._channel:Channel.__init__")
_guard_driver(_mysql, "MySQLdb.connections:Connection.__init__")
_guard_driver(_mysql, "mysql.connector.connection_cext:CMySQLConnection.connect")
_guard_driver(_mssql, "pymssql:connect")
_guard_driver(_snowflake, "snowflake.connector._internal.connection.connection:ConnectionMixin.__init__")  # From 5.0.
_guard_driver(_odbc, "pyodbc:connect")
_guard_driver(_kafka, *(f"confluent_kafka{name}" for name in (":Producer", ":Consumer", ".admin:AdminClient.__init__")))
for _method in ("connect", "connect_ex", "sendto"):
    mends(f"socket:socket.{_method}", GUARD_SOCKETS)(_connect)
