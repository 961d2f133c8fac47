"""What the tests of recordings and of the guard share: a loopback server, and DAG code without Airflow."""

import contextlib
import json
import socket
import ssl
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

from dagtest.sandbox.guard import Caller, Guard
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.library import RecordingLibrary
from dagtest.session.session import Session


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            self.body = b""
            while size := int(self.rfile.readline(), 16):
                self.body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        reply = self.server.routes[urlsplit(self.path).path]
        if (reply := reply(self) if callable(reply) else reply) is None:
            self.close_connection = True
            return
        status, headers, body = reply
        if isinstance(body, dict):
            headers, body = [*headers, ("Content-Type", "application/json")], json.dumps(body).encode()
        if isinstance(body, list):
            headers = [*headers, ("Transfer-Encoding", "chunked")]
            body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in [*body, b""])
        else:
            headers = [*headers, ("Content-Length", str(len(body)))]
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_POST = do_PUT = do_HEAD = answer

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(routes, authority=None):
    """`routes` maps a path to (status, headers, body), or to a function of the request that gives that."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.routes, server.seen = routes, []
    server.address = f"127.0.0.1:{server.server_port}"
    server.url = f"{'https' if authority else 'http'}://{server.address}"
    if authority:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        server.routes = {}  # Connections that are kept alive get no more replies either.


@contextlib.contextmanager
def listening(kind=socket.SOCK_STREAM):
    """A loopback port that tells whether anything reached it."""
    with socket.socket(type=kind) as sock:
        sock.bind(("127.0.0.1", 0))
        sock.setblocking(False)
        if kind == socket.SOCK_STREAM:
            sock.listen()

        def was_reached():
            with contextlib.suppress(BlockingIOError):
                return bool(sock.recv(99) if kind == socket.SOCK_DGRAM else sock.accept()[0].close() or True)
            return False

        port = sock.getsockname()[1]
        yield SimpleNamespace(port=port, address=f"127.0.0.1:{port}", was_reached=was_reached, close=sock.close)


def guarded(playback, caller, allow=()):
    guard = Guard(
        playback.mode, playback.scrubber, replace(Session.current.project, allow_hosts=tuple(allow)), lambda: caller
    )
    guard.requests, guard.playback = caller.requests, playback
    Session.current.sandbox.services.http.playbacks[guard] = playback
    return guard


@contextlib.contextmanager
def dag_code(fixtures, record="no", *, env=None, allow=(), name=None, library=None):
    """The block is a task of DAG `d`, in a test that passes unless the block raises."""
    library = library or RecordingLibrary(fixtures, record, announce=lambda line: None)
    scrubber = Scrubber.from_environ(env or {})
    caller = Caller("task 'fetch' of DAG 'd'", "fetch", [])
    try:
        with guarded(library.open("d", name, may_record=True, scrubber=scrubber), caller, allow) as guard:
            yield guard
        library.keep()
    finally:
        library.discard()


def recording(fixtures, text=None, name="default", dag_id="d"):
    path = fixtures / "http" / dag_id / f"{name}.yaml"
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path
