"""The cases' triggers. They are here because Airflow 3's triggerer cannot import from the dags folder."""

import asyncio

from airflow.triggers.base import BaseTrigger, TriggerEvent

# The least that a deferral or a reschedule lasts. Airflow 3 fails a task that is back on a worker before the
# scheduler has heard that it left the last one.
AWAY = 20


class Pause(BaseTrigger):
    """Waits, then does what `then` says."""

    def __init__(self, wait=AWAY, then="fire", payload=None):
        super().__init__()
        self.wait, self.then, self.payload = wait, then, payload

    def serialize(self):
        return "case_triggers.Pause", {"wait": self.wait, "then": self.then, "payload": self.payload}

    async def run(self):
        from airflow.triggers.base import TaskFailedEvent, TaskSkippedEvent, TaskSuccessEvent

        await asyncio.sleep(self.wait)
        if self.then == "raise":
            raise ConnectionError("the service went away")
        if self.then == "fire":
            yield TriggerEvent(self.payload)
        elif self.then == "succeed":
            yield TaskSuccessEvent(xcoms={"return_value": self.payload})
        elif self.then == "fail":
            yield TaskFailedEvent()
        elif self.then == "skip":
            yield TaskSkippedEvent()
