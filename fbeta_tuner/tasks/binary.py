"""Exactly two classes."""

from dataclasses import dataclass

from fbeta_tuner.metrics.decision import DecisionRule
from fbeta_tuner.tasks.base import Tensor, Threshold
from fbeta_tuner.tasks.multiclass import MulticlassTask


@dataclass(frozen=True)
class BinaryTask(MulticlassTask):
    """Probabilities have two columns, and the rule is a threshold on the positive class."""

    class_count: int = 2

    @property
    def output_widths(self) -> tuple[int, ...]:
        return (1, 2)

    def compute_logits(self, outputs: Tensor, is_logits: bool) -> Tensor:
        from keras import ops

        if outputs.shape[-1] == 1:
            negative = ops.zeros_like(outputs) if is_logits else ops.relu(1.0 - outputs)
            outputs = ops.concatenate([negative, outputs], axis=-1)
        return super().compute_logits(outputs, is_logits)

    def get_threshold(self, rule: DecisionRule) -> Threshold:
        return Threshold(rule.pos_label, rule.threshold)
