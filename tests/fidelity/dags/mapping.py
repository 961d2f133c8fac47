"""Airflow DAGs with mapped tasks and groups."""

from airflow.providers.common.compat.sdk import task, task_group
from support import act, boom, case, empty, gather, give, skip

with case("mapped_one_retries"):
    gather(act.override(retries=1).expand(how=give(["ok", "flaky"])))

with case("mapped_one_fails"):
    results = act.expand(how=["ok", "fail"])
    results >> empty()
    gather.override(trigger_rule="all_done")(results)

with case("mapped_one_skips"):
    results = act.expand(how=["skip", "ok"])
    results >> empty()
    gather.override(trigger_rule="none_failed")(results)

with case("mapped_over_nothing"):
    act.expand(how=give([])) >> empty()

with case("mapped_over_a_failed_or_skipped_task"):
    act.override(task_id="below_failed").expand(how=boom())
    act.override(task_id="below_skipped").expand(how=skip())

with case("mapped_over_text"):
    act.expand(how=give("not a list")) >> empty()

with case("mapped_over_too_many"):

    @task
    def too_many():
        return list(range(1025))

    act.expand(how=too_many()) >> empty()

with case("mapped_product_with_a_dict"):

    @task
    def label(item, size, unit):
        return f"{list(item)} {size}{unit}"

    label.partial(unit="kg").expand(item=give({"a": 1}), size=[1, 2])

with case("mapped_over_mapped_with_map_and_zip"):
    first = give.override(task_id="first").expand(value=["a", "b"])
    give.override(task_id="second").expand(value=first.map(lambda v: v.upper()).zip(first).map(lambda p: "".join(p)))

with case("mapped_group_fails_lane_by_lane"):

    @task_group
    def lane(how):
        return give(act(how))

    lane.expand(how=["ok", "fail", "skip"]) >> empty(rule="all_done")

with case("mapped_group_over_a_result"):

    @task_group
    def each(how):
        return give(act(how))

    gather(each.expand(how=give.override(task_id="source")(["a", "b"])))

with case("branch_in_a_mapped_group"):

    @task.branch
    def choose(side):
        return f"route.{side}"

    @task_group
    def route(side):
        choose(side) >> [give.override(task_id="left")(), give.override(task_id="right")()]

    route.expand(side=["left", "right"])

with case("branch_skips_a_mapped_task"):

    @task.branch
    def go_round():
        return "other"

    go_round() >> [act.expand(how=["a", "b"]), empty("other")]
