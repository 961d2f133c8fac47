"""Unlocks a message for whoever casts the right spell.

Needs the Variable `spell`. Only `alohomora` unlocks.
"""

# This stands above the Airflow imports, because importing Airflow binds it to a home and a database.
if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__, conf={"message": "The Goblet of Fire"})

import logging
from datetime import UTC, datetime, timedelta

from airflow.providers.common.compat.sdk import DAG, Param, Variable, task
from airflow.providers.standard.operators.empty import EmptyOperator

log = logging.getLogger(__name__)


@task.branch
def cast_spell():
    if Variable.get("spell") == "alohomora":
        return "aparecium"
    return "access_denied"


@task
def aparecium(params=None):
    log.info("Unlocked: %s", params["message"])


with DAG(
    "SPELLS",
    schedule="@daily",
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["fiction"],
    params={"message": Param("The Chamber of Secrets", type="string", maxLength=30)},
    default_args={"execution_timeout": timedelta(minutes=1)},
    doc_md=__doc__,
) as dag:
    cast_spell() >> [aparecium(), EmptyOperator(task_id="access_denied")]
