"""The parts of a session that a run works with."""

from typing import NamedTuple

from dagtest.parsing.modules import ProjectModules
from dagtest.parsing.parser import DagParser
from dagtest.project import Project
from dagtest.session.dag_store import DagStore
from dagtest.session.sandbox import Sandbox


class Workspace(NamedTuple):
    project: Project
    sandbox: Sandbox
    modules: ProjectModules
    parser: DagParser
    store: DagStore
