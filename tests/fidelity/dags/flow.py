"""Airflow DAGs that branch, short-circuit, tear down and follow trigger rules."""

from itertools import combinations

from airflow.providers.common.compat.sdk import TaskGroup, TriggerRule, task
from support import LatestOnlyOperator, boom, case, empty, give, skip


@task.branch
def choose(way):
    return way


@task.short_circuit
def gate(is_open):
    return is_open


with case("branch_and_joins"):
    sides = [empty("left"), empty("right")]
    choose("left") >> sides
    sides >> empty("strict_join")
    sides >> empty("lenient_join", "none_failed_min_one_success")

with case("branch_to_several_or_none"):
    choose.override(task_id="two")(["a", "b"]) >> [empty("a"), empty("b"), empty("c")]
    choose.override(task_id="none")(None) >> [empty("d"), empty("e", "all_done")]

with case("branch_keeps_a_join_that_is_also_its_child"):
    branch, join = choose("extra"), empty("join", "none_failed")
    branch >> [empty("other"), join]
    branch >> empty("extra") >> join

with case("branch_to_an_unknown_task"):
    choose("nowhere") >> empty()

with case("branch_to_a_group"):
    with TaskGroup("load") as load:
        empty("first") >> empty("second")
    choose("load") >> [load, empty("other")]

with case("short_circuit_skips_everything_below"):
    gate(False) >> empty("next") >> empty("cleanup", "all_done")

with case("short_circuit_respects_trigger_rules"):
    gate.override(ignore_downstream_trigger_rules=False)(False) >> empty("next") >> empty("cleanup", "all_done")

with case("short_circuit_continues"):
    gate("yes") >> empty()

with case("short_circuit_spares_a_teardown"):
    create = empty("create")
    create >> gate(False) >> empty("work") >> empty("drop").as_teardown(setups=create)

with case("teardown_after_failure"):
    create = empty("create")
    create >> boom() >> give.override(task_id="drop")().as_teardown(setups=create)

with case("teardown_after_failed_setup"):
    create = boom.override(task_id="create")()
    create >> empty("work") >> empty("drop").as_teardown(setups=create)

with case("teardown_after_skipped_setup"):
    create = skip.override(task_id="create")()
    create >> empty("work") >> empty("drop").as_teardown(setups=create)

for name, fails_run in [("failed_teardown_spares_the_run", False), ("failed_teardown_fails_the_run", True)]:
    with case(name):
        create = empty("create")
        create >> empty("work") >> boom().as_teardown(setups=create, on_failure_fail_dagrun=fails_run)

with case("every_trigger_rule"):
    sources = {"ok": empty("ok"), "failed": boom(), "skipped": skip()}
    for rule in sorted({rule.value for rule in TriggerRule} - {"all_done_setup_success"}):
        for names in [*combinations(sources, 1), *combinations(sources, 2)]:
            # These rules end as upstream_failed or as skipped, by which parent ends first.
            if names != ("failed", "skipped") or rule not in ("all_success", "all_done_min_one_success"):
                [sources[name] for name in names] >> empty(f"{rule}-{'-'.join(names)}", rule)

with case("trigger_rules_below_upstream_failed"):
    blocked = boom() >> empty("blocked")
    for rule in ("all_done", "all_failed", "none_failed", "none_skipped", "one_failed", "one_success"):
        blocked >> empty(rule, rule)

for rule in ("all_skipped", "one_done"):
    with case(f"{rule}_below_upstream_failed"):
        boom() >> empty("blocked") >> empty(rule=rule)

with case("latest_only_in_a_manual_run"):
    LatestOnlyOperator(task_id="latest") >> empty()
