"""Gram matrices held whole, for many fits on entries that are dear to compute."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, cast

import numpy as np
import torch

from gpukernel.gram.base import Gram
from gpukernel.gram.fused import FusedGram
from gpukernel.ops import Array, Link, Precision, stored
from gpukernel.ops.link import EXP2, POWER

SHARE = 0.85  # Of the budget. The solver has the rest.
WORTH_STORING = 4  # Fits that together would compute more entries than half of the matrix.
STRIP = 1024  # Rows filled between looks at the clock.
FEW_ROWS = 2048  # Up to here the solver may well choose float64, which then costs little to hold.
MINUS_SQUARED_DISTANCE = Link(POWER, math.sqrt(2), norm_weight=-0.5)


class Clock(Protocol):
    @property
    def expired(self) -> bool: ...


class StoredGram(Gram):
    """The entries K of `source`. A float32 matrix leaves float64 to the source."""

    def __init__(self, source: Gram, K: Array, precision: Precision, budget_bytes: int) -> None:
        self.source, self.K, self.precision = source, K, precision
        self.ops, self.size, self.budget_bytes = source.ops, source.size, budget_bytes
        self.positive, self.constant_diagonal = source.positive, source.constant_diagonal
        self.cost, self.row_bytes = source.ops.dear_cost / 2, 16

    @property
    def diagonal(self) -> Array:
        return self.source.diagonal

    @property
    def roughness(self) -> Array:
        return self.source.roughness

    def first_twins(self, labels: Array) -> Array:
        return self.source.first_twins(labels)

    def offsets(self, rows: Array, starts: np.ndarray, weights: Array) -> np.ndarray:
        return self.source.offsets(rows, starts, weights)

    def at(self, precision: Precision) -> Any:
        if precision is np.float64 and self.precision is np.float32:
            return self.source.on(self.ops, self.budget_bytes)
        return self

    def like(self, X: Any) -> Self:
        raise TypeError("A stored Gram matrix has no rows but its own.")

    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> Any:
        return rows, starts

    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        return (rows, starts), weights

    def apply(self, view: Any, expansion: Any, out: Array) -> None:
        sources, weights = expansion
        stored.weigh(self.ops, self.K, view, sources, weights, out)

    def fill(self, rows: Array, columns: Array, out: Array) -> None:
        stored.pick(self.ops, self.K, rows, columns, out)


class Store:
    """Holds the Gram matrices of the same rows, one at a time, as `gram`.

    If there is room it also keeps the rows' distances, from which any Gaussian kernel follows.
    """

    gram: StoredGram

    def __init__(self, fits: Sequence[int], clock: Clock, *, scattered: bool = False) -> None:
        """`fits` says how many fits each of the matrices will serve.

        `scattered` problems each use few of the rows, which fused code computes sooner than reads.
        """
        self.fits, self.clock, self.scattered = fits, clock, scattered
        self._K: Array = None
        self._distances: Array = None

    def keep(self, make: Callable[[], Gram], fits: int) -> bool:
        """Store the matrix that `make` gives, if that fits its budget and saves time."""
        if sum(self.fits) < WORTH_STORING or self.clock.expired:
            return False
        source = make()
        ops, size = source.ops, source.size
        # A precomputed matrix costs nothing, but a copy that the device can read is quicker still.
        if source.explicit or 0 < source.cost < ops.dear_cost:
            return False
        if self.scattered and isinstance(source, FusedGram):
            return False
        entries = source.at(np.float32 if size > FEW_ROWS else np.float64)
        precision = entries.precision
        each = size * (size + 256) * np.dtype(precision).itemsize
        room = int(SHARE * source.budget_bytes // each)
        gaussian = (
            isinstance(source, FusedGram)
            and source.link.function == EXP2
            and source.link.stationary
        )
        shared = gaussian and room > 1 and len(self.fits) > 1
        if not (shared or (room and fits >= WORTH_STORING)):
            return False

        self.__dict__.pop("gram", None)
        if not shared or self._differs(self._distances, precision):
            self._distances = None
        if self._differs(self._K, precision):
            self._K = None  # Free the old one first.
            self._K = ops.matrix(size, precision)
        rest = source.budget_bytes - each * (1 + shared)
        if shared:
            self._from_distances(cast(FusedGram, source), precision, rest)
        else:
            self._fill(entries.on(ops, rest), self._K)
        self.gram = StoredGram(source, self._K, precision, rest)
        return not self.clock.expired

    @staticmethod
    def _differs(matrix: Array, precision: Precision) -> bool:
        return matrix is None or matrix.itemsize != np.dtype(precision).itemsize

    def _from_distances(self, source: FusedGram, precision: Precision, budget_bytes: int) -> None:
        ops = source.ops
        if self._distances is None:
            self._distances = ops.matrix(source.size, precision)
            link, table = MINUS_SQUARED_DISTANCE, source.table
            gram = FusedGram(
                ops, table, link, positive=False, budget_bytes=budget_bytes, precision=precision
            )
            self._fill(gram, self._distances)
        K, distances = ops.tensor(self._K), ops.tensor(self._distances)
        step = max(1, ops.chunk_bytes // 64 // source.size)
        for part, wanted in zip(distances.split(step), K.split(step), strict=True):
            # Entries below 2^-100 would only slow the arithmetic, as subnormal numbers.
            torch.mul(part, source.link.scale**2 / 2, out=wanted).clamp_(-100, 0).exp2_()

    def _fill(self, gram: Gram, K: Array) -> None:
        """Compute the upper triangle, and mirror it."""
        rows = gram.ops.arange(gram.size)
        for first in range(0, gram.size, STRIP):
            last = min(first + STRIP, gram.size)
            if not self.clock.expired:
                gram.fill(rows[:last], rows[first:last], K[:last, first:last])
                gram.ops.mirror(K, first, last)
