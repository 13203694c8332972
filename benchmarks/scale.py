"""Worker utilization and the coordinator's CPU time at 8 and 64 workers, with simulated trials."""

import time

from fbeta_tuner.data.profile import DatasetProfile
from fbeta_tuner.models.cnn import CnnFactory
from fbeta_tuner.records import DeviceInfo
from fbeta_tuner.search.config import SchedulerConfig
from fbeta_tuner.search.sampler import CandidateSpace
from fbeta_tuner.search.simulation import SimulatedMachine, simulate_search
from fbeta_tuner.spaces.parameters import Space

SECONDS = 90
PROFILE = DatasetProfile((28, 28, 1), (5000,) * 10, 30, 70, False)


def get_score(params, example_count):
    return (0.99 - params["dropout"] / 5) * (1 - 0.2 / (1 + example_count / 20_000))


def main():
    model = CnnFactory()
    candidates = CandidateSpace(
        Space(model.get_search_space(PROFILE, SECONDS, DeviceInfo())),
        get_static_params=model.get_static_params,
        get_compile_key=model.get_compile_key,
    )
    print("| Engine | Workers | Trials | Workers busy | Coordinator CPU |\n|---|---|---|---|---|")
    for engine in (("optuna", "tpe", None), ("keras-tuner", "hyperband", None)):
        for worker_count in (1, 8, 64):  # the first imports the engine, and is not shown
            machine = SimulatedMachine(
                get_score, worker_count=worker_count, checkpoint_bytes=400_000
            )
            start_time = time.process_time()
            result = simulate_search(SchedulerConfig(SECONDS), candidates, machine, engine)
            coordinator_seconds = time.process_time() - start_time
            seconds = result.end_time - machine.startup_seconds
            busy = result.state.progress.usage.job_seconds / worker_count / seconds
            if worker_count > 1:
                print(
                    f"| {engine[0]} | {worker_count} | {len(result.state.finished_trials)} | "
                    f"{busy:.0%} | {coordinator_seconds / seconds:.0%} |"
                )


if __name__ == "__main__":
    main()
