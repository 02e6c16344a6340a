"""Feasible points to start from."""

import numpy as np

from gpukernel.solver.program import Program


def feasible(program: Program, totals: np.ndarray, guess: np.ndarray | None = None) -> np.ndarray:
    """A point near `guess`, within the bounds, at which each group has its total.

    As few variables as possible are moved: first the free ones, then those that go back to zero,
    then the others in their order.
    """
    low, high = program.low, program.high
    b = np.zeros(len(low)) if guess is None else np.clip(guess, low, high)
    for first, last, total in zip(program.starts[:-1], program.starts[1:], totals, strict=True):
        part = slice(first, last)
        own = b[part]
        if abs(total - own.sum()) <= 1e-14 * np.abs(own).sum():
            continue
        rising = total > own.sum()
        bound = (high if rising else low)[part]
        free = (own != 0) & (own > low[part]) & (own < high[part])
        order = np.argsort(~free, kind="stable")
        returning = order[own[order] < 0 if rising else own[order] > 0]
        if not _fill(own, returning, np.zeros(len(returning)), total):
            _fill(own, order, bound[order], total)
    return b


def _fill(b: np.ndarray, order: np.ndarray, ends: np.ndarray, total: float) -> bool:
    """Move b[order] to `ends` in turn until b sums to `total`. Returns whether it got there."""
    count = int(np.searchsorted(np.cumsum(np.abs(ends - b[order])), abs(total - b.sum()), "right"))
    b[order[:count]] = ends[:count]
    if count < len(order):
        k = order[count]
        b[k] = np.clip(b[k] + (total - b.sum()), *sorted((b[k], ends[count])))
    return count < len(order)
