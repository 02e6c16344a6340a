"""The linear kernel, whose expansions are explicit weight vectors."""

from typing import Any

import numpy as np

from gpukernel.gram.fused import FusedGram
from gpukernel.ops import Array


class LinearGram(FusedGram):
    """K = X X', applied as X (X' w) in float64. Only blocks are computed entry by entry.

    The table may be centred if the weights of every expansion sum to zero. That adds the same
    amount to each of its values, which `offsets` gives.
    """

    explicit = True

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.rank = self.table.columns

    def factor(self, rows: Array) -> Array:
        weights = self.ops.zeros(len(rows)) + self.link.scale
        return self.table.combine(rows, np.arange(len(rows) + 1), weights)

    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> Any:
        return self.table, rows, starts

    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        scaled = (self.link.scale**2 * line for line in weights)
        return [self.table.combine(rows, starts, line) for line in scaled]

    def apply(self, view: Any, expansion: Any, out: Array) -> None:
        table, rows, starts = view
        for vectors, line in zip(expansion, out, strict=True):
            table.project(rows, starts, vectors, line)

    def matmul(
        self, view: Any, rows: Array, starts: np.ndarray, weights: Array, out: Array
    ) -> None:
        self.apply(view, self.expansion(rows, starts, weights), out)

    def offsets(self, rows: Array, starts: np.ndarray, weights: Array) -> np.ndarray:
        segments = len(starts) - 1
        origin = self.table.origin(), self.ops.zeros(segments, "int64"), np.arange(segments + 1)
        out = self.ops.zeros((len(weights), segments))
        self.matmul(origin, rows, starts, weights, out)
        return self.ops.host(out)
