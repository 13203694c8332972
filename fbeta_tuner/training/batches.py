"""The order of the training rows, and the inputs on the device."""

import math

import numpy as np

from fbeta_tuner.tasks.base import Tensor
from fbeta_tuner.training import backends
from fbeta_tuner.training.messages import MappedArrayView

# Larger inputs stay in the memory-mapped file, which all the workers of a machine share.
MAX_CPU_RESIDENT_BYTES = 16 * 2**20
MAX_GPU_RESIDENT_FRACTION = 0.4  # of the GPU's memory
CPU_BLOCK_BYTES = 1 * 2**20
GPU_BLOCK_BYTES = 128 * 2**20
MAX_STEPS_PER_CALL = 256


class RowSampler:
    """Draws rows without replacement, one shuffled epoch after another.

    Args:
        rows: The rows to draw from, shape (row_count,).
        rates: The expected number of times that each row occurs in an epoch, shape (row_count,).
        rng: The source of the order.
    """

    def __init__(self, rows: np.ndarray, rates: np.ndarray, rng: np.random.Generator) -> None:
        self._rows, self._rates, self._rng = rows, rates, rng
        self._queue = rows[:0]

    def draw_rows(self, count: int) -> np.ndarray:
        """Return the next `count` rows. The sequence does not depend on the sizes of the draws."""
        epochs, available = [self._queue], len(self._queue)
        while available < count:
            repeats = (self._rates + self._rng.random(len(self._rows))).astype(int)
            epochs.append(self._rng.permutation(np.repeat(self._rows, repeats)))
            available += len(epochs[-1])
        rows, self._queue = np.split(np.concatenate(epochs), [count])
        return rows


class DeviceInputs:
    """Inputs in their stored dtype: resident on the device if they fit, or else streamed in blocks.

    Attributes:
        row_shape: The shape of one input.
        is_resident: Whether all the rows are on the device.
    """

    def __init__(self, view: MappedArrayView) -> None:
        self._file, self._index = view.map_file(), view.index
        self.row_shape: tuple[int, ...] = self._file.shape[1:]
        self._row_bytes = math.prod(self.row_shape) * self._file.itemsize
        memory = backends.get_backend().get_gpu_memory()
        limit = MAX_GPU_RESIDENT_FRACTION * memory if memory else MAX_CPU_RESIDENT_BYTES
        self._block_bytes = GPU_BLOCK_BYTES if memory else CPU_BLOCK_BYTES
        self.is_resident = len(view) * self._row_bytes <= limit
        if self.is_resident:
            self._data = backends.get_backend().copy_to_device(self._file[self._index])

    def get_max_steps(self, batch_size: int) -> int:
        """Return the number of batches that one call can receive."""
        if self.is_resident:
            return MAX_STEPS_PER_CALL
        return min(max(self._block_bytes // (batch_size * self._row_bytes), 1), MAX_STEPS_PER_CALL)

    def load_rows(self, rows: np.ndarray, capacity: int) -> tuple[Tensor, np.ndarray]:
        """Return a tensor that contains `rows`, and their indices in it, padded to `capacity`.

        The shapes depend only on `capacity`, so a compiled function accepts every result.
        """
        indices = np.zeros(capacity, "int32")
        if self.is_resident:
            indices[: len(rows)] = rows
            return self._data, indices
        indices[: len(rows)] = np.arange(len(rows))
        block = np.zeros((capacity, *self.row_shape), self._file.dtype)
        block[: len(rows)] = self._file[self._index[rows]]
        return backends.get_backend().copy_to_device(block), indices
