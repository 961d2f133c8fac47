"""Airflow DAGs whose tasks hand their wait to a trigger."""

from datetime import UTC, datetime

from airflow.providers.common.compat.sdk import BaseOperator, BaseSensorOperator
from airflow.triggers.base import StartTriggerArgs
from support import AWAY, Defer, Pause, case, empty, gather, give, noted_callbacks, seconds

with case("deferral_keeps_kwargs"):
    Defer(task_id="wait", **noted_callbacks()) >> empty()

with case("deferral_of_several_rounds"):
    Defer(task_id="wait", rounds=3) >> empty()

with case("deferral_then_retry"):
    Defer(task_id="wait", bad_tries=1, retries=1, **noted_callbacks()) >> empty()

with case("deferral_times_out"):
    Defer(task_id="wait", wait=600, limit=AWAY, **noted_callbacks()) >> empty()

with case("deferral_timeout_is_retried"):
    Defer(task_id="wait", wait=600, limit=AWAY, retries=1) >> empty()

with case("execution_timeout_spans_a_deferral"):
    Defer(task_id="wait", wait=3 * AWAY, execution_timeout=seconds(AWAY)) >> empty()

with case("trigger_raises"):
    Defer(task_id="wait", then="raise", **noted_callbacks()) >> empty()

with case("trigger_error_is_retried"):
    Defer(task_id="wait", then="raise", retries=1) >> empty()

with case("trigger_ends_without_an_event"):
    Defer(task_id="wait", then="return") >> empty()

with case("mapped_deferrals"):
    gather(Defer.partial(task_id="wait").expand(rounds=[1, 2]).output)

with case("end_from_trigger"):
    for ending in ("succeed", "fail", "skip"):
        Defer(task_id=ending, then=ending) >> empty(f"after_{ending}")

with case("end_from_trigger_calls_back"):
    give(Defer(task_id="wait", then="succeed", **noted_callbacks()).output)

with case("end_from_trigger_failure_with_retries"):
    Defer(task_id="wait", then="fail", retries=1) >> empty()

with case("start_from_trigger"):

    class StartsDeferred(BaseOperator):
        start_from_trigger = True
        start_trigger_args = StartTriggerArgs(
            trigger_cls="case_triggers.Pause", trigger_kwargs={"payload": "sent"}, next_method="resume"
        )

        def execute(self, context):
            return "started on a worker"

        def resume(self, context, event=None):
            return f"resumed with {event}"

    StartsDeferred(task_id="wait") >> empty()

with case("resumed_task_starts_afresh"):

    class Forgetful(BaseOperator):
        job = None

        def execute(self, context):
            self.job = "job-1"
            context["ti"].xcom_push(key="job", value=self.job)
            payload = {"at": datetime(2025, 3, 1, tzinfo=UTC), "pair": (1, 2)}
            self.defer(trigger=Pause(payload=payload), method_name="resume")

        def resume(self, context, event):
            pushed = context["ti"].xcom_pull(task_ids=self.task_id, key="job")
            return {"attribute": self.job, "xcom": pushed} | {key: type(value).__name__ for key, value in event.items()}

    Forgetful(task_id="wait")

with case("deferred_sensor_times_out"):

    class NeverReady(BaseSensorOperator):
        def execute(self, context):
            self.defer(trigger=Pause(600), method_name="execute", timeout=seconds(self.timeout))

    NeverReady(task_id="hard", timeout=AWAY, retries=1) >> empty("after_hard")
    NeverReady(task_id="soft", timeout=AWAY, soft_fail=True) >> empty("after_soft")


with case("start_from_trigger_with_a_template"):

    class StartsRendered(BaseOperator):
        template_fields = ("payload",)
        start_from_trigger = True
        start_trigger_args = StartTriggerArgs(trigger_cls="case_triggers.Pause", next_method="resume")

        def __init__(self, payload, **kwargs):
            super().__init__(**kwargs)
            self.payload = payload
            self.start_trigger_args = StartTriggerArgs("case_triggers.Pause", "resume", {"payload": payload})

        def execute(self, context):
            return "ran on a worker"

        def resume(self, context, event=None):
            return event

    StartsRendered(task_id="wait", payload="{{ ds }}")
