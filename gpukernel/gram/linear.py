"""The linear kernel, whose expansions are explicit weight vectors."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp

from gpukernel.gram.fused import FusedGram
from gpukernel.ops import Array, Variables


class LinearGram(FusedGram):
    """K = X X', applied as X (X' w) in float64. Only blocks are computed entry by entry,
    and products for which so many vectors w would pass the budget.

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

    def _affords(self, weights: Array, starts: np.ndarray) -> bool:
        """Whether a vector for each output and segment fits the budget. One or two always do."""
        vectors = len(weights) * (len(starts) - 1)
        return vectors <= 2 or 8 * vectors * self.rank <= self.budget_bytes / 4

    def sweeps(self, variables: Variables, goal: float) -> Iterator[int]:
        diagonal = self.diagonal[variables.rows]
        return self.ops.sweeps(self.table, self.link.scale, variables, diagonal, goal)

    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> Any:
        return self, rows, starts

    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        if not self._affords(weights, starts):
            return super().expansion(rows, starts, weights)
        scaled = (self.link.scale**2 * line for line in weights)
        return [self.table.combine(rows, starts, line) for line in scaled]

    def apply(self, view: Any, expansion: Any, out: Array) -> None:
        gram, rows, starts = view
        if not isinstance(expansion, list):
            return super().apply(gram.points.targets(rows, starts, 0), expansion, out)
        for vectors, line in zip(expansion, out, strict=True):
            gram.table.project(rows, starts, vectors, line)

    def matmul(
        self, view: Any, rows: Array, starts: np.ndarray, weights: Array, out: Array
    ) -> None:
        if not self._affords(weights, starts):
            return super().matmul(view, rows, starts, weights, out)
        self.apply(view, self.expansion(rows, starts, weights), out)

    def offsets(self, rows: Array, starts: np.ndarray, weights: Array) -> np.ndarray:
        segments = len(starts) - 1
        origin = self.like(sp.csr_array((1, self.table.columns))).at(np.float64)
        view = origin.view(self.ops.zeros(segments, "int64"), np.arange(segments + 1))
        out = self.ops.zeros((len(weights), segments))
        self.at(np.float64).matmul(view, rows, starts, weights, out)
        return self.ops.host(out)
