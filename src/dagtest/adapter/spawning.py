"""A worker runs a DAG's file under a made-up name, so a new Python that a task starts cannot import it."""

import pickle
from types import FunctionType
from typing import TYPE_CHECKING, Any

from dagtest.adapter.structure import defining_file, file_of
from dagtest.patching import PatchGroup, mends

if TYPE_CHECKING:  # It imports Airflow.
    from dagtest.adapter.worker import Workers

SPAWNING = PatchGroup()


@mends("multiprocessing.spawn:get_preparation_data", SPAWNING)
def _note_new_python(workers: "Workers", prepare: Any, name: str) -> Any:
    """It is called for each child that is no plain fork."""
    if worker := workers.current:
        worker.has_spawned = True
    return prepare(name)


@mends("multiprocessing.reduction:ForkingPickler.reducer_override", SPAWNING, is_new=True)
def _refuse_own_code(workers: "Workers", _: None, pickler: Any, sent: Any) -> Any:
    """Here the child could import it. On a deployment it dies, and a Pool then waits for good."""
    worker = workers.current
    if worker and worker.has_spawned and isinstance(sent, FunctionType | type):
        file = defining_file(sent)
        if file == file_of(worker.run.dag) and file.is_relative_to(workers.dags_folder):
            raise pickle.PicklingError(
                f"A worker's child process cannot import {sent.__qualname__} from the DAG's own file, unless it is a "
                'plain fork. Move it to a module that the DAG imports, or use multiprocessing.get_context("fork").'
            )
    return NotImplemented
