"""An asyncio event loop whose timers are on the run's clock."""

import selectors
import threading
from collections.abc import Callable
from typing import Any

from dagtest.patching import mends
from dagtest.sandbox.time import clock

_PATIENCE = 2.0  # The real seconds that a loop with nothing to wait for gives a thread to wake it.


class VirtualSelector(selectors.DefaultSelector):
    """Sleeps on the run's clock whenever its loop has only timers to wait for."""

    def __init__(self, loop: Any, over: threading.Event) -> None:
        super().__init__()
        self._over = over
        self._patience = _PATIENCE
        self._jobs: set[Any] = set()
        VirtualSelector._note_job.apply(self, to=loop)
        _without_timeout.apply(to=loop)

    @mends("asyncio:SelectorEventLoop.run_in_executor")
    def _note_job(self, run_in_executor: Callable[..., Any], *args: Any) -> Any:
        """The clock must not jump while a loop waits for a thread."""
        job = run_in_executor(*args)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        return job

    def select(self, timeout: float | None = None) -> Any:
        if self._over.is_set() or timeout == 0:
            return super().select(timeout)
        serves_others = timeout is None and threading.current_thread() is not threading.main_thread()
        if self._jobs or serves_others or len(self.get_map()) > 1:  # A socket, beside the loop's own wake-up pipe.
            return super().select(0.05 if timeout is None else min(timeout, 0.05))
        # With no timer either, only a thread that the loop does not know of can wake it.
        if not (ready := super().select(self._patience if timeout is None else 0)):
            self._patience = 0 if timeout is None else _PATIENCE
            clock.sleep(3600 if timeout is None else timeout)
        return ready


@mends("asyncio:SelectorEventLoop.shutdown_default_executor")
def _without_timeout(shut_down: Callable[[], Any], *_: Any) -> Any:
    """Its timeout on real threads would pass at once."""
    return shut_down()
