"""The input of a model from the user's own script: any tensors, passed on unchanged."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class TensorSpec:
    """One input. `shape` omits the batch axis, and has None for an axis of any length."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    def format_shape(self) -> str:
        """Return the shape with its batch axis, such as "(N, any, 3)"."""
        sizes = ["N", *("any" if size is None else str(size) for size in self.shape)]
        return f"({', '.join(sizes)})"


@dataclass(frozen=True)
class TensorFormat:
    """The value of `model.input` in the summary.json of a run that `save_run` wrote."""

    noun: ClassVar[str] = "row"
    is_table: ClassVar[bool] = False

    tensors: tuple[TensorSpec, ...]
    kind: Literal["tensors"] = "tensors"

    @classmethod
    def from_model(cls, model: "keras.Model") -> Self:
        """Describe the inputs of a Functional model."""
        return cls(tuple(TensorSpec(x.name, tuple(x.shape[1:]), x.dtype) for x in model.inputs))

    def check_range(self, raw: object, name: str = "inputs") -> None:
        """Accept any values, since the range of the training data is not recorded."""

    def format_contract(self) -> str:
        """Return the inputs as text, such as "shape (N, 20), float32"."""
        if len(self.tensors) == 1:
            return f"shape {self.tensors[0].format_shape()}, {self.tensors[0].dtype}"
        return "; ".join(f"{t.name}: shape {t.format_shape()}, {t.dtype}" for t in self.tensors)

    def serialize(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible values."""
        return asdict(self)
