"""Airflow DAGs that start other DAGs through assets."""

from airflow.providers.common.compat.sdk import Asset, AssetAlias, Metadata, get_current_context, task
from support import VERSION, boom, case, empty, give, skip


def asset(name):
    return Asset(f"file:///cases/{name}")


@task
def read_events():
    context = get_current_context()
    events = context["triggering_asset_events" if VERSION >= (3, 0) else "triggering_dataset_events"]
    return {getattr(key, "name", key): [event.extra for event in found] for key, found in events.items()}


with case("asset_starts_consumers"):
    give.override(outlets=[asset("orders")])()

with case("asset_starts_consumers__first", schedule=[asset("orders")]):
    empty(outlets=[asset("report")])

with case("asset_starts_consumers__second", schedule=[asset("report")]):
    boom()

with case("asset_consumer_renders_ds"):
    empty(outlets=[asset("dated")])

with case("asset_consumer_renders_ds__consumer", schedule=[asset("dated")]):
    give("{{ ds | length }}")

with case("assets_and_or"):
    empty(outlets=[asset("a")]) >> give.override(outlets=[asset("b")])()

with case("assets_and_or__both", schedule=asset("a") & asset("b")):
    read_events()

with case("assets_and_or__either", schedule=asset("b") | asset("absent")):
    read_events()

with case("assets_and_or__unmet", schedule=asset("a") & asset("absent")):
    empty()

with case("assets_from_two_runs"):
    empty(outlets=[asset("late")])

with case("assets_from_two_runs__earlier"):
    empty(outlets=[asset("early")])

with case("assets_from_two_runs__consumer", schedule=[asset("early"), asset("late")]):
    read_events()

with case("no_asset_event_without_success"):
    boom.override(outlets=[asset("unmade")])()
    skip.override(outlets=[asset("unmade")])()

with case("no_asset_event_without_success__consumer", schedule=[asset("unmade")]):
    empty()

with case("asset_event_extra"):

    @task(outlets=[asset("counted")])
    def count():
        yield Metadata(asset("counted"), {"rows": 3})

    count()

with case("asset_event_extra__consumer", schedule=[asset("counted")]):
    read_events()

with case("asset_through_an_alias"):

    @task(outlets=[AssetAlias("case-exports")])
    def export(outlet_events=None):
        outlet_events[AssetAlias("case-exports")].add(asset("exported"), extra={"part": 1})

    export()

with case("asset_through_an_alias__consumer", schedule=[asset("exported")]):
    read_events()
