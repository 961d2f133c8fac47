"""The options of a run."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from dagtest.adapter.timetable import Moment
from dagtest.errors import DagtestError, did_you_mean
from dagtest.simulation.disturbance import Disturbance


@dataclass(frozen=True, kw_only=True)
class Options:
    variables: Mapping[str, Any] | None = None
    connections: Mapping[str, Any] | None = None
    conf: Mapping[str, Any] | None = None
    logical_date: Moment | None = None
    manual: bool = False
    now: Moment | None = None
    recording: str | None = None
    stubs: Mapping[Any, Any] | None = None
    fail: Mapping[Any, Any] | None = None
    events: Mapping[Any, Any] | None = None
    follow: bool = True
    at: Mapping[Any, Callable[[], object]] | None = None
    check: bool = True
    disturbance: Disturbance = field(default_factory=Disturbance)  # No test gives this one.

    @property
    def may_record(self) -> bool:
        """A recording is of the happy path."""
        return self.check and not self.fail

    def conf_as_json(self) -> Any:
        try:
            return json.loads(json.dumps(dict(self.conf or {})))
        except (TypeError, ValueError) as error:
            raise DagtestError(f"conf reaches a real run as JSON, and this one cannot: {error}") from None

    def refuse(self, caller: str, *names: str) -> None:
        for name in (name for name in names if getattr(self, name)):
            raise DagtestError(f"{caller} takes no {name}: the scheduler makes its runs.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        known = [each.name for each in fields(cls) if each.name != "disturbance"]
        for name in sorted(given.keys() - known):
            raise DagtestError(f"A run has no option {name!r}. {did_you_mean(name, known)}")
        for name in ("variables", "connections", "conf", "stubs", "fail", "at", "events"):
            if not isinstance(given.get(name) or {}, Mapping):
                raise DagtestError(f"{name} takes a dict, not a {type(given[name]).__name__}.")
        return cls(**given)
