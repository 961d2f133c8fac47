"""Airflow DAGs that start other DAGs with TriggerDagRunOperator."""

from support import AWAY, TriggerDagRunOperator, act, boom, case, empty, give, seconds


def start(child, **kwargs):
    return TriggerDagRunOperator(task_id="start", trigger_dag_id=child, poke_interval=2, **kwargs)


with case("parent_waits_for_child"):
    start("parent_waits_for_child__child", conf={"batch": 7}, wait_for_completion=True) >> empty()

with case("parent_waits_for_child__child"):
    give("{{ dag_run.conf.batch }}")

with case("parent_waits_for_failing_child"):
    start("parent_waits_for_failing_child__child", wait_for_completion=True) >> empty()

with case("parent_waits_for_failing_child__child"):
    boom()

with case("parent_leaves_failing_child"):
    start("parent_leaves_failing_child__child") >> empty()

with case("parent_leaves_failing_child__child"):
    boom()

with case("parent_defers_for_child"):
    start("parent_defers_for_child__child", wait_for_completion=True, deferrable=True) >> empty()

with case("parent_defers_for_child__child"):
    act.override(retries=1, retry_delay=seconds(AWAY))("flaky")

with case("child_starts_grandchild"):
    start("child_starts_grandchild__child", logical_date="{{ ds }}")

with case("child_starts_grandchild__child"):
    start("child_starts_grandchild__grandchild", conf={"day": "{{ ds }}"})

with case("child_starts_grandchild__grandchild"):
    give("{{ dag_run.conf.day }}")

with case("mapped_parent_starts_children"):
    TriggerDagRunOperator.partial(task_id="start", trigger_dag_id="mapped_parent_starts_children__child").expand_kwargs(
        [{"conf": {"n": n}, "logical_date": f"2025-03-0{n}T00:00:00+00:00"} for n in (1, 2)]
    )

with case("mapped_parent_starts_children__child"):
    give("{{ dag_run.conf.n }} {{ ds }}")

with case("child_run_id_is_taken"):
    same = {"trigger_dag_id": "child_run_id_is_taken__child", "trigger_run_id": "same"}
    TriggerDagRunOperator(task_id="first", **same) >> [
        TriggerDagRunOperator(task_id="again", **same),
        TriggerDagRunOperator(task_id="again_or_skip", skip_when_already_exists=True, **same),
    ]

with case("child_run_id_is_taken__child"):
    empty()

with case("child_does_not_exist"):
    start("no_such_dag") >> empty()
