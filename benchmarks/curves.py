"""Record the built-in CNN's learning curves, for `benchmarks.scheduling` to replay.

Half of the validation rows give the scores that a search would see, and the other half the
held-out scores that judge it. No test row is used.
"""

import argparse
import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

from fbeta_tuner.api.context import create_run_context
from fbeta_tuner.api.worker_data import prepare_training_data
from fbeta_tuner.config.loader import load_config
from fbeta_tuner.data.source import hide_progress
from fbeta_tuner.execution.base import JobFailedError
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.models.registry import create_model_factory
from fbeta_tuner.records import TrainingLimits
from fbeta_tuner.spaces.serialization import serialize_parameter
from fbeta_tuner.training.messages import TrainingRequest

LENGTH_FRACTIONS = (1 / 27, 1 / 9, 1 / 3, 1)
DEFAULT_SEED_COUNT = 3
JOB_TIMEOUT = 3600


def list_candidates(context, candidate_count):
    """Return the default under several seeds, the initial design, then nearby and random points."""
    space, model, rng = context.space, context.model, random.Random(0)
    default = space.fill_defaults({})
    design = [space.fill_defaults(p) for p in model.get_initial_params(context.profile, space)]
    candidates = [default] * DEFAULT_SEED_COUNT + design
    while len(candidates) < candidate_count:
        if len(candidates) % 3:
            candidates.append(space.sample_neighbor(default, rng))
        else:  # a random architecture could take many times as long
            candidates.append(space.fill_defaults(space.sample(rng) | get_shape(model, default)))
    return candidates, len(design)


def get_shape(model, params):
    return {name: params[name] for name in model.get_static_params(params) if name != "mix"}


def record_dataset(source, executor, args):
    """Return one data set's entry of the JSON file."""
    settings = {
        "data": {"source": source, "validation": 0.35},
        "objective": {"beta": 2},
        "search": {"seconds": args.seconds},
    }
    config = load_config(settings, [])
    model = create_model_factory(config)
    context = create_run_context(config, model, None, hide_progress, executor.get_device)
    candidates, design_count = list_candidates(context, args.candidates)
    evaluator, idle_workers = context.validation.evaluator, Queue()
    for worker in executor.list_workers():
        idle_workers.put(worker.worker_id)

    def train_candidate(seed, params):
        worker_id, results = idle_workers.get(), []
        try:
            for fraction in LENGTH_FRACTIONS:
                limits = TrainingLimits(round(fraction * args.examples))
                request = TrainingRequest(params, seed, limits)
                results.append(executor.train(worker_id, request, JOB_TIMEOUT).result())
        except JobFailedError:
            return None
        finally:
            idle_workers.put(worker_id)
        return results

    def split_predictions(result):
        predictions = context.validation.pool_predictions({0: result.probabilities})
        return [predictions.select_rows(slice(start, None, 2)) for start in (0, 1)]

    with tempfile.TemporaryDirectory() as scratch:
        prepare_training_data(
            *(context.data, context.split, context.config, model, context.profile),
            *(executor, Path(scratch), hide_progress),
        )
        with ThreadPoolExecutor(executor.worker_count) as pool:
            curves = list(pool.map(train_candidate, range(len(candidates)), candidates))
    entries = []
    for params, results in zip(candidates, curves, strict=True):
        if results is None:
            continue
        halves, timings = list(map(split_predictions, results)), results[-1].timings
        entries.append(
            {
                "params": params,
                "example_rate": round(timings.example_count / timings.training_seconds),
                "validation": [round(evaluator.fit_rule(seen).fbeta, 4) for seen, _ in halves],
                "held_out": [round(evaluator.fit_rule(other).fbeta, 4) for _, other in halves],
            }
        )
    first, second = (split_predictions(results[-2])[0] for results in curves[:2])
    return {
        "space": {name: serialize_parameter(p) for name, p in context.space.items()},
        "design": candidates[DEFAULT_SEED_COUNT:][:design_count],
        "example_counts": [round(fraction * args.examples) for fraction in LENGTH_FRACTIONS],
        "training_row_count": context.profile.row_count,
        "paired_standard_error": evaluator.compare_predictions(first, second).standard_error,
        "candidates": entries,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--examples", type=int, default=150_000, help="of the longest training")
    parser.add_argument("--candidates", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=120, help="that size the default")
    parser.add_argument("--output", type=Path, default=Path("results/curves.json"))
    args = parser.parse_args()
    datasets = json.loads(args.output.read_text()) if args.output.exists() else {}
    with LocalExecutor(None, "auto") as executor:
        for source in args.sources:
            if (name := Path(source).stem) not in datasets:
                datasets[name] = record_dataset(source, executor, args)
                args.output.write_text(json.dumps(datasets, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
