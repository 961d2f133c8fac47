"""Pods and containers are never started. A stubbed one has its operator build the spec, which is the effect."""

import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, NoReturn

from dagtest.patching import PatchGroup, mends
from dagtest.sandbox.guard import note_effect
from dagtest.services.service import Service, refusal

_WAYS_TO_START = PatchGroup()


class Containers(Service):
    def start(self) -> None:
        _WAYS_TO_START.apply(self, on_import=True)

    def stubbed(self, operator: Any, context: Any) -> None:
        providers = [kind for kind in type(operator).__mro__ if kind.__module__.startswith("airflow.providers.")]
        if {kind.__name__ for kind in providers}.isdisjoint(["KubernetesPodOperator", "DockerOperator"]):
            return
        # A decorator's or a subclass's `execute` may complete the spec, so it runs until it calls the provider's.
        with ExitStack() as patches, suppress(_Built):
            for kind in providers:
                if "execute" in vars(kind) and ".decorators." not in kind.__module__:
                    patches.enter_context(_build.apply(operator, to=kind))
            type(operator).execute(operator, context)


class _Built(BaseException):
    """Ends an operator's `execute`, past any `except Exception`."""


def _refuse(containers: Containers, real: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """It would reach a cluster or a Docker daemon, with the credentials on this machine."""
    if containers.is_asked and containers.surroundings.in_a_run:
        raise refusal(
            "dagtest never starts a pod or a container, nor reaches Kubernetes or Docker. Stub the task, as in "
            "stubs={'task_id': None}. Its `effects` then show the image, command and env."
        )
    return real(*args, **options)


for _target in (
    "cncf.kubernetes.hooks.kubernetes:KubernetesHook.get_conn",
    "docker.hooks.docker:APIClient",
    # These ask their cloud for the cluster first.
    "amazon.aws.operators.eks:EksPodOperator.execute",
    "google.cloud.operators.kubernetes_engine:GKEStartPodOperator.execute",
    "google.cloud.operators.kubernetes_engine:GKEStartJobOperator.execute",
):
    mends(f"airflow.providers.{_target}", _WAYS_TO_START)(_refuse)


@mends("airflow.providers.cncf.kubernetes.operators.pod:KubernetesPodOperator.execute")
def _build(stubbed: Any, execute: Callable[..., Any], operator: Any, context: Any, **options: Any) -> Any:
    """A stubbed pod or container goes only as far as its spec."""
    if operator is not stubbed:
        return execute(operator, context, **options)
    if hasattr(operator, "build_pod_request_obj"):
        _build_pod(operator, context)
    # The Docker daemon's client, as far as the operator uses it before the container exists.
    client = SimpleNamespace(create_host_config=_host_config, create_container=_create_container)
    vars(operator)["hook"] = SimpleNamespace(api_client=client)
    operator._private_environment = dict.fromkeys(operator._private_environment, "***")
    getattr(operator, "_normalize_mounts", lambda: None)()
    return operator._run_image_with_mounts(operator.mounts, add_tmp_variable=operator.mount_tmp_dir)


class _NoCluster:
    """In place of a KubernetesHook: it has no namespace and no sidecar settings of its own."""

    is_in_cluster = False

    def __getattr__(self, name: str) -> Callable[[], None]:
        return lambda: None


def _build_pod(operator: Any, context: Any) -> NoReturn:
    vars(operator)["hook"] = _NoCluster()
    if hasattr(type(operator), "template_body"):  # Spark's own controller makes the pods.
        spark = operator.template_body["spark"].get("spec") or {}
        _note(spark.get("image"), [*filter(None, [spark.get("mainApplicationFile")]), *spark.get("arguments", [])], {})
    operator.name = operator._set_name(operator.name)
    is_job = hasattr(operator, "build_job_request_obj")
    pod = operator.build_job_request_obj(context).spec.template if is_job else operator.build_pod_request_obj(context)
    main = pod.spec.containers[0]
    env = {each.name: _source(each.value_from) if each.value_from else each.value or "" for each in main.env or []}
    _note(main.image, [*(main.command or []), *(main.args or [])], env)


def _source(reference: Any) -> dict[str, Any]:
    """Where the cluster would get a value, such as a secret's name and key."""
    return {kind: fields for kind, fields in reference.to_dict().items() if fields}


def _host_config(**options: Any) -> Any:
    import docker

    return docker.types.HostConfig(docker.constants.DEFAULT_DOCKER_API_VERSION, **options)


def _create_container(image: str, entrypoint: Any, command: Any, environment: dict[str, Any], **_: Any) -> NoReturn:
    parts = (shlex.split(part) if isinstance(part, str) else part or [] for part in (entrypoint, command))
    _note(image, [word for part in parts for word in part], environment)


def _note(image: str | None, command: list[str], env: dict[str, Any]) -> NoReturn:
    if not image:
        raise ValueError("The container has no image.")
    note_effect("container", "start", image, image=image, command=command, env=env)
    raise _Built
