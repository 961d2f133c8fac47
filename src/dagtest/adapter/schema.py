"""What dagtest adds to Airflow's empty SQLite database, so that it answers as PostgreSQL would, and as quickly."""

import re
import sqlite3

from dagtest.versions import since

XCOMS = "xcom_v2" if since(3, 4) else "xcom"
_WRITTEN_BY_TASKS = [(XCOMS, "key"), (XCOMS, "value"), ("task_instance", "rendered_map_index")]
_WRITTEN_BY_TASKS += [("variable", "key"), ("dag_run", "run_id")]

_ROWS = 100_000
# How many times fewer rows match once this column is given too. Any other column is all but unique.
_NARROWS = dict.fromkeys(["dag_id", "dag_version_id", "created_dag_version_id", "pool", "working_set"], 1)
_NARROWS |= dict.fromkeys(["task_id", "key", "map_index", "region_id", "region_index", "state"], 2)


def adapt(database: sqlite3.Connection) -> None:
    _limit_lengths(database)
    database.execute(f"CREATE INDEX dagtest_skips ON {XCOMS} (key) WHERE key = 'skipmixin_key'")
    _guide_the_planner(database)


def _limit_lengths(database: sqlite3.Connection) -> None:
    """SQLite stores text of any length. PostgreSQL keeps to a column's, and takes no NUL in JSON."""
    for table, column in _WRITTEN_BY_TASKS:
        types = {name: kind for _, name, kind, *_ in database.execute(f"PRAGMA table_info({table})")}
        if length := re.search(r"\d+", types.get(column, "")):
            is_bad, what = f"length(NEW.{column}) > {length[0]}", f"text of over {length[0]} characters"
        elif types.get(column) == "JSON":
            is_bad, what = rf"instr(replace(NEW.{column}, '\\', ''), '\u0000')", "a NUL character"
        else:
            continue
        for event in ("INSERT", f"UPDATE OF {column}"):
            database.execute(
                f"CREATE TRIGGER dagtest_{table}_{column}_{event[:6]} BEFORE {event} ON {table} WHEN {is_bad} "
                f"BEGIN SELECT RAISE(ABORT, 'PostgreSQL refuses {what} in {table}.{column}'); END"
            )


def _guide_the_planner(database: sqlite3.Connection) -> None:
    """With no statistics SQLite takes a DAG's id for rare, and reads all its runs to find one."""
    database.execute("ANALYZE sqlite_master")  # It makes the table for them.
    for table in ("dag_run", "task_instance", XCOMS):
        for _, index, is_unique, *_ in database.execute(f"PRAGMA index_list({table})").fetchall():
            counts = [10 if "queued" in index or "running" in index else _ROWS]  # These hold only the open runs.
            columns = [name for *_, name in database.execute(f"PRAGMA index_info({index})")]
            if table == "task_instance" and not is_unique and "state" in columns[1:]:
                database.execute(f"DROP INDEX {index}")  # It serves the web pages, and slows each change of state.
                continue
            for column in columns:
                counts.append(max(1, counts[-1] // _NARROWS.get(column, _ROWS // 5)))
            database.execute("INSERT INTO sqlite_stat1 VALUES (?, ?, ?)", [table, index, " ".join(map(str, counts))])
