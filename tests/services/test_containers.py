"""Pods and containers are never started, and a stubbed one shows its spec."""

from unittest import mock

import pytest
from airflow.providers.amazon.aws.operators.eks import EksPodOperator
from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.cncf.kubernetes.operators.spark_kubernetes import SparkKubernetesOperator
from airflow.providers.cncf.kubernetes.secret import Secret
from airflow.providers.docker.operators.docker import DockerOperator
from airflow.providers.docker.operators.docker_swarm import DockerSwarmOperator
from airflow.providers.google.cloud.operators.kubernetes_engine import GKEStartJobOperator, GKEStartPodOperator
from building import new_dag, task

from dagtest import DagtestError, RunFailed

POD = {"image": "etl:1", "cmds": ["load"], "arguments": ["--day", "{{ ds }}"], "env_vars": {"DAY": "{{ ds }}"}}
GKE = {"location": "europe-west1", "cluster_name": "c", "project_id": "p"}
DOCKER = {"image": "etl:1", "entrypoint": "load", "command": "--day '{{ ds }}'", "environment": {"DAY": "{{ ds }}"}}
OPERATORS = {
    "pod": (KubernetesPodOperator, POD),
    "deferred": (KubernetesPodOperator, POD | {"deferrable": True}),
    "job": (KubernetesJobOperator, POD | {"parallelism": 1}),
    "eks": (EksPodOperator, POD | {"cluster_name": "c", "pod_name": "p"}),
    "gke": (GKEStartPodOperator, POD | GKE),
    "gke_job": (GKEStartJobOperator, POD | GKE | {"parallelism": 1}),
    "docker": (DockerOperator, DOCKER | {"mount_tmp_dir": False}),
    "swarm": (DockerSwarmOperator, DOCKER | {"mount_tmp_dir": False}),
}


def dag_with(operator, **arguments):
    with new_dag() as dag:
        operator(task_id="it", do_xcom_push=True, **arguments)
    return dag


def spec(repo, dag):
    run = repo.run(dag, stubs={"it": 7}, logical_date="2025-03-01")
    [effect] = run.effects
    assert (run["it"].output, str(effect)) == (7, f"container start {effect.detail['image']}")
    return effect.detail


@pytest.mark.parametrize("name", OPERATORS)
def test_it_needs_a_stub_and_then_shows_its_spec(repo, name):
    operator, arguments = OPERATORS[name]

    with pytest.raises(DagtestError, match=r"never starts a pod or a container.*Stub the task"):
        repo.run(dag_with(operator, retries=2, **arguments), check=False)
    assert spec(repo, dag_with(operator, **arguments)) == {
        "image": "etl:1",
        "command": ["load", "--day", "2025-03-01"],
        "env": {"DAY": "2025-03-01"},
    }


@pytest.mark.parametrize("decorator", ["kubernetes", "docker"])
def test_a_decorated_function_is_not_called(repo, decorator):
    with new_dag() as dag:

        @getattr(task, decorator)(image="python:3.12", do_xcom_push=True)
        def it(number):
            raise RuntimeError("This runs in the container.")

        it(1)

    with pytest.raises(DagtestError, match="Stub the task"):
        repo.run(dag)
    detail = spec(repo, dag)
    assert detail["command"][:2] == ["bash", "-cx"]
    assert "__PYTHON_SCRIPT" in detail["env"]


def test_a_template_file_secrets_and_a_subclass_all_count(repo):
    template = repo.write("pod.json", '{"metadata": {}, "spec": {"containers": [{"name": "base", "image": "dbt:2"}]}}')

    class Dbt(KubernetesPodOperator):
        def execute(self, context):
            self.arguments = ["build", context["ds"]]
            super().execute(context)
            raise RuntimeError("This needs the pod's result.")

    secret = Secret("env", "DB", "warehouse", "url")
    detail = spec(repo, dag_with(Dbt, pod_template_file=str(template), secrets=[secret]))

    assert (detail["image"], detail["command"]) == ("dbt:2", ["build", "2025-03-01"])
    assert detail["env"]["DB"]["secret_key_ref"]["name"] == "warehouse"


def test_a_spark_application(repo):
    application = {"spark": {"spec": {"image": "spark:4", "mainApplicationFile": "a.py", "arguments": ["{{ ds }}"]}}}

    assert spec(repo, dag_with(SparkKubernetesOperator, template_spec=application))["command"] == ["a.py", "2025-03-01"]


def test_a_private_environment_stays_private(repo):
    detail = spec(repo, dag_with(DockerOperator, image="a", private_environment={"LICENCE": "hunter2"}))

    assert detail["env"] == {"AIRFLOW_TMP_DIR": "/tmp/airflow", "LICENCE": "***"}


def test_each_mapped_instance_has_its_spec(repo):
    with new_dag() as dag:
        KubernetesPodOperator.partial(task_id="it", image="a").expand(arguments=[["x"], ["y"]])

    assert [each.detail["command"] for each in repo.run(dag, stubs={"it": None}).effects] == [["x"], ["y"]]


@pytest.mark.parametrize(
    ("operator", "arguments", "error"),
    [
        (KubernetesPodOperator, {}, "no image"),
        (KubernetesPodOperator, {"image": "a", "name": "{{ 'not a name' }}"}, "alphanumeric"),
        (KubernetesPodOperator, {"image": "a", "secrets": ["db"]}, "attach_to_pod"),
        (DockerOperator, {"image": "a", "mem_limit": "lots"}, "memory"),
    ],
)
def test_a_spec_that_cannot_be_built_fails_the_task(repo, operator, arguments, error):
    with pytest.raises(RunFailed, match=error):
        spec(repo, dag_with(operator, **arguments))


def test_a_users_mock_of_the_client_wins(repo):
    with mock.patch("airflow.providers.docker.hooks.docker.APIClient") as client:
        client().wait.return_value, client().attach.return_value = {"StatusCode": 0}, [b"mocked\n"]

        assert repo.run(dag_with(DockerOperator, image="a"))["it"].output == "mocked"
