"""Chooses how the CPU stores rows, from a sample of their values.

The choice ignores the container, so narrow data gives the same bits whether it comes sparse or
dense.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from gpukernel.ops.base import Matrix
from gpukernel.ops.sample import column_medians, sample_rows

NARROW = 512  # Up to this many columns, sparse input is judged exactly as dense input is.
HOT_COLUMNS = 128  # A sheet of so many stays in a core's cache. Narrower tables are all hot.
HOT_SHARE = 1 / 20  # A column in this share of the rows is quicker to read whole than to look up.


@dataclass(frozen=True)
class Layout:
    """Dense rows, or sparse rows with *hot* columns, which panels hold densely, and cold ones."""

    centre: np.ndarray  # Dense: of every column. Sparse: of the first hot ones; the rest are 0.
    cost: float
    width: int  # The columns that a panel holds.
    places: np.ndarray | None = None  # Sparse: 1 + each column's place in a panel, or 0 if cold.


def choose_layout(X: Matrix, centred: bool, budget_bytes: int) -> Layout:
    rows, columns = X.shape
    sample = sample_rows(X)
    if sp.issparse(X) and columns > NARROW and 8 * X.nnz < rows * columns:
        used, counts = np.unique(sample.indices, return_counts=True)
        return _sparse_layout(sample, used, counts, centred)
    sample = sample.toarray() if sp.issparse(sample) else sample
    centre = column_medians(sample) if centred else np.zeros(columns)
    nonzeros = np.count_nonzero(sample != centre) / len(sample)
    too_large = not sp.issparse(X) and 24 * nonzeros * rows > budget_bytes
    if too_large or _sparse_cost(nonzeros, columns) >= columns:
        return Layout(centre, columns, columns)
    return _sparse_layout(sample, np.arange(columns), np.count_nonzero(sample, axis=0), centred)


def _sparse_cost(nonzeros: float, columns: int) -> float:
    """A sparse multiply-add loads its own operand, where six dense ones share theirs."""
    return 4 + nonzeros * (1.5 if columns <= HOT_COLUMNS else 4)


def _sparse_layout(sample: Matrix, hot: np.ndarray, counts: np.ndarray, centred: bool) -> Layout:
    """`hot` are the candidates, and `counts` their non-zeros in the sample."""
    if sample.shape[1] > HOT_COLUMNS:
        order = np.argsort(-counts, kind="stable")[:HOT_COLUMNS]
        hot = np.sort(hot[order[counts[order] > max(1, HOT_SHARE * sample.shape[0])]])
    else:
        hot = np.arange(sample.shape[1])
    values = sample[:, hot].toarray() if sp.issparse(sample) else sample[:, hot]
    centre = column_medians(values) if centred else np.zeros(len(hot))
    order = np.argsort(centre == 0, kind="stable")
    places = np.zeros(sample.shape[1], np.int16)
    places[hot[order]] = 1 + np.arange(len(hot))
    stored = sample.nnz if sp.issparse(sample) else np.count_nonzero(sample)
    nonzeros = stored - np.count_nonzero(values) + np.count_nonzero(values != centre)
    cost = _sparse_cost(nonzeros / sample.shape[0], sample.shape[1])
    return Layout(centre[order[: np.count_nonzero(centre)]], cost, len(hot), places)
