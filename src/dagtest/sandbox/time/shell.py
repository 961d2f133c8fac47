"""`sleep` in a bash command, on the run's clock. The shell asks for the time to pass, and waits to be told it has."""

import os
import re
import select
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

# A command that reads the clock, or starts something beside itself, may count on real time passing.
_NEEDS_REAL_TIME = re.compile(r"(?<![&>|])&(?![&>])|\b(date|SECONDS|EPOCH\w+|time|timeout|nohup|coproc|docker|curl)\b")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_FUNCTION = (
    'sleep() {{ [[ $# == 1 && $1 =~ ^[0-9]*[.]?[0-9]+[smhd]?$ ]] || {{ command sleep "$@"; return; }}; '
    'echo "$1" >&{ask}; kill -URG {pid}; read -r -u {answer} _ || exit; }}; '
)


class ShellSleeps:
    def __init__(self) -> None:
        (self._asked, ask), (answer, self._answer) = os.pipe(), os.pipe()
        os.set_blocking(self._asked, False)
        self.descriptors = ask, answer
        for descriptor in (self._asked, ask, answer, self._answer):
            weakref.finalize(self, os.close, descriptor)

    @staticmethod
    def fits(command: Any) -> bool:
        """Whether this is `bash -c SCRIPT`, with a sleep that nothing real depends on."""
        if not (isinstance(command, list) and len(command) == 3 and str(command[0]).endswith("bash")):
            return False
        return command[1] == "-c" and "sleep" in command[2] and not _NEEDS_REAL_TIME.search(command[2])

    def wire(self, command: list[str]) -> list[str]:
        ask, answer = self.descriptors
        return [*command[:2], _FUNCTION.format(ask=ask, answer=answer, pid=os.getpid()) + command[2]]

    def is_asking(self) -> bool:
        poll = select.poll()
        poll.register(self._asked, select.POLLIN)
        return bool(poll.poll(0))

    def serve(self, sleep: Callable[[float], None]) -> None:
        with suppress(BlockingIOError):
            for text in os.read(self._asked, 4096).decode().split():
                sleep(float(text.rstrip("smhd")) * _SECONDS_IN.get(text[-1], 1))
                os.write(self._answer, b"\n")
