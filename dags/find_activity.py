"""Adds a random activity to a list every day, and prints the list.

Needs the Variable `activity_file`: the path of a file that every worker can reach.
"""

if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

from datetime import UTC, datetime, timedelta
from pathlib import Path

import requests
from airflow.providers.common.compat.sdk import Variable, dag, task

API = "https://bored-api.appbrewery.com/random"


@task
def get_activity():
    response = requests.get(API, timeout=10)
    response.raise_for_status()
    return response.json()


@task
def write_activity_to_file(reply):
    path = Path(Variable.get("activity_file"))
    line = f"Today you will: {reply['activity']}\n"
    with path.open("a", encoding="utf-8") as file:
        file.write(line)
    return str(path)


@task
def read_activity_from_file(path):
    print(Path(path).read_text(encoding="utf-8"), end="")


@dag(
    schedule="@daily",
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["activity"],
    # The service allows 100 requests in 15 minutes.
    default_args={"retries": 1, "retry_delay": timedelta(minutes=15), "execution_timeout": timedelta(minutes=1)},
    doc_md=__doc__,
)
def find_activity():
    read_activity_from_file(write_activity_to_file(get_activity()))


find_activity()
