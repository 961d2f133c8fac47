"""The callbacks of the cases' deadlines, where a triggerer can import them."""

import os
from pathlib import Path


async def note_late(context):
    with Path(os.environ["CASE_NOTES"]).open("a") as notes:
        notes.write(f"{context['dag_run']['dag_id']} late while {context['dag_run']['state']}\n")
