"""A start for a linear kernel on wide, sparse rows, from a few sweeps of coordinate descent.

Single steps win the first digits of the gap far more cheaply than pairwise ones, and often all of
them. They crawl where rows nearly repeat, so they get a fixed allowance.
"""

from itertools import islice

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Variables, sizes_of
from gpukernel.solver.monitor import Ledger
from gpukernel.solver.program import Program
from gpukernel.solver.start import feasible

SWEEPS = 48
FEWEST = 512  # Rows and columns. Below this, entries are cheap and the dual is far from full rank.


def relax(gram: Gram, program: Program, variables: Variables, ledger: Ledger, tol: float) -> bool:
    """Move `variables.b` from zero to a feasible start, and return whether it moved."""
    unlimited = ledger.monitor.max_steps >= SWEEPS * len(program.rows)
    if not (program.start is None and program.groups == 1 and unlimited):
        return False
    moved = False
    if FEWEST < gram.rank < np.inf:
        for p in (sizes_of(program.starts) > FEWEST).nonzero()[0].tolist():
            for steps in islice(gram.sweeps(variables.problems(p, p + 1), tol / 3), SWEEPS):
                moved, ledger.steps[p] = True, steps // 2
                if ledger.monitor.expired:
                    break
    if moved:
        b = feasible(program, np.zeros(program.problems), gram.ops.host(variables.b))
        variables.b[:] = gram.ops.array(b)
    return moved
