"""Picks the kind of Gram matrix for a kernel and its data."""

from typing import Any

import numpy as np

from gpukernel.gram.base import EPSILON, Gram
from gpukernel.gram.fused import FusedGram
from gpukernel.gram.linear import LinearGram
from gpukernel.gram.tiled import CallableGram, KernelGram, PrecomputedGram
from gpukernel.kernels import Kernel
from gpukernel.ops import Ops

LARGEST_ENTRY = 1e280  # Leaves room for sums of entries times their weights.


def gram_of(
    kernel: Any, X: Any, ops: Ops, *, budget_bytes: int, tol: float, balanced: bool
) -> Gram:
    """The Gram matrix of a `Kernel`, a function of two sets of rows, or "precomputed".

    Entries must be good for a gap of `tol`. `balanced` promises that the weights of each
    problem sum to zero, so that a linear kernel may ignore where the origin lies.
    """
    if isinstance(kernel, str):
        return PrecomputedGram(ops, X, budget_bytes=budget_bytes)
    if not isinstance(kernel, Kernel):
        return CallableGram(ops, X, kernel, budget_bytes=budget_bytes)
    link = kernel.link
    if link is None:
        return KernelGram(ops, X, kernel, budget_bytes=budget_bytes)

    centred = link.stationary or (link.linear and balanced)
    table = ops.table(X, centred=centred, budget_bytes=budget_bytes)
    kind = LinearGram if link.linear else FusedGram
    gram = kind(ops, table, link, positive=kernel.positive, budget_bytes=budget_bytes)
    if link.stationary and not gram.roughest * EPSILON[np.float64] < max(tol / 30, 1e-12):
        # Rows lie so far apart that even float64 loses a distance among their squared norms.
        return KernelGram(ops, X, kernel, budget_bytes=budget_bytes)
    if not gram.roughest < LARGEST_ENTRY:
        raise ValueError(
            f"The kernel {kernel!r} overflows on this data: its terms pass {LARGEST_ENTRY:.0e}. "
            "Scale the features, or lower gamma or the degree."
        )
    return gram
