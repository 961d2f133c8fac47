"""Slack messages are caught, from the provider's operators, hooks and notifiers."""

import asyncio
import json

import pytest
import requests
from airflow.providers.slack.hooks.slack import SlackHook
from airflow.providers.slack.notifications.slack import SlackNotifier
from airflow.providers.slack.notifications.slack_webhook import SlackWebhookNotifier
from airflow.providers.slack.operators.slack import SlackAPIFileOperator, SlackAPIPostOperator
from airflow.providers.slack.operators.slack_webhook import SlackWebhookOperator
from building import boom, dag_of, new_dag

from dagtest import DagtestError, RunFailed

TOKEN = "T0000/B0000/verysecrettoken"
CONNECTIONS = {
    "slack_api_default": {"conn_type": "slack", "password": "xoxb-made-up"},
    "alerts": {"conn_type": "slackwebhook", "password": TOKEN},
    "relay": {"conn_type": "slackwebhook", "password": "https://chat.corp.example/hooks/verysecrettoken2"},
}
BLOCKS = [{"type": "section", "text": {"type": "mrkdwn", "text": "*Loaded* é"}}]


@pytest.fixture(autouse=True)
def _connections(repo):
    repo.write("fixtures/connections.yaml", json.dumps(CONNECTIONS))


def messages(run):
    assert {(each.service, each.action) for each in run.effects} == {("slack", "send")}
    assert "verysecret" not in repr(run.effects) + repr(run.requests)
    return [(each.target, each.detail["text"]) for each in run.effects]


@pytest.mark.filterwarnings("ignore:.*(files_upload_v2|cannot override|`text` argument)")
def test_operators(repo):
    with new_dag() as dag:
        (
            SlackAPIPostOperator(task_id="post", channel="#data", text="Done for {{ ds }}")
            >> SlackWebhookOperator(task_id="hook", slack_webhook_conn_id="alerts", message="a & b")
            >> SlackWebhookOperator(task_id="blocks", slack_webhook_conn_id="relay", blocks=BLOCKS)
            >> SlackWebhookOperator(task_id="to", slack_webhook_conn_id="alerts", message="x", channel="#ops")
            >> SlackAPIFileOperator(
                task_id="file", channels="#data", content="1", display_filename="a.csv", initial_comment="See"
            )
        )

    run = repo.run(dag, logical_date="2025-03-01")

    assert messages(run) == [
        ("#data", "Done for 2025-03-01"),
        ("alerts", "a & b"),
        ("relay", "*Loaded* é"),
        ("#ops", "x"),
        ("#data", "See"),
    ]
    assert run["blocks"].effects[0].detail["blocks"] == BLOCKS
    assert run["file"].effects[0].detail["files"] == ["a.csv"]


def test_notifiers_of_a_task_and_of_the_dag(repo):
    with new_dag(
        on_failure_callback=SlackWebhookNotifier(slack_webhook_conn_id="alerts", text="{{ dag.dag_id }}")
    ) as dag:
        boom(on_failure_callback=SlackNotifier(channel="#ops", text="{{ ti.task_id }} failed"))()

    run = repo.run(dag, check=False)

    assert messages(run) == [("#ops", "boom failed"), ("alerts", "sample")]
    assert [each.task_id for each in run.effects] == ["boom", None]


def test_async_notifiers(repo):
    async def notify():
        await SlackNotifier(channel="#ops", text="one").async_notify({})
        await SlackWebhookNotifier(slack_webhook_conn_id="alerts", text="two").async_notify({})

    assert messages(repo.run(dag_of(lambda: asyncio.run(notify())))) == [("#ops", "one"), ("alerts", "two")]


def test_an_empty_message_fails_and_other_calls_are_refused(repo):
    with pytest.raises(RunFailed, match="no_text"):
        repo.run(dag_of(lambda: SlackHook().call("chat.postMessage", json={"channel": "#a"})))
    with pytest.raises(DagtestError, match=r"not users\.list"):
        repo.run(dag_of(lambda: SlackHook().client.users_list()), check=False)


def test_another_address_that_ends_like_a_webhook_is_not_caught(repo):
    with pytest.raises(DagtestError, match="has no reply"):
        repo.run(dag_of(lambda: requests.post(f"https://login.example/{TOKEN}", json={"text": "x"})))


def test_a_recorded_reply_wins(repo):
    repo.write(
        "fixtures/http/sample/default.yaml",
        """
        version: 1
        exchanges:
          - request: {method: POST, url: "https://slack.com/api/chat.postMessage"}
            response: {status: 200, json: {ok: false, error: is_archived}}
        """,
    )
    with new_dag() as dag:
        SlackAPIPostOperator(task_id="post", channel="#data", text="x")

    with pytest.raises(RunFailed, match="is_archived"):
        repo.run(dag)
