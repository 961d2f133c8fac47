"""Assets that the DAGs of a folder do not agree on."""

import operator
import re
from collections.abc import Iterator
from itertools import takewhile

from dagtest.adapter.checking import AssetUse
from dagtest.checks.findings import MADE_UP, FileResult, Finding, line_of


def asset_findings(files: list[FileResult], sources: dict[str, str]) -> Iterator[tuple[FileResult, Finding]]:
    uses = [(file, dag.shape.dag_id, use) for file in files for dag in file.dags for use in dag.assets]
    uses = [(file, dag_id, use) for file, dag_id, use in uses if MADE_UP not in repr(use)]
    defined = {label: dict[AssetUse, str]() for _, _, use in uses for label in use.labels}
    for file, _, use in uses:
        for label in use.labels if use.name and use.uri else []:
            defined[label].setdefault(use._replace(role=""), file.file)
    produced = {label: dag_id for _, dag_id, use in uses if use.role == "outlet" for label in use.labels}
    # A file that did not import may produce it, and so may a task that names its assets as it runs, by an alias.
    aliased = {file.file for file, _, use in uses if use.role == "outlet" and use.alias}
    unseen = "\n".join(sources[file.file] for file in files if not file.imported or file.file in aliased)
    for file, dag_id, use in uses:
        name, plain = use.labels[0][1], use._replace(role="")
        rivals = (each for label in use.labels if plain in defined[label] for each in defined[label].items())
        if rival := next((each for each in rivals if each[0] != plain), None):
            cause = f"DAG {dag_id!r} has the asset {name!r} at {use.uri!r}, and {rival[1]} has {rival[0].name!r} at "
            cause += f"{rival[0].uri!r}. Airflow activates only one of them."
            fix = "Define the asset once and import it, or refer to it with Asset.ref."
        elif use.role == "schedule" and not produced.keys() & use.labels and not re.search(_quoted(name), unseen):
            others = ((kind, text) for (kind, text), producer in produced.items() if producer != dag_id)
            near = (b for kind, b in others for own, a in use.labels if own == kind and _is_a_slip(a, b))
            if not (meant := next(near, None)):
                continue
            cause = f"DAG {dag_id!r} waits for the asset {name!r}, which no task produces."
            fix = f"Correct the name. Did you mean {meant!r}?"
        else:
            continue
        yield file, Finding("asset", file.file, line_of(sources[file.file], name), cause, fix, dag_id)


def _quoted(name: str) -> str:
    return rf"""["']{re.escape(name.rstrip("/"))}/?["']"""


def _is_a_slip(first: str, second: str) -> bool:
    """Whether only case, punctuation or one typing error parts them. Not so eu and us, or v1 and v2."""
    ours, theirs = (re.findall(r"[^\W\d_]+|\d+", name.lower()) for name in (first, second))
    if "".join(ours) == "".join(theirs):
        return re.findall(r"\d+", first) == re.findall(r"\d+", second)
    unlike = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if len(ours) != len(theirs) or len(unlike) != 1:
        return False
    a, b = unlike[0]
    if not (a + b).isalpha() or max(len(a), len(b)) < 4:
        return False
    for _ in ("from the front", "from the back"):
        same = sum(takewhile(bool, map(operator.eq, a, b)))
        a, b = a[same:][::-1], b[same:][::-1]
    return max(len(a), len(b)) == 1 or (len(a) == 2 and a == b[::-1])
