"""Improves small problems, or blocks of large ones, as far as a goal."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Variables, sizes_of
from gpukernel.solver import polish
from gpukernel.solver.monitor import Ledger

CRAWL = 30  # Steps per variable after which a block counts as ill-conditioned.
LONGEST_RUN = 2e8  # Variables visited in one call, which keeps it to a fraction of a second.

Ascend = Callable[[Variables, np.ndarray, np.ndarray], np.ndarray]


def longest_run(sizes: Any) -> Any:
    """The most steps that one call takes on blocks of these sizes."""
    return np.minimum(CRAWL * sizes + 1000, int(LONGEST_RUN) // sizes)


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
    patience = longest_run(sizes)
    if gram.explicit:  # A polish may then cost less than finding out that it is needed.
        worth = np.maximum(polish.cost(gram, sizes) / polish.step_cost(sizes), 2 * sizes)
        patience = np.minimum(patience, worth + 1).astype(np.int64)
    limits = np.minimum(patience, ledger.monitor.max_steps - ledger.steps) * chosen
    steps = (ascend or gram.ascend)(block, goals, limits)
    ledger.steps += steps
    crawling = (steps >= patience).nonzero()[0]
    if len(crawling):
        ledger.crawled[crawling] += steps[crawling] * polish.step_cost(sizes[crawling])
        for problem in crawling[ledger.crawled[crawling] >= polish.cost(gram, sizes[crawling])]:
            if ledger.running()[problem]:
                ledger.crawled[problem] = 0
                part = block.problems(problem, problem + 1)
                polish.polish(gram, part, float(goals[problem]), ledger.monitor)
