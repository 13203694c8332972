"""What is kept of a trial besides its weights, and its file in a keras-tuner project."""

import io
import json
from dataclasses import asdict, dataclass
from typing import Self

import keras
import numpy as np

from fbeta_tuner.integrations import rule_model
from fbeta_tuner.integrations.labelled_data import OutputName, Structure
from fbeta_tuner.integrations.objective import OutputFormat
from fbeta_tuner.integrations.scorer import EpochScorer, ScoredEpoch
from fbeta_tuner.tasks.base import Predictions


@dataclass(frozen=True)
class TrialRecord:
    """The best epoch of a trial.

    Attributes:
        epoch_scores: The score of each scored epoch.
        seconds: The time from the start of the trial to the end of its training.
        input_description: See `rule_model.describe_inputs`.
    """

    best: ScoredEpoch
    epoch_scores: tuple[float, ...]
    seconds: float
    output_name: OutputName
    input_description: Structure

    @classmethod
    def create_from_scorer(cls, scorer: EpochScorer, seconds: float) -> Self:
        """Return the record of a scorer that has a best epoch."""
        assert scorer.best is not None and scorer.validation_data is not None
        description = rule_model.describe_inputs(scorer.model, scorer.validation_data)
        return cls(scorer.best, tuple(scorer.scores), seconds, scorer.objective.output, description)

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        """Read what `serialize` returned."""
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            fields = json.loads(arrays["fields"].item())
            predictions = Predictions(arrays["labels"], arrays["probabilities"])
        best = ScoredEpoch(
            fields["epoch"],
            fields["score"],
            tuple(fields["offsets"]),
            OutputFormat(**fields["output_format"]),
            predictions,
        )
        scores = tuple(fields["epoch_scores"])
        return cls(best, scores, fields["seconds"], fields["output"], fields["inputs"])

    def serialize(self) -> bytes:
        """Return the contents of an .npz file."""
        fields = {
            "epoch": int(self.best.number),
            "score": self.best.score,
            "offsets": self.best.offsets,
            "output_format": asdict(self.best.output_format),
            "epoch_scores": self.epoch_scores,
            "seconds": self.seconds,
            "output": self.output_name,
            "inputs": self.input_description,
        }
        buffer, predictions = io.BytesIO(), self.best.predictions
        np.savez(
            buffer,
            fields=json.dumps(fields),
            labels=predictions.labels,
            probabilities=predictions.probabilities,
        )
        return buffer.getvalue()

    def build_decision_model(self, model: keras.Model) -> keras.Model:
        """Add the rule to `model`, which has the best epoch's weights."""
        return rule_model.build_decision_model(
            model,
            self.input_description,
            self.output_name,
            self.best.output_format,
            self.best.offsets,
        )

    def build_probability_model(self, model: keras.Model) -> keras.Model:
        """Give `model` the output that a run directory's model has before its rule."""
        return rule_model.build_probability_model(
            model, self.input_description, self.output_name, self.best.output_format
        )
