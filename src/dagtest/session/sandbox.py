"""What a process sets up once, since Airflow binds to it for good."""

import locale
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from dagtest.adapter.base import GuardParse
from dagtest.adapter.database import MetadataDatabase
from dagtest.adapter.lookups import Lookups
from dagtest.adapter.migration import migrated_database
from dagtest.adapter.protocol import AirflowAdapter
from dagtest.adapter.site_code import GUARD_SITE_CODE
from dagtest.adapter.startup import Startup, refuse_if_imported
from dagtest.patching import PatchGroup
from dagtest.project import Project
from dagtest.sandbox.files.home import AirflowHome
from dagtest.sandbox.files.writes import GUARD_WRITES, WRITE_AUDITS
from dagtest.sandbox.network.children import GUARD_CHILDREN
from dagtest.sandbox.network.sockets import GUARD_SOCKETS, SOCKET_AUDITS
from dagtest.sandbox.own_work import unguarded
from dagtest.sandbox.process.edge import PROCESS_EDGE
from dagtest.sandbox.time.clock import divert_time
from dagtest.services.files import files_in
from dagtest.services.stand_ins import StandIns
from dagtest.versions import since


class Sandbox:
    def __init__(self, settings: Mapping[str, str], guard_parse: GuardParse, dag_test: Callable[..., Any]) -> None:
        refuse_if_imported()
        # A deployment's encoding is UTF-8, and Airflow 3.4 needs that.
        if locale.getencoding() in ("ANSI_X3.4-1968", "US-ASCII"):
            with suppress(locale.Error):
                locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
        if since(3):
            from dagtest.adapter.v3 import Airflow3 as Adapter
        else:
            from dagtest.adapter.v2 import Airflow2 as Adapter  # type: ignore[assignment]
        self.home = AirflowHome()
        self.database = MetadataDatabase(lambda: migrated_database(settings, self.home.path))
        self.startup = Startup(self.home, self.database)
        self.airflow: AirflowAdapter = Adapter(self.database, guard_parse, dag_test)
        self.lookups = Lookups(self.database)
        divert_time()
        audits = SOCKET_AUDITS | WRITE_AUDITS  # One hook, since Python calls each for every `id()`.
        sys.addaudithook(lambda event, args: event in audits and audits[event](event, args))
        PatchGroup(GUARD_SOCKETS + GUARD_CHILDREN + GUARD_WRITES).apply(on_import=True)
        GUARD_SITE_CODE.apply(guard_parse, on_import=True)
        PROCESS_EDGE.apply()
        self.services = StandIns()

    def meet_connections(self, project: Project) -> None:
        self.services.meet(self.airflow.connections(), project.fixtures / "data")

    def data(self) -> dict[str, Any]:
        """What tasks may have left behind, by name: in the stand-ins, the scratch folders and the variables."""
        folders = self.home.folders.scratch_folders()
        with unguarded():
            files = {f"file {folder / path}": content for folder in folders for path, content in files_in(folder)}
            variables = {f"variable {key}": value for key, value, _ in self.lookups.stored_variables().values()}
            return self.services.snapshot() | files | variables

    def reset(self) -> None:
        self.database.restore()
        self.services.reset()
        self.lookups.deleted.clear()
        self.airflow.forget_file_systems()
