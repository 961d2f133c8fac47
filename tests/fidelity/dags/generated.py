"""Seeded random Airflow DAGs: shapes, trigger rules, failures, skips, branches and mapping."""

import random

from airflow.providers.common.compat.sdk import task
from support import act, case, empty, give

RULES = [
    "all_done",
    "all_failed",
    "none_failed",
    "none_failed_min_one_success",
    "none_skipped",
    "one_failed",
    "one_success",
]


@task.branch
def choose(way):
    return way


def add_step(rng, name, rule):
    """Adds a few tasks. Returns the first, and those that later steps may follow."""
    options = {"task_id": name, "trigger_rule": rule}
    kind = rng.choices(["empty", "plain", "mapped", "expanded", "branch"], [9, 7, 1, 1, 2])[0]
    if kind == "plain":
        how = rng.choice(["ok", "fail", "fail", "skip", "skip", "flaky"])
        first = act.override(retries=int(how == "flaky"), **options)(how)
    elif kind == "mapped":
        first = act.override(**options).expand(how=["ok", rng.choice(["ok", "fail", "skip"])])
    elif kind == "expanded":
        first = give.override(**options)(rng.choice([[], ["fail"], ["ok", "skip"]]))
        return first, [act.override(task_id=f"{name}_each").expand(how=first)]
    elif kind == "branch":
        # Its children have no other parent, which could end them before the branch does.
        ways = [empty(f"{name}_{side}") for side in "ab"]
        first = choose.override(**options)(rng.choice(ways).task_id)
        first >> ways
        return first, ways
    else:
        first = empty(name, rule)
    return first, [first]


for seed in range(15):
    rng, ends = random.Random(seed), []
    with case(f"random_{seed:02}"):
        for step in range(rng.randint(6, 10)):
            parents = rng.sample(ends, min(len(ends), rng.choice([0, 1, 1, 2, 2, 3])))
            # Below a skip and a failure, all_success ends by whichever comes first, so it gets one parent.
            rule = rng.choice(RULES + ["all_success"] * 7 * (len(parents) == 1)) if parents else "all_success"
            first, more = add_step(rng, f"t{step}", rule)
            for parent in parents:
                parent >> first
            ends += more
