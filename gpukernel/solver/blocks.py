"""Improves small problems, or blocks of large ones, as far as a goal."""

from collections.abc import Callable

import numpy as np

from gpukernel.gram import EPSILON, Gram
from gpukernel.ops import Variables, one_segment, sizes_of
from gpukernel.solver import polish
from gpukernel.solver.monitor import Ledger

CRAWL = 30  # Steps per variable after which a block counts as ill-conditioned.
LONGEST_RUN = 2e8  # Variables visited in one call, which keeps it to a fraction of a second.

Ascend = Callable[[Variables, np.ndarray, np.ndarray], np.ndarray]


def improve(
    gram: Gram,
    block: Variables,
    goals: np.ndarray,
    chosen: np.ndarray,
    ledger: Ledger,
    ascend: Ascend | None = None,
) -> None:
    """Take pairwise steps in the `chosen` problems, and polish those that crawl."""
    sizes = np.maximum(sizes_of(block.problem_starts), 1)
    patience = np.minimum(CRAWL * sizes + 1000, int(LONGEST_RUN) // sizes)
    limits = np.minimum(patience, ledger.monitor.max_steps - ledger.steps) * chosen
    steps = (ascend or gram.ascend)(block, goals, limits)
    ledger.steps += steps
    for problem in (steps >= patience).nonzero()[0]:
        ledger.crawled[problem] += steps[problem] * (sizes[problem] + 200)
        if not ledger.monitor.expired:
            _polish(gram, block.problems(problem, problem + 1), ledger.of(problem))


def _polish(gram: Gram, block: Variables, ledger: Ledger) -> None:
    """Polish one problem, if its crawling has by now cost as much as that will."""
    ops = gram.ops
    inside = (block.b != 0) & (block.b > block.low) & (block.b < block.high)
    index, starts = ops.select(inside, block.starts)
    if not 2 < len(index) <= gram.largest_block // 4 or ledger.crawled[0] < polish.cost(len(index)):
        return
    ledger.crawled[0] = 0
    free = block.take(index, starts)
    b, g, low, high = (ops.host(array) for array in (free.b, free.g, free.low, free.high))
    # Each variable keeps its sign, so that epsilon |b| is linear.
    low, high = np.where(b > 0, np.maximum(low, 0), low), np.where(b < 0, np.minimum(high, 0), high)
    K = ops.host(gram.block(free.rows)).astype(np.float64)
    group = np.repeat(np.arange(block.groups), sizes_of(starts))
    slope = g + block.epsilon * np.sign(b)
    better = ops.array(polish.polish(K, b, slope, low, high, group, EPSILON[gram.precision]))
    view = gram.view(block.rows, block.problem_starts)
    gram.matmul(view, free.rows, one_segment(len(b)), (better - free.b)[None], block.g[None])
    block.b[index] = better
