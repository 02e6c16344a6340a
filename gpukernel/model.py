"""A fitted kernel expansion, evaluated on new rows within the budget and to a stated accuracy."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from gpukernel.gram import Gram
from gpukernel.ops import Array, Precision, one_segment

PROBES = 128
SAFETY = 4  # How many times the worst probe's error another row is assumed to have.


class Model:
    """sums[o, s, i] = sum over j in segment s of weights[o, j] K(new row i, row columns[j]).

    Each new row is evaluated in float32 if that keeps it within `accuracy`, and otherwise in
    float64. The rule looks at the model and that row alone, so batching changes no result.
    """

    def __init__(
        self,
        gram: Gram,
        columns: np.ndarray,
        starts: np.ndarray,
        weights: np.ndarray,
        accuracy: float,
    ) -> None:
        self.gram, self.ops, self.starts, self.accuracy = gram, gram.ops, starts, accuracy
        self.terms = self.ops.array(columns), starts, self.ops.array(weights)
        self.shape = len(weights), len(starts) - 1
        self.offsets = gram.offsets(*self.terms)[:, :, None]
        self._prepared: dict[Precision, tuple[Gram, Any]] = {}

    def _sums(self, gram: Gram, rows: Array, precision: Precision) -> np.ndarray:
        if precision not in self._prepared:
            own = self.gram.at(precision)
            self._prepared[precision] = own, own.expansion(*self.terms)
        own, expansion = self._prepared[precision]
        outputs, segments = self.shape
        repeated = rows if segments == 1 else self.ops.xp.tile(rows, (segments,))
        view = gram.at(precision).view(repeated, np.arange(segments + 1) * len(rows))
        out = self.ops.zeros((outputs, len(repeated)))
        own.apply(view, expansion, out)
        return self.ops.host(out).reshape(outputs, segments, len(rows))

    @cached_property
    def roughest_single(self) -> float:
        """The roughness up to which float32 will do, measured on some of the model's own rows."""
        columns = self.terms[0]
        if (
            self.gram.explicit
            or len(columns) <= 2 * PROBES
            or self.gram.at(np.float32) is self.gram
        ):
            return 0.0
        roughness = self.ops.host(self.gram.roughness[columns])
        largest = np.argsort(abs(self.ops.host(self.terms[2])).max(axis=0) * roughness)
        spaced = np.linspace(0, len(columns) - 1, PROBES - 16).astype(np.int64)
        probes = np.union1d(spaced, largest[-16:])
        rows = columns[self.ops.array(probes)]
        error = self._sums(self.gram, rows, np.float32) - self._sums(self.gram, rows, np.float64)
        # A value adds up to two segments' sums. Rows near the centre inherit their sources' error.
        typical = float(np.median(roughness))
        worst = (abs(error).max(axis=(0, 1)) / (roughness[probes] + typical)).max()
        rate = SAFETY * np.sqrt(min(self.shape[1], 2)) * worst
        return min(self.accuracy / max(rate, 1e-300) - typical, 4 * float(roughness.max()) + 100)

    def sums(self, X: Any) -> np.ndarray:
        """The sums for one chunk of rows, on the host."""
        gram, ops = self.gram.like(X), self.ops
        if self.roughest_single <= 0:
            sums = self._sums(gram, ops.arange(gram.size), np.float64)
        else:
            smooth = gram.roughness <= self.roughest_single
            single, _ = ops.select(smooth, one_segment(gram.size))
            sums = self._sums(gram, single, np.float32)
            if len(single) < gram.size:
                double, _ = ops.select(~smooth, one_segment(gram.size))
                sums, part = np.empty((*self.shape, gram.size)), sums
                sums[:, :, ops.host(single)] = part
                sums[:, :, ops.host(double)] = self._sums(gram, double, np.float64)
        if not np.isfinite(sums).all():
            raise ValueError("The kernel overflows on these rows. Scale them as in training.")
        sums -= self.offsets
        return sums

    def map(self, X: Any, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """finish(sums), which has a row for each row of X, a chunk of X at a time."""
        size = X.shape[0] if hasattr(X, "shape") else len(X)
        row_bytes = 32 * (self.shape[0] + 1) * self.shape[1] + self.gram.row_bytes
        step = max(1, int(min(self.gram.budget_bytes / 4, self.ops.chunk_bytes) / row_bytes))
        if size <= step:
            return finish(self.sums(X))
        step = step // 256 * 256 or step
        out = None
        for first in range(0, size, step):
            part = slice(first, first + step)
            values = finish(self.sums(_safe_indexing(X, part) if hasattr(X, "iloc") else X[part]))
            if out is None:
                out = np.empty((size, *values.shape[1:]), values.dtype)
            out[part] = values
        return np.asarray(out)
