"""What a process sets up once, since Airflow binds to it for good."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from dagtest.adapter.base import GuardParse
from dagtest.adapter.database import MetadataDatabase
from dagtest.adapter.lookups import Lookups
from dagtest.adapter.migration import migrated_database
from dagtest.adapter.protocol import AirflowAdapter
from dagtest.adapter.site_code import GUARD_SITE_CODE
from dagtest.adapter.startup import Startup, refuse_if_imported
from dagtest.patching import PatchGroup
from dagtest.sandbox.files.home import AirflowHome
from dagtest.sandbox.files.writes import GUARD_WRITES, audit_writes
from dagtest.sandbox.network.children import GUARD_CHILDREN
from dagtest.sandbox.network.sockets import GUARD_SOCKETS, audit
from dagtest.sandbox.time.clock import divert_time
from dagtest.services.email import EmailService
from dagtest.services.http.clients import HttpService
from dagtest.versions import since


class Sandbox:
    def __init__(self, settings: Mapping[str, str], guard_parse: GuardParse, dag_test: Callable[..., Any]) -> None:
        refuse_if_imported()
        if since(3):
            from dagtest.adapter.v3 import Airflow3 as Adapter
        else:
            from dagtest.adapter.v2 import Airflow2 as Adapter  # type: ignore[assignment]
        self.home = AirflowHome()
        self.database = MetadataDatabase(lambda: migrated_database(settings, self.home.path))
        self.startup = Startup(self.home, self.database)
        self.airflow: AirflowAdapter = Adapter(self.database, guard_parse, dag_test)
        self.lookups = Lookups(self.database)
        self.http = HttpService()
        self.services = [self.http, EmailService()]
        divert_time()
        sys.addaudithook(audit)
        sys.addaudithook(audit_writes)
        PatchGroup(GUARD_SOCKETS + GUARD_CHILDREN + GUARD_WRITES).apply(on_import=True)
        GUARD_SITE_CODE.apply(guard_parse, on_import=True)
        for service in self.services:
            service.start()

    def reset(self) -> None:
        self.database.restore()
        for service in self.services:
            service.reset()
