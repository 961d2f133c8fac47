"""asyncssh's server, on a thread of its own. It tells the run what each client does."""

import asyncio
import functools
import logging
import os
import socket
import threading
from datetime import UTC, datetime
from typing import Any

from dagtest.results import Effect
from dagtest.sandbox.guard import Guard

_STUB_IT = "Give the task a result with `stubs`."


@functools.cache
def _shared(asyncssh: Any) -> tuple[asyncio.AbstractEventLoop, Any]:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="dagtest-sftp", daemon=True).start()
    return loop, asyncssh.generate_private_key("ssh-ed25519")


def _is_from_a_client(record: logging.LogRecord) -> bool:
    """The server's lines do not belong in a task's log."""
    return record.threadName != "dagtest-sftp"


def serve(asyncssh: Any, connection: socket.socket, host: Any, guard: Guard | None) -> None:
    """Serve `host`'s files to one client. The classes are made here, since asyncssh need not be installed."""

    def note(action: str, path: bytes | str, **detail: Any) -> None:
        if guard:
            caller, scrub = guard.caller(), guard.scrubber
            target = os.path.normpath("/" + os.fsdecode(path).lstrip("/")) if isinstance(path, bytes) else path
            effect = Effect(caller.task_id, datetime.now(UTC), "sftp", action, scrub.text(target), scrub.data(detail))
            caller.effects.append(effect)

    def refuse(message: str) -> str:
        if guard:
            who = guard.caller().name
            guard.report(who, message, lambda: guard.scrubber.text(f"{who}: {message}"))
        return message

    def run_command(process: Any) -> None:
        note("start", host.name, command=process.command)
        process.stderr.write(refuse(f"dagtest never runs an SSH command, such as {process.command!r}. {_STUB_IT}"))
        process.exit(255)

    class Door(asyncssh.SSHServer):
        def begin_auth(self, username: str) -> bool:
            return False  # Only this process has the other end of the socket.

        def connection_requested(self, *_: Any) -> bool:
            return not refuse(f"The sftp stand-in has no SSH tunnels. {_STUB_IT}")

    class Files(asyncssh.SFTPServer):
        def __init__(self, channel: Any) -> None:
            super().__init__(channel, chroot=bytes(host.root))
            self._written: dict[Any, str] = {}

        def open(self, path: bytes, flags: int, attributes: Any) -> Any:
            writes = flags & asyncssh.FXF_WRITE
            if writes and not os.path.isdir(os.path.dirname(self.map_path(path))):  # noqa: PTH112, PTH120
                hint = "If the real server has its folder, add that to fixtures/data/<conn_id>/, with a .gitkeep in it."
                raise asyncssh.SFTPNoSuchFile(f"No such file: {os.fsdecode(path)}. {hint}")
            file = super().open(path, flags, attributes)
            note("write" if writes else "read", path)
            self._written |= {file: os.fsdecode(path)} if writes else {}
            return file

        def close(self, file: Any) -> None:
            super().close(file)
            host.date(*filter(None, [self._written.pop(file, None)]))

        def scandir(self, path: bytes) -> Any:
            note("read", path)
            return super().scandir(path)

        def remove(self, path: bytes) -> None:
            super().remove(path)
            note("delete", path)

        def rename(self, old: bytes, new: bytes) -> None:
            super().rename(old, new)
            note("delete", old)
            note("write", new)

        def posix_rename(self, old: bytes, new: bytes) -> None:
            super().posix_rename(old, new)
            note("delete", old)
            note("write", new)

        def symlink(self, old: bytes, new: bytes) -> None:  # One could lead out of the folder.
            raise asyncssh.SFTPOpUnsupported(refuse(f"The sftp stand-in has no symbolic links. {_STUB_IT}"))

    async def accept() -> None:
        options = {"server_factory": Door, "sftp_factory": Files, "process_factory": run_command}
        await asyncssh.run_server(connection, server_host_keys=[key], gss_host=None, login_timeout=0, **options)

    loop, key = _shared(asyncssh)
    for name in ("asyncssh", "asyncssh.sftp"):
        logging.getLogger(name).addFilter(_is_from_a_client)
    asyncio.run_coroutine_threadsafe(accept(), loop)
