"""Logs where the International Space Station is, once a commit message asks.

Needs three connections:

- `my_github_conn` (GitHub), with a token as its password
- `open_notify_api_conn` (HTTP), with the host `http://api.open-notify.org`
- `bigdatacloud_conn` (HTTP), with the host `https://api.bigdatacloud.net` and an API key as its password

Optional Variables: `my_github_repo` (default `apache/airflow`) and `open_notify_api_endpoint` (`iss-now.json`).
"""

if __name__ == "__main__":
    import dagtest

    dagtest.debug(__file__)

import logging
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from itertools import islice

from airflow.providers.common.compat.sdk import DAG, task
from airflow.providers.github.sensors.github import GithubSensor
from airflow.providers.http.hooks.http import HttpHook
from airflow.providers.http.operators.http import HttpOperator
from github import GithubException

QUESTION = "Where is the ISS right now?"

log = logging.getLogger(__name__)


class TemplatedGithubSensor(GithubSensor):
    """Takes its parameters from templates, so that no Variable is read when the file is parsed."""

    template_fields = (*GithubSensor.template_fields, "method_params")


def has_the_question(repository):
    try:
        return any(QUESTION in each.commit.message for each in islice(repository.get_commits(), 10))
    except GithubException as error:
        if error.status == HTTPStatus.CONFLICT:  # GitHub's answer for a repository with no commits
            return False
        raise


def read_position(response):
    position = response.json()["iss_position"]
    return {"latitude": float(position["latitude"]), "longitude": float(position["longitude"])}


def lookup(latitude, longitude):
    # The keyless endpoint, reverse-geocode-client, is for browsers and bans servers.
    hook = HttpHook(method="GET", http_conn_id="bigdatacloud_conn")
    query = {"latitude": latitude, "longitude": longitude, "key": hook.get_connection(hook.http_conn_id).password}
    return hook.run("data/reverse-geocode", data=query, extra_options={"timeout": 30}).json()


@task
def log_iss_location(position):
    reply = lookup(position["latitude"], position["longitude"])
    place = reply.get("locality") or "an unnamed place"
    country = reply.get("countryName") or "the open sea"
    log.info("The International Space Station is over %s, in %s.", place, country)
    return reply


with DAG(
    "find_the_iss",
    schedule="@daily",
    start_date=datetime(2024, 1, 1, tzinfo=UTC),
    catchup=False,
    tags=["Connections"],
    default_args={"retries": 3, "retry_delay": timedelta(minutes=1), "execution_timeout": timedelta(minutes=2)},
    doc_md=__doc__,
) as dag:
    github_sensor = TemplatedGithubSensor(
        task_id="github_sensor",
        github_conn_id="my_github_conn",
        method_name="get_repo",
        method_params={"full_name_or_id": "{{ var.value.get('my_github_repo', 'apache/airflow') }}"},
        result_processor=has_the_question,
        poke_interval=5,
        timeout=timedelta(hours=1),
        # Longer than the sensor's own timeout, which ends the task without a retry.
        execution_timeout=timedelta(minutes=65),
    )
    get_iss_coordinates = HttpOperator(
        task_id="get_iss_coordinates",
        http_conn_id="open_notify_api_conn",
        method="GET",
        endpoint="{{ var.value.get('open_notify_api_endpoint', 'iss-now.json') }}",
        response_filter=read_position,
        extra_options={"timeout": 30},
    )

    github_sensor >> get_iss_coordinates
    log_iss_location(get_iss_coordinates.output)
