"""Tables and a plot from the results file. Over several seeds, each figure is the median."""

import math
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

PLOTTED = {"optuna": "#1f5fa8", "keras-tuner": "#2a9d8f", "dinov2-small": "#7b3fa0"}
PEER_COLORS = {"no-search": "#d1495b", "optuna-tpe": "#e08e0b", "kt-bayesian": "#8d6a4f"}


def format_tables(results):
    ours, peers = _group_results(results)
    lines = [
        "| Data | Peer | Seconds | Seeds | Validation | Test | First reached at |",
        "|---" * 7 + "|",
    ]
    for (data, name, seconds), runs in peers.items():
        val, test = _get_final_score(runs, "val"), _get_final_score(runs, "test")
        lines.append(
            f"| {data} | {name} | {seconds} | {len(runs)} | {val:.4f} | {test:.4f} | "
            f"{_get_time_to_score(runs, 'test', test):.0f} s |"
        )
    lines += [
        "",
        "| Data | fbeta-tuner | Budget | Seeds | Wall | Trials | Validation | Test | With "
        "argmax | In steps | Memory |",
        "|---" * 11 + "|",
    ]
    for (data, name, seconds), runs in ours.items():
        m = {
            key: np.median([run[key] for run in runs])
            for key in runs[0]
            if key not in ("trace", "rule", "calibration_error")
        }
        lines.append(
            f"| {data} | {name} | {seconds} | {len(runs)} | {m['wall']:.1f} | "
            f"{m['trials']:.0f} | {m['val']:.4f} "
            f"| {m['test']:.4f} | {m['argmax']:.4f} | {m['stepping']:.0%} | {m['gb']:.1f} GB |"
        )
    return "\n".join([*lines, "", *_format_speedups(ours, peers)])


def write_plot(results, path):
    ours, peers = _group_results(results)
    names = list(dict.fromkeys(data for data, _, _ in [*ours, *peers]))[::-1]
    names.sort(key=lambda name: name != "mnist")
    figure = Figure(
        (4.6 * min(len(names), 2), 3.3 * math.ceil(len(names) / 2)), layout="constrained"
    )
    for index, data in enumerate(names, 1):
        axes = figure.add_subplot(math.ceil(len(names) / 2), min(len(names), 2), index)
        for name, color in PLOTTED.items():
            points = [
                [np.median([r[k] for r in runs]) for k in ("wall", "test")]
                for key, runs in ours.items()
                if key[:2] == (data, name)
            ]
            if points:
                axes.plot(*np.transpose(points), "o-", color=color, label=f"fbeta-tuner, {name}")
        peer_runs = [(key, runs) for key, runs in peers.items() if key[0] == data]
        for (_, name, seconds), runs in peer_runs:
            peer, times = name.split()[0], np.geomspace(8, seconds, 200)
            axes.plot(
                times,
                [np.median([_get_score_at(run, t) for run in runs]) for t in times],
                color=PEER_COLORS.get(peer, "#777777"),
                lw=1,
                label=f"peer, {peer}",
            )
        axes.set(
            title=data,
            xscale="log",
            xlabel="seconds, whole process",
            ylabel="test macro F2",
            xticks=[10, 20, 60, 120, 240],
        )
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        low, high = axes.get_ylim()
        worst = min((_get_final_score(runs, "test") for _, runs in peer_runs), default=0)
        axes.set_ylim(max(low, 1 - 1.5 * (1 - worst)), high)  # leaves out the first, poor epochs
    lines = dict(sorted({line.get_label(): line for a in figure.axes for line in a.lines}.items()))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def _group_results(results):
    ours, peers = defaultdict(list), defaultdict(list)
    rows = [(*key.split("/"), run) for key, run in results.items()]
    for data, name, seconds, _, run in sorted(
        rows, key=lambda row: (row[0], row[1], float(row[2]))
    ):
        (ours if "test" in run else peers)[data, name, int(seconds)].append(run)
    return ours, peers


def _get_score_at(run, seconds):
    """The test score of the model that the peer would have chosen by then."""
    return [math.nan, *(row["test"] for row in run["trace"] if row["seconds"] <= seconds)][-1]


def _get_final_score(runs, key):
    return np.median([run["trace"][-1][key] for run in runs])


def _get_time_to_score(runs, key, score):
    return np.median(
        [
            next((row["seconds"] for row in run["trace"] if row[key] >= score), math.inf)
            for run in runs
        ]
    )


def _format_speedups(ours, peers):
    """Against the moment that the best peer first had its final score, not against its budget."""
    for data, name in dict.fromkeys(key[:2] for key in ours):
        key = "val" if name == "peers' model" else "test"
        peer_runs = [
            runs
            for k, runs in peers.items()
            if k[0] == data and (key == "test" or k[1] != "no-search")
        ]
        if peer_runs and name in ("optuna", "keras-tuner", "peers' model"):
            best = max(peer_runs, key=lambda runs, key=key: _get_final_score(runs, key))
            score = _get_final_score(best, key)
            walls = [
                np.median([r["wall"] for r in runs])
                for k, runs in ours.items()
                if k[:2] == (data, name) and np.median([r[key] for r in runs]) >= score
            ]
            peer_seconds = _get_time_to_score(best, key, score)
            description = (
                f"{min(walls):.1f} s, {peer_seconds / min(walls):.1f}x sooner"
                if walls
                else "not in these budgets"
            )
            yield (
                f"- {data}, {name}: the best peer's {key} score, {score:.4f}, took it "
                f"{peer_seconds:.0f} s; ours: {description}."
            )
