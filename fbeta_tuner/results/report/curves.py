"""Learning curves, for the report and for TensorBoard."""

from pathlib import Path

from fbeta_tuner.records import JobRecord, Trial

type Curve = list[tuple[int, float]]


def build_curves(trial: Trial) -> dict[str, Curve]:
    """Return the curves "loss" and "val_fbeta" of the first network, by its training examples."""
    example_count = 0
    curves: dict[str, Curve] = {"loss": [], "val_fbeta": []}
    for job in trial.history:
        if _is_first_network(job):
            curves["loss"] += [
                (example_count + job.example_count * index // len(job.losses), loss)
                for index, loss in enumerate(job.losses, 1)
            ]
            example_count += job.example_count
            curves["val_fbeta"].append((example_count, job.score))
    return curves


def log_to_tensorboard(directory: Path, trial: Trial) -> None:
    """Append the points of the trial's latest job to its log under `directory`."""
    from tensorboard.summary import Writer

    if trial.history and _is_first_network(trial.history[-1]):
        writer = Writer(str(directory / f"trial_{trial.number}"))
        for tag, points in build_curves(trial).items():
            new_count = len(trial.history[-1].losses) if tag == "loss" else 1
            for step, value in points[len(points) - new_count :]:
                writer.add_scalar(tag, value, step)
        writer.close()


def _is_first_network(job: JobRecord) -> bool:
    """Other replicas and other folds train other weights, so they do not continue its curve."""
    return job.replica_index == 0 and job.fold == 0
