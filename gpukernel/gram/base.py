"""A Gram matrix that is never stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import numpy as np

from gpukernel.ops import Array, Ops, Precision, Variables, one_segment, sizes_of, starts_within

EPSILON: dict[Precision, float] = {np.float32: 2.0**-24, np.float64: 2.0**-53}


class Gram(ABC):
    """K[i, j] = k(row i, row j), computed in tiles within `budget_bytes`.

    A product has two halves that can be prepared apart and reused: a *view* of the rows to
    evaluate, and an *expansion*, which is some rows with weights. Both come in segments (see
    `ops.base`), and segment s of a view meets only segment s of an expansion.
    """

    ops: Ops
    budget_bytes: int
    size: int
    precision: Precision = np.float64  # Of the entries. Sums are always float64.
    cost: float  # Multiply-adds per entry, or their equivalent in time.
    row_bytes: float  # What an expansion holds for each of its rows.
    positive: bool = False  # Known to be positive semi-definite.
    inexact: Array | None = None  # Of a `coded` twin: the rows that the rounding changed.
    constant_diagonal: bool = False
    rank: float = math.inf  # If finite, the number of columns that `factor` gives.
    explicit: bool = False  # A product costs rows + columns, not rows x columns.

    @property
    @abstractmethod
    def diagonal(self) -> Array:
        """K[i, i] for every row, in float64."""

    @property
    def roughness(self) -> Array:
        """For every row, a positive number in proportion to the rounding error of its entries."""
        return abs(self.diagonal) ** 0.5 + 1e-150

    @abstractmethod
    def like(self, X: Any) -> Self:
        """The same kernel on other rows, whose views can meet this one's expansions."""

    @abstractmethod
    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> Any:
        """Rows to evaluate. With `reuse`, some of the budget may go to making that quicker."""

    @abstractmethod
    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        """Rows with weights of shape (outputs, len(rows))."""

    @abstractmethod
    def apply(self, view: Any, expansion: Any, out: Array) -> None:
        """out[o, i] += sum over j of weights[o, j] K[view's row i, expansion's row j]."""

    @abstractmethod
    def fill(self, rows: Array, columns: Array, out: Array) -> None:
        """out[i, j] = K[rows[i], columns[j]], where `out` has this precision."""

    def at(self, precision: Precision) -> Self:
        """This matrix in another precision, if it can have it. The data is shared."""
        return self

    def coded(self, *, exact: bool) -> "Gram | None":
        """A quicker twin on rounded rows, if the device has one. It marks `inexact` rows.

        With `exact`, only if the rounding looks likely to change no row.
        """
        return None

    def exactly_coded(self) -> "Gram | None":
        """The `coded` twin, if the rounding changes no row. It then serves as float32."""
        twin = self.coded(exact=True)
        return twin if twin and twin.inexact is not None and not twin.inexact.any() else None

    def on(self, ops: Ops, budget_bytes: int) -> Self:
        """This matrix with other threads of the same device, and a share of the budget."""
        other = copy(self)
        other.ops, other.budget_bytes = ops, budget_bytes
        return other

    def factor(self, rows: Array) -> Array:
        """V such that K[rows, rows] = V V', if `rank` is finite."""
        raise NotImplementedError

    def sweeps(self, variables: Variables, goal: float) -> Iterator[int]:
        """`Ops.sweeps`, if this matrix is a linear kernel's."""
        return iter(())

    def first_twins(self, labels: Array) -> Array:
        """For each row, the first row known to have the same entries and the same label."""
        return self.ops.arange(self.size)

    def offsets(self, rows: Array, starts: np.ndarray, weights: Array) -> np.ndarray:
        """What `apply` adds to the true sums of each (output, segment) by shifting the data."""
        return np.zeros((len(weights), len(starts) - 1))

    @property
    def _piece_rows(self) -> int:
        """How many rows may be copied at once: an eighth of the budget's worth."""
        return max(64, int(self.budget_bytes / 8 / self.row_bytes))

    def matmul(
        self, view: Any, rows: Array, starts: np.ndarray, weights: Array, out: Array
    ) -> None:
        """`apply` with an expansion that is made here, in pieces that fit the budget."""
        step = self._piece_rows
        if len(rows) <= step:
            return self.apply(view, self.expansion(rows, starts, weights), out)
        for first in range(0, len(rows), step):
            part = slice(first, min(first + step, len(rows)))
            cuts = starts_within(starts, part)
            self.apply(view, self.expansion(rows[part], cuts, weights[:, part]), out)

    def product(self, rows: Array, columns: Array, weights: Array) -> Array:
        """weights @ K[columns, rows], for weights of shape (outputs, len(columns))."""
        out = self.ops.zeros((len(weights), len(rows)))
        view = self.view(rows, one_segment(len(rows)))
        self.matmul(view, columns, one_segment(len(columns)), weights, out)
        return out

    def block(self, rows: Array) -> Array:
        """K[rows, rows] as a dense array."""
        out = self.ops.matrix(len(rows), self.precision)
        self.fill(rows, rows, out)
        return out

    @property
    def largest_block(self) -> int:
        return self.rows_within(0.5)

    def rows_within(self, share: float) -> int:
        """The most rows whose block, with a copy of their data, fits this share of the budget."""
        entry = np.dtype(self.precision).itemsize
        root = math.sqrt(self.row_bytes**2 + 4 * entry * share * self.budget_bytes)
        return max(16, int((root - self.row_bytes) / (2 * entry)))

    def ascend(self, variables: Variables, goals: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """`Ops.ascend` on each problem's own block, for the problems whose limit is not 0."""
        starts = variables.problem_starts
        sizes = sizes_of(starts) * (limits > 0)
        steps, first = np.zeros(len(sizes), np.int64), 0
        while first < len(sizes):
            areas = np.cumsum(sizes[first:] ** 2)
            last = first + max(1, int(np.searchsorted(areas, self.largest_block**2, "right")))
            batch = slice(first, last)
            ranges = zip(starts[batch], sizes[batch], strict=True)
            blocks = [self.block(variables.rows[at : at + size]) for at, size in ranges]
            part = variables.problems(first, last)
            steps[batch] = self.ops.ascend(blocks, part, goals[batch], limits[batch])
            first = last
        return steps
