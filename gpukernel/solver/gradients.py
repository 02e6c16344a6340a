"""Brings gradients up to date with a change in the multipliers."""

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Array, Variables


class Receivers:
    """The rows behind some variables. A row that two of them share is evaluated once."""

    def __init__(
        self, gram: Gram, rows: Array, starts: np.ndarray, *, twins: bool, reuse: bool = False
    ) -> None:
        self.gram, self.places = gram, None
        if twins:
            ops = gram.ops
            firsts = ops.first_equal(
                rows + ops.spread(np.arange(len(starts) - 1.0) * gram.size, starts)
            )
            leading = firsts == ops.arange(len(rows))
            index, starts = ops.select(leading, starts)
            rows, self.places = rows[index], (leading.cumsum(0) - 1)[firsts]
        self.size, self.view = len(rows), gram.view(rows, starts, reuse=reuse)

    def add(self, rows: Array, starts: np.ndarray, weights: Array, out: Array) -> None:
        """out += weights @ K[rows, receivers], problem by problem. Both are two-dimensional."""
        if self.places is None:
            return self.gram.matmul(self.view, rows, starts, weights, out)
        sums = self.gram.ops.zeros((len(weights), self.size))
        self.gram.matmul(self.view, rows, starts, weights, sums)
        for line, own in zip(out, sums, strict=True):
            line += own[self.places]

    def follow(self, moved: Variables, change: Array, g: Array) -> None:
        """g += K change, where `change` has a value for each variable of `moved`."""
        index, starts = self.gram.ops.select(change != 0, moved.problem_starts)
        if len(index):
            self.add(moved.rows[index], starts, change[index][None], g[None])


def gradient_at(
    gram: Gram, variables: Variables, target: Array, index: Array, starts: np.ndarray, twins: bool
) -> Array:
    """Kb - target at the variables `index`, computed afresh. `starts` divides them by problem."""
    g = -target[index]
    if len(index):
        Receivers(gram, variables.rows[index], starts, twins=twins).follow(
            variables, variables.b, g
        )
    return g
