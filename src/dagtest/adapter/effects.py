"""The effects that tasks have on Airflow's own database: variables and asset events."""

import json

from dagtest.adapter.database import MetadataDatabase
from dagtest.sandbox.guard import current_guard, note_effect
from dagtest.versions import since


def note_effects(database: MetadataDatabase) -> None:
    word, name = ("asset", "name") if since(3) else ("dataset", "uri")
    asset = f"(SELECT {name} FROM {word} WHERE id = NEW.{word}_id)"
    database.listen(f"INSERT ON {word}_event", _asset_event, asset, "NEW.extra")
    database.listen("DELETE ON variable", _variable_deleted, "OLD.key")
    for event in ("INSERT", "UPDATE"):
        database.listen(f"{event} ON variable", _variable_set, "NEW.key")


def _asset_event(name: str, extra: str | None) -> None:
    note_effect("asset", "write", name, extra=json.loads(extra or "{}"))


def _variable_deleted(key: str) -> None:
    note_effect("variable", "delete", key)


def _variable_set(key: str) -> None:
    # Before 3.1, Airflow sets a variable by deleting it first.
    effects = guard.caller().effects if (guard := current_guard()) and not since(3, 1) else []
    if effects and str(effects[-1]) == f"variable delete {key}":
        effects.pop()
    note_effect("variable", "write", key)
