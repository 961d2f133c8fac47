"""Airflow DAGs whose file looks at what a worker parses it for."""

from support import VERSION, case, give

if VERSION >= (3, 0):
    from airflow.sdk import get_parsing_context
else:
    from airflow.utils.dag_parsing_context import get_parsing_context

parsing = get_parsing_context()

with case("worker_knows_what_it_parses_for"):
    for name in "ab":
        give.override(task_id=name)([parsing.dag_id, parsing.task_id])

if parsing.dag_id is None:
    with case("worker_does_not_find_its_dag"):
        give()
