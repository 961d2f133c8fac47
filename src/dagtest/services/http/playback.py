"""One run's use of a recording: what it plays, what it records, and what it says of a miss."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime

from dagtest.fixtures import recordings
from dagtest.fixtures.exchange import Exchange, Reply, Sent
from dagtest.sandbox.guard import Mode
from dagtest.scrubbing.scrubber import Scrubber
from dagtest.services.http.matching import Player, differences, nearest
from dagtest.services.http.tidy import clean_reply, clean_request


@dataclass
class Playback:
    scrubber: Scrubber = field(default_factory=Scrubber)
    exchanges: list[Exchange] = field(default_factory=list)
    recorded_at: datetime | None = None
    file: str = "fixtures/http/<dag_id>/default.yaml"
    how_to_record: str = ""
    default_of: Callable[[str], list[Exchange]] = lambda dag_id: []
    live: bool = False  # Whether requests that have no reply go to the real service.
    taken: list[tuple[Exchange, Scrubber]] | None = None
    """Where real traffic goes, unscrubbed and only in memory. None if nothing is being recorded."""

    def __post_init__(self) -> None:
        self._fallbacks: dict[str, list[Exchange]] = {}
        self._players = [Player(self.exchanges)]
        self._lock = threading.Lock()

    @property
    def mode(self) -> Mode:
        return "replay" if not self.live else "live" if self.taken is None else "record"

    def fall_back_on(self, dag_id: str) -> None:
        """Fall back on the default recording of a DAG that this run triggered."""
        if not self.live and dag_id not in self._fallbacks:
            self._fallbacks[dag_id] = self.default_of(dag_id)
            self._players.append(Player(self._fallbacks[dag_id]))

    def play(self, request: Sent) -> Reply | None:
        with self._lock:
            return next((found.reply for player in self._players if (found := player.take(request))), None)

    def record(self, request: Sent, reply: Reply) -> None:
        with self._lock:
            clean_reply(request, reply, self.scrubber, learn=True)  # A token that it issues is a secret from here on.
            if self.taken is not None:
                self.taken.append((Exchange(request, reply), self.scrubber))

    def unused(self) -> list[str]:
        """The replies that nothing has asked for."""
        return [self._describe(each) for each in self._players[0].unplayed() if not self.live]

    def explain_miss(self, who: str, request: Sent) -> str:
        """`request` is scrubbed already."""
        lines = [f"{who} made a request that has no reply in {self.file}:", f"  {request.method} {request.url}"]
        if known := [each for exchanges in (self.exchanges, *self._fallbacks.values()) for each in exchanges]:
            best = nearest(request, known)
            lines += ["The nearest one there is:", f"  {self._describe(best)}"]
            lines += [f"    {line}" for line in differences(request, clean_request(best.request, self.scrubber))]
        if unused := self.unused():
            lines += ["Nothing has asked for:", *(f"  {each}" for each in unused[:5])]
            lines += [f"  and {len(unused) - 5} more"] * (len(unused) > 5)
        short = replace(request, body=request.body if len(request.body or b"") < 500 else None)
        paste = recordings.dump([Exchange(short, Reply(200, "OK", [("Content-Type", "application/json")], b"{}"))])
        lines += [self.how_to_record] * bool(self.how_to_record)
        lines.append("To write the reply yourself, add to that file:")
        lines += [] if self.exchanges else [f"version: {recordings.VERSION}", "exchanges:"]
        return "\n".join([*lines, paste.rstrip()])

    def _describe(self, exchange: Exchange) -> str:
        request, reply = exchange.request, exchange.reply
        return f"{request.method} {self.scrubber.text(request.url)} -> {reply.error or reply.status} ({exchange.place})"
