"""Label semantics and evaluation."""

from fbeta_tuner.tasks.base import Task
from fbeta_tuner.tasks.binary import BinaryTask
from fbeta_tuner.tasks.multiclass import MulticlassTask
from fbeta_tuner.tasks.multilabel import MultilabelTask


def create_task(class_count: int, is_multilabel: bool = False) -> Task:
    """Return the task for `class_count` exclusive classes, or for as many independent labels."""
    if is_multilabel:
        return MultilabelTask(class_count)
    return BinaryTask() if class_count == 2 else MulticlassTask(class_count)
