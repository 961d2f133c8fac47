"""Which files a check of a few files needs too, told from their text."""

import re
from collections.abc import Sequence
from pathlib import Path

from dagtest.checks.findings import source_of
from dagtest.project import Project

_DAG_ID = re.compile(
    r"""(?i)(?:\b(?:dag_id|dag_name) *= *|\bdag\(\s*)["']([\w.-]+)["']|@dag\b(?:(?!\bdef )[\s\S])*def (\w+)"""
)
_ASSET = re.compile(r"\b(?:Asset|Dataset)\([^)]*\)")


def related_files(project: Project, paths: Sequence[Path]) -> list[Path]:
    """Those at and under `paths`, those that import them, and those with a DAG that they name or a like asset."""
    files = filter(Path.is_file, sorted(project.dags.rglob("*")))
    sources = {file: source_of(file) for file in files if file.suffix in (".py", ".zip")}
    asked = [file for file in sources if not {file.resolve(), *file.parents}.isdisjoint(paths)]
    text = "\n".join(map(sources.__getitem__, asked))
    names = {*re.findall(r"""(?<=["'])[\w.-]+(?=["'])|(?<=def )\w+""", text), *(file.stem for file in asked)}
    imports = re.compile(rf"(?m)^\s*(?:from|import) .*\b({'|'.join(re.escape(path.stem) for path in paths)})\b")
    found, assets = set(asked), set[object]()
    for file, source in sources.items():
        ids = {file.stem, *map("".join, _DAG_ID.findall(source))}
        uses = {(each, "outlets" in source) for each in _ASSET.findall(source) if each[-6:].lower() in text.lower()}
        if ids & names or uses - assets or imports.search(source):
            found.add(file)
            assets |= uses
    return sorted(found)
