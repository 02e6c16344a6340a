"""Hands a problem on which pairwise steps crawl to the interior-point method.

That happens once the steps have cost as much as the method will, so a problem that would soon
have ended by steps alone takes at most twice as long. Costs are rough nanoseconds, and come from
counts rather than a clock, so that a fit is repeatable.
"""

from contextlib import nullcontext

import numpy as np

from gpukernel.gram import EPSILON, Gram
from gpukernel.ops import Variables, one_segment, sizes_of
from gpukernel.ops.blas import ONE_BLAS_THREAD
from gpukernel.solver import interior
from gpukernel.solver.monitor import Monitor
from gpukernel.solver.program import Program
from gpukernel.solver.start import feasible

SOLVES = 20  # A typical number of iterations.
LARGEST_DENSE = 4000  # One factorisation of this size takes a fraction of a second.
# BLAS's threads spin for about this long after a call, on the cores that the next steps need.
THREADED_COST = 1e8


def step_cost(block_rows: np.ndarray | int) -> np.ndarray | float:
    return 100 + 0.5 * block_rows


def cost(gram: Gram, sizes: np.ndarray) -> np.ndarray:
    """What `polish` takes on problems of these sizes: infinity where the budget forbids it."""
    return np.minimum(_dense_cost(gram, sizes), _factored_cost(gram, sizes))


def _dense_cost(gram: Gram, sizes: np.ndarray) -> np.ndarray:
    n = sizes.astype(float)
    fits = (24 * n * n < max(gram.budget_bytes / 2, 2**22)) & (n <= LARGEST_DENSE)
    return np.where(fits, SOLVES * (2e5 + 4 * n * n + n**3 / 150), np.inf)


def _factored_cost(gram: Gram, sizes: np.ndarray) -> np.ndarray:
    n, d = sizes.astype(float), min(gram.rank, 1e9)
    fits = (24 * n * d + 16 * d * d < gram.budget_bytes / 2) & (d <= LARGEST_DENSE)
    return np.where(fits, SOLVES * (3e5 + n * (150 + 10 * d + d * d / 50) + d**3 / 150), np.inf)


def polish(gram: Gram, variables: Variables, goal: float, monitor: Monitor) -> None:
    """Solve one problem's variables at once. They stay as they are unless the objective falls."""
    ops = gram.ops
    index, starts = ops.select(variables.high > variables.low, variables.starts)
    own, size = variables.take(index, starts), np.array([len(index)])
    b, g, low, high = (ops.host(array) for array in (own.b, own.g, own.low, own.high))
    K: interior.Hessian
    if _factored_cost(gram, size) < _dense_cost(gram, size):
        K = interior.FactoredHessian(ops.host(gram.factor(own.rows)))
    else:
        precise = gram.at(np.float64)
        K = interior.DenseHessian(ops.host(precise.block(own.rows)), EPSILON[np.float64])
    group = np.arange(own.groups).repeat(sizes_of(starts))
    small = ops.threads == 1 or cost(gram, size)[0] < THREADED_COST
    with np.errstate(all="ignore"), ONE_BLAS_THREAD if small else nullcontext():
        new = interior.minimise(
            K, b, g, low, high, group, own.epsilon, goal, lambda: monitor.expired
        )
    if not np.isfinite(new).all():
        return
    totals = np.bincount(group, b, own.groups)
    new = feasible(Program(group, g, low, high, starts, own.groups), totals, new)
    change = new - b
    terms = change * (g + K.times(change) / 2) + own.epsilon * (abs(new) - abs(b))
    if terms.sum() < 0:
        view = gram.view(variables.rows, variables.problem_starts)
        gram.matmul(view, own.rows, one_segment(len(b)), ops.array(change)[None], variables.g[None])
        variables.b[index] = ops.array(new)
