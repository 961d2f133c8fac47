"""A trigger in the dags folder."""

from case_triggers import Pause


class InTheFolder(Pause):
    def serialize(self):
        return "folder_trigger.InTheFolder", super().serialize()[1]
