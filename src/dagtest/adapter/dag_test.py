"""Runs go through Airflow's own `dag.test()`, which hands over where it would make its run and drive it."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from dagtest.adapter.names import moved_target
from dagtest.patching import PatchGroup, Target, mends, skips
from dagtest.versions import UNTESTED

_is_our_call: ContextVar[bool] = ContextVar("is_our_call", default=False)


@mends(moved_target("DAG.test"))
def catch_dag_test(run: Callable[[Any, dict[str, Any]], Any], test: Any, dag: Any, *args: Any, **options: Any) -> Any:
    """A test's own `dag.test()` gets the sandbox and the simulation too."""
    if _is_our_call.get():
        return test(dag, *args, **options)
    return run(dag, dict(inspect.signature(test).bind(dag, *args, **options).arguments))


@mends({(2,): "airflow.models.dag:_get_or_create_dagrun", (3, 1): "airflow.models.dagrun:get_or_create_dagrun"})
def _hand_over(play: Callable[[Any], Any], _: Any, *, session: Any, **__: Any) -> Any:
    """It makes only manual runs. Its loop runs tasks one by one, and knows no timeout, trigger or other run."""
    return play(session)


_BUNDLES = "airflow.dag_processing.bundles.manager:DagBundlesManager"
_SERIALIZER = "airflow.serialization.serialized_objects:DagSerialization"
_CLEAR: Target = {
    (2,): "airflow.models.dag:DAG.clear",
    (3,): "airflow.models.dag:DAG.clear_dags",
    (3, 1): "airflow.serialization.serialized_objects:SerializedDAG.clear_dags",
    (3, 2): "airflow.serialization.definitions.dag:SerializedDAG.clear_dags",
}
_ON_THE_WAY_IN = PatchGroup([skips(_CLEAR, "With no logical date it clears every run of the DAG.")])
for _name, _gives in {"__init__": None, "sync_bundles_to_db": None, "get_all_dag_bundles": ()}.items():
    _ON_THE_WAY_IN.append(
        skips({(3, 3): f"{_BUNDLES}.{_name}"}, "It fetches and parses every DAG for each run.", _gives)
    )
for _name in (
    f"{_SERIALIZER}.serialize_dag",
    f"{_SERIALIZER}.deserialize_dag",
    "airflow.models.dag:DagModel.get_current",
):
    _unused = SimpleNamespace(bundle_name=None)
    _ON_THE_WAY_IN.append(
        skips({(3, 3): _name, UNTESTED: None}, "The DAG is stored already.", _unused, is_shortcut=True)
    )


def call_dag_test(dag: Any, options: Mapping[str, Any], play: Callable[[Any], Any]) -> Any:
    """`play` is given a database session, and gives a DagRun that has ended, which leaves the loop nothing to do."""

    def undo_and_play(session: Any) -> Any:
        patches.close()  # Tasks may need the real things.
        return play(session)

    with _ON_THE_WAY_IN.apply() as patches:
        patches.enter_context(_hand_over.apply(undo_and_play))
        patches.callback(_is_our_call.reset, _is_our_call.set(True))
        return dag.test(**options)
