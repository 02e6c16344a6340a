"""Scattered entries of a matrix that a device holds, copied out or summed."""

import numpy as np

from gpukernel.ops.base import Array, Ops
from gpukernel.ops.cpu import stored as compiled

STRIP = 512  # Rows that torch gathers at a time.


def pick(ops: Ops, K: Array, rows: Array, columns: Array, out: Array) -> None:
    """out[i, j] = K[rows[i], columns[j]]."""
    if isinstance(K, np.ndarray):
        return compiled.pick(K, rows, columns, out, ops.threads)
    for first in range(0, len(rows), STRIP):
        out[first : first + STRIP] = K[rows[first : first + STRIP, None], columns]


def weigh(
    ops: Ops,
    K: Array,
    targets: compiled.Segments,
    sources: compiled.Segments,
    weights: Array,
    out: Array,
) -> None:
    """`Points.multiply` on a stored matrix."""
    if isinstance(K, np.ndarray):
        return compiled.weigh(K, targets, sources, weights, out, ops.threads)
    (columns, across), (rows, down) = targets, sources
    for segment in range(len(across) - 1):
        own = slice(across[segment], across[segment + 1])
        for first in range(down[segment], down[segment + 1], STRIP):
            part = slice(first, min(first + STRIP, down[segment + 1]))
            out[:, own] += weights[:, part] @ K[rows[part, None], columns[own]].double()
