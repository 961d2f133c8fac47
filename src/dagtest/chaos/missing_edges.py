"""`missing-dependency`: two tasks with no edge between them, whose order decides how the run ends."""

import re
from collections.abc import Iterator
from itertools import combinations

from dagtest.chaos.data import listed
from dagtest.chaos.examination import Examination, Fault
from dagtest.chaos.orders import Order, Orders
from dagtest.chaos.trial import Trial
from dagtest.results import Run

_TEST = """def test_{name}_are_in_order(load_dag):
    related = load_dag({dag!r}).get_task({first!r}).get_flat_relative_ids
    assert {second!r} in related(upstream=False) | related(upstream=True)"""


def reorder(exam: Examination, run: Run, orders: Orders) -> Iterator[Fault]:
    dag_id, usual = run.dag_id, orders.usual
    at_work = {name: task for name, task in run.tasks.items() if task.tries and exam.does_work(dag_id, name)}
    # Replies to one request, and a mock's answers, go to whoever comes first.
    shared = {
        name: {(each.method, each.url, each.body) for each in task.requests}
        | {mock for mock, users in exam.usual.mock_users.items() if mock and name in users}
        for name, task in at_work.items()
    }
    askers = combinations([each for each in usual if shared.get(each)], 2)
    orders.keep(*((first, second) for first, second in askers if shared[first] & shared[second]))

    def may_matter(*pair: str) -> bool:
        return all(each in at_work for each in pair) and any(at_work[each].ran for each in pair)

    def evidence(order: Order) -> str:
        outcome, found = exam.compare(Trial(order=order), usual)
        if exam.replay(Trial(order=order)).error and exam.replay(Trial(order=usual)).is_success:
            return f"\n  {outcome.error.splitlines()[0]}"
        errors = (f"\n  {task.task_id!r} fails: {task.error!r}" for _, task in outcome.tasks() if task.error)
        return next(errors, listed(found)) if found else ""

    for order in filter(evidence, orders.others(may_matter)):
        first, second, bad = orders.first_bad_swap(order, lambda each: bool(evidence(each)))
        orders.keep((first, second))
        cause = f"Tasks {first!r} and {second!r} of DAG {dag_id!r} have no edge between them, "
        cause += f"and the run ends otherwise if {second!r} starts first:{evidence(bad)}"
        fix = f"Put an edge between them. `{first} >> {second}` keeps what the test saw."
        name = re.sub(r"\W", "_", f"{dag_id}_{first}_and_{second}")
        test = _TEST.format(dag=dag_id, first=first, second=second, name=name)
        yield Fault("missing-dependency", dag_id, (first, second), cause, fix, test)
