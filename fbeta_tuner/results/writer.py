"""Saving the search's model, and deciding whether it replaces an earlier one."""

import importlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fbeta_tuner.config.schema import Config
from fbeta_tuner.data.dataset import Dataset
from fbeta_tuner.data.source import TEST, VALIDATION
from fbeta_tuner.data.splits import Split
from fbeta_tuner.execution.local_executor import LocalExecutor
from fbeta_tuner.metrics.decision import DecisionRule
from fbeta_tuner.metrics.signal import SignalTest
from fbeta_tuner.records import DeviceInfo, EnsembleMember, Trial
from fbeta_tuner.results import artifacts, checks, saver
from fbeta_tuner.results.evaluation import load_predictions, upgrade_summary
from fbeta_tuner.results.held_out import HeldOutCheck, plan_held_out_check
from fbeta_tuner.results.model_runner import (
    SAVED_MODEL_MODULE,
    Latency,
    ModelRequest,
    run_saved_model,
    run_saved_models,
)
from fbeta_tuner.results.previous_model import is_improvement, list_possible_members
from fbeta_tuner.results.run_directory import RunDirectory
from fbeta_tuner.results.summary import (
    BestTrial,
    DataSummary,
    ModelSummary,
    Provenance,
    SearchSummary,
    Summary,
    load_summary,
    save_summary,
)
from fbeta_tuner.search.selection import Selection
from fbeta_tuner.spaces.parameters import Params
from fbeta_tuner.storage.sqlite import ArrayKey, SQLiteStorage
from fbeta_tuner.tasks.evaluator import Evaluator
from fbeta_tuner.training.messages import MappedArrayView, TrainingContext

PRELOADED_MODULES = ("sklearn.metrics", "fbeta_tuner.results.report.html")

type Members = Sequence[EnsembleMember]


@dataclass(frozen=True)
class ResultWriter:
    """Writes the model files and summary.json. The caller holds the run directory's lock.

    Attributes:
        evaluator: The one that the search ranked its trials with.
        trials: All trials of the search, by number.
        inputs: Every row of `data`, for the workers.
        backbone_seconds: The time that a pretrained backbone takes for one image.
    """

    directory: RunDirectory
    storage: SQLiteStorage
    config: Config
    data: Dataset
    split: Split
    evaluator: Evaluator
    trials: Sequence[Trial]
    inputs: MappedArrayView
    context: TrainingContext
    executor: LocalExecutor
    backbone_seconds: float = 0.0

    def write_results(
        self, selection: Selection, search: SearchSummary, device: DeviceInfo
    ) -> Summary:
        """Save and verify `selection`, unless the saved model is as good on validation.

        A replaced model moves to previous/N. If it is kept, the test set is not scored.

        Args:
            selection: The best model of the search so far.
            search: The `search` section of the summary.
            device: What the search trained on.

        Raises:
            RunError: Verification failed. A model that was verified earlier stays in place.
        """
        if self.evaluator.floors:  # they are established only for the held-out networks
            selection = replace(selection, members=selection.held_out_members)
        predictions = selection.predictions
        signal = self.evaluator.task.detect_signal(
            predictions,
            candidate_count=sum(trial.score is not None for trial in self.trials),
            is_cross_validated=self.split.fold_count > 1,
        )
        previous = load_summary(self.directory)
        if previous:
            row_count = len(load_predictions(self.storage, ArrayKey.VALIDATION).labels)
            is_better = is_improvement(self.evaluator, predictions, signal, previous, row_count)
            if not is_better and (intact := self.restore_model(previous)):
                search = search.model_copy(update={"kept_previous_model": True})
                summary = upgrade_summary(intact, self.storage).model_copy(
                    update={"search": search}
                )
                save_summary(self.directory, summary)
                return summary

        rule = self.evaluator.fit_rule(predictions)
        # The count is stored first, so that a kill cannot hide an evaluation of the test set.
        evaluation_count = self.storage.load_metadata().test_evaluation_count + 1
        self.storage.update_metadata(test_evaluation_count=evaluation_count)
        # The coordinator is otherwise idle while the workers save and run the files.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(preload_modules)
            calibrator = thread.submit(self.evaluator.fit_calibrator, predictions, rule.offsets)
            reloaded = self._save_and_reload(selection, rule, signal, search, device)
        checked = saver.check_model(
            reloaded,
            self.config.objective,
            rule,
            predictions,
            evaluation_count,
            self.executor,
            calibrator.result(),
        )
        if previous and previous.verified:
            checks.raise_verification_error(checked.discrepancies)
        saver.commit_model(
            self.directory,
            self.storage,
            checked,
            saved_members=selection.members,
            held_out_members=selection.held_out_members,
        )
        checks.raise_verification_error(checked.discrepancies)
        return checked.summary

    def restore_model(self, summary: Summary) -> Summary | None:
        """Rebuild each model file that is missing or damaged from the stored weights.

        A rebuilt file is reloaded, and must have the verified weights. The test set is not read.

        Returns:
            The summary of the intact files, or None if the verified weights are no longer stored.
        """
        metadata, directory = self.storage.load_metadata(), self.directory
        for path, model in artifacts.list_model_files(directory, summary).items():
            if not artifacts.find_model_damage(path):
                continue
            is_best = path == directory.model
            members = metadata.saved_members if is_best else metadata.held_out_members
            options = [members] if members else list_possible_members(summary, self.trials)
            temporary_path = directory.scratch / path.name
            if not any(self._rebuild_file(m, summary, model, temporary_path) for m in options):
                return None
            updated = artifacts.update_file_fields(model, temporary_path)
            summary = summary.model_copy(update={"model" if is_best else "held_out_model": updated})
            save_summary(directory, summary)
            artifacts.archive_damaged_model(directory, path)
            temporary_path.replace(path)
        return summary

    def _rebuild_file(
        self, members: Members, summary: Summary, expected: ModelSummary, path: Path
    ) -> bool:
        """Save `members` to `path`, and return whether the file has the expected weights."""
        self._save_files({path: members}, summary.rule.offsets)
        inputs = self.inputs[np.flatnonzero(self.split.folds >= 0)[:2]]
        output = run_saved_model(
            self.executor, path, inputs, self.data.input_format, self.context.model
        )
        return output.weights_sha256 == expected.weights_sha256

    def _save_and_reload(
        self,
        selection: Selection,
        rule: DecisionRule,
        signal: SignalTest,
        search: SearchSummary,
        device: DeviceInfo,
    ) -> saver.ReloadedModel:
        """Run best.keras on the test set, and the held-out networks on validation rows."""
        check = plan_held_out_check(selection, self.trials, self.split)
        test_rows, input_format = self.split.get_rows(TEST), self.data.input_format
        path = self.directory.scratch / self.directory.model.name
        inputs = self.inputs[np.concatenate([test_rows, check.rows])]
        files: dict[Path, Members] = {path: selection.members}
        requests = [ModelRequest(path, inputs, input_format, True, check.member_groups)]
        if not check.is_in_saved_model:
            other_path = path.with_name(self.directory.held_out_model.name)
            files[other_path] = selection.held_out_members
            requests = [
                ModelRequest(path, self.inputs[test_rows], input_format, measure_latency=True),
                ModelRequest(other_path, inputs, input_format, False, check.member_groups),
            ]
        models = self._save_files(files, rule.offsets)
        outputs = run_saved_models(self.executor, requests, self.context.model)
        for model, output in zip(models, outputs, strict=True):
            checks.check_weights(output.weights_sha256, model.weights_sha256)

        task, labels, test_count = self.evaluator.task, self.data.labels, len(test_rows)
        held_out_test, validation_scores = check.split_output(outputs[-1], test_count)
        subsets = {TEST: (labels[test_rows], outputs[0].scores[:test_count])}
        if self.split.fold_count == 1:
            subsets[VALIDATION] = (labels[check.rows], validation_scores)
        expected = selection.predictions.probabilities[check.prediction_indices]
        assert outputs[0].latency
        return saver.ReloadedModel(
            self._describe_provenance(models, check, outputs[0].latency, signal, search, device),
            list(files),
            subsets,
            None if self.data.groups is None else self.data.groups[test_rows],
            outputs[0].probabilities[:test_count],
            held_out_test if selection.is_refitted else None,
            checks.find_output_discrepancies(
                validation_scores, task.apply_rule(expected, rule.offsets)
            ),
        )

    def _save_files(
        self, files: dict[Path, Members], offsets: Sequence[float]
    ) -> list[ModelSummary]:
        """Save the members of each path, in parallel."""
        calls = (
            (self.context, self.data.input_format, self._load_weights(members), offsets, path)
            for path, members in files.items()
        )
        results = self.executor.map(f"{SAVED_MODEL_MODULE}:save_model", calls)
        return [
            ModelSummary(
                input=self.data.input_format,
                members=[member.trial_number for member in members],
                refit_count=sum(member.is_refit for member in members),
                parameters=saved.parameter_count,
                bytes=path.stat().st_size,
                seconds_per_image=self._sum_prediction_seconds(members),
                weights_sha256=saved.weights_sha256,
                sha256=artifacts.hash_path(path),
            )
            for (path, members), saved in zip(files.items(), results, strict=True)
        ]

    def _load_weights(self, members: Members) -> list[tuple[Params, bytes]]:
        return [
            (self.trials[m.trial_number].params, self.storage.load_checkpoint(m.checkpoint).weights)
            for m in members
        ]

    def _sum_prediction_seconds(self, members: Members) -> float:
        timings = [self.trials[member.trial_number].timings for member in members]
        return self.backbone_seconds + sum(t.prediction_seconds for t in timings if t)

    def _describe_provenance(
        self,
        models: Sequence[ModelSummary],
        check: HeldOutCheck,
        latency: Latency,
        signal: SignalTest,
        search: SearchSummary,
        device: DeviceInfo,
    ) -> Provenance:
        winner = self.trials[models[-1].members[0]]
        assert winner.score is not None
        jobs = [job for job in winner.history if job.replica_index == 0 and job.fold == 0]
        epochs = sum(job.example_count for job in jobs) / self.context.profile.row_count
        has_all_folds = check.saved_fold_count == self.split.fold_count
        return Provenance(
            classes=list(self.data.classes),
            is_multilabel=self.data.is_multilabel,
            best=BestTrial(trial=winner.number, params=winner.params, epochs=round(epochs, 3)),
            val_fbeta=winner.score,
            default_val_fbeta=self.trials[0].score,
            signal=signal,
            model=models[0],
            held_out_model=models[1] if len(models) > 1 else None,
            latency_ms=latency.milliseconds,
            latency_runtime=latency.runtime,
            max_latency_ms=self.config.search.max_latency_ms,
            device=device.kind.value,
            device_name=device.name,
            backend=device.backend,
            search=search,
            data=DataSummary(
                name=self.data.name,
                fingerprint=self.data.fingerprint,
                folds=self.split.fold_count,
                scored_folds=None if has_all_folds else check.scored_fold_count,
                saved_folds=None if has_all_folds else check.saved_fold_count,
                path_column=self.config.data.path_column,
            ),
            versions=saver.get_versions(),
        )


def preload_modules(should_stop: Callable[[], bool] = lambda: False) -> None:
    """Import what verification and the report need, which takes over a second, or until told."""
    for name in PRELOADED_MODULES:
        if not should_stop():
            importlib.import_module(name)
