"""What the services for SQL databases have in common."""

import importlib.util
from collections.abc import Callable, Hashable
from datetime import UTC, datetime
from pathlib import Path

from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.sandbox.time.fibers import Fibers
from dagtest.services.service import Connection, Service, refusal
from dagtest.services.sql.statements import Statement, effect_of


class SqlService(Service):
    dialect: str  # Also the name of its extra, and of the service in its effects.
    needs: tuple[str, ...]

    def key(self, connection: Connection) -> Hashable:
        """Equal for the connections that are one database."""
        raise NotImplementedError

    def require_extra(self) -> None:
        if missing := [name for name in self.needs if not importlib.util.find_spec(name)]:
            raise refusal(
                f"The {self.dialect} stand-in needs {missing[0]}: pip install 'dagtest[{self.dialect}]'. "
                "To reach a test server of your own instead, add its host to dagtest_allow_hosts."
            )

    def is_allowed(self, host: str, port: int | None) -> bool:
        return bool((guard := current_guard()) and guard.allowed.may_reach(host, port))

    def now(self) -> datetime:
        return self.surroundings.now() or datetime.now(UTC)

    def seed_files(self, key: Hashable) -> list[Path]:
        """Without what editors leave beside them. A file that two connections both have counts once."""
        folders = [self.data_folder(each) for each in self.connections if self.key(each) == key]
        found = (path for folder in folders if folder for path in folder.iterdir() if path.name[0] not in ".~")
        wanted = sorted((path for path in found if path.suffix.lower() in (".sql", ".csv")), key=lambda p: (p.name, p))
        return list({(path.name, path.read_bytes()): path for path in wanted}.values())

    def note(self, statement: Statement) -> None:
        if self.surroundings.in_a_run and current_guard() and (effect := effect_of(statement, self.dialect)):
            note_effect(self.dialect, *effect, sql=statement.sql)


def when_task_ends(call: Callable[[], object]) -> None:
    """A worker's sessions end with its process, and their locks and open transactions with them."""
    if current_guard() and Fibers.active and Fibers.active.current:
        Fibers.active.current.at_end.callback(call)
