"""Chooses how the CPU stores rows, from a sample of their values.

The choice ignores the container, so narrow data gives the same bits whether it comes sparse or
dense. Costs are in dense multiply-adds per kernel entry.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from gpukernel.ops.base import Matrix
from gpukernel.ops.cpu.codes import Code, choose_code
from gpukernel.ops.cpu.flags import choose_flag
from gpukernel.ops.sample import NARROW, column_medians, sample_rows

L1_COLUMNS = 128  # The busiest of so many stay in the L1 cache. Narrower tables are all hot.
HOT_COLUMNS = 4096
# A column in this share of the rows is quicker to read whole than to look up: from the L1 cache,
# and from further away.
HOT_SHARES = 1 / 50, 1 / 10
COLD_PRODUCT = 40  # One scalar multiply-add into a tile, against a vector's worth of dense ones.


@dataclass(frozen=True)
class Layout:
    """Dense rows, or sparse rows with *hot* columns, which panels hold densely, and cold ones."""

    centre: np.ndarray  # Dense: of every column. Sparse: of the first hot ones; the rest are 0.
    cost: float
    width: int  # The columns that a panel holds.
    places: np.ndarray | None = None  # Sparse: 1 + each column's place in a panel, or 0 if cold.
    code: Code | None = None
    flag: float = 0.0  # Sparse: the only value but 0 in the sample, if rows can go as `flags`.


def choose_layout(X: Matrix, centred: bool, budget_bytes: int) -> Layout:
    rows, columns = X.shape
    sample = sample_rows(X)
    if sp.issparse(X) and columns > NARROW and 8 * X.nnz < rows * columns:
        used, counts = np.unique(sample.indices, return_counts=True)
        return _sparse_layout(sample, used, counts / sample.shape[0], centred)
    sample = sample.toarray() if sp.issparse(sample) else sample
    centre = column_medians(sample) if centred else np.zeros(columns)
    dense = Layout(centre, columns, columns, code=choose_code(sample, centred))
    nonzeros = np.count_nonzero(sample != centre) / len(sample)
    cost = columns / 4 + 4 if dense.code and dense.code.slack >= 0 else columns
    too_large = not sp.issparse(X) and 24 * nonzeros * rows > budget_bytes
    if too_large or 4 + 1.5 * nonzeros >= cost:
        return dense
    sparse = _sparse_layout(sample, np.arange(columns), (sample != 0).mean(axis=0), centred)
    return sparse if sparse.cost < cost else dense


def _sparse_layout(sample: Matrix, used: np.ndarray, shares: np.ndarray, centred: bool) -> Layout:
    """`shares` are the shares of the sample's rows that have a value in the columns `used`."""
    rows, columns = sample.shape
    order = np.argsort(-shares, kind="stable")
    limits = zip((L1_COLUMNS, HOT_COLUMNS), HOT_SHARES, strict=True)
    count = max(min(int((shares > max(share, 1.5 / rows)).sum()), most) for most, share in limits)
    hot, cold = np.sort(used[order[:count]]), shares[order[count:]]
    if columns <= L1_COLUMNS:
        hot, cold = np.arange(columns), cold[:0]
    values = sample[:, hot].toarray() if sp.issparse(sample) else sample[:, hot]
    centre = column_medians(values) if centred else np.zeros(len(hot))
    order = np.argsort(centre == 0, kind="stable")
    places = np.zeros(columns, np.int16)
    places[hot[order]] = 1 + np.arange(len(hot))
    # A sparse multiply-add loads its own operand, where six dense ones share theirs.
    cost = 4 + np.count_nonzero(values != centre) / rows * (1.5 if len(hot) <= L1_COLUMNS else 3)
    cost += cold.sum() + COLD_PRODUCT * float((cold * (cold - 1 / rows)).sum())
    centre = centre[order[: np.count_nonzero(centre)]]
    return Layout(centre, cost, len(hot), places, flag=choose_flag(sample))
