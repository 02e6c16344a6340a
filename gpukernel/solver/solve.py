"""The course of one solve: choose a precision, open, descend, and audit the result."""

import numpy as np

from gpukernel.gram import EPSILON, Gram
from gpukernel.ops import Scan
from gpukernel.solver.audit import Audit
from gpukernel.solver.blocks import improve
from gpukernel.solver.monitor import Listener, Monitor
from gpukernel.solver.opening import begin, grow
from gpukernel.solver.program import Program, Solution, gaps_of
from gpukernel.solver.run import AIM, Run

AUDITS = 3  # In one precision.
TIGHTEST_SINGLE = 5e-5  # For a much smaller gap, float32 only opens and float64 finishes.
# On tiny problems a much smaller gap costs microseconds, and frees the answer from the path to it.
TINY_ROWS, TINY_GAP = 128, 1e-9


def solve(
    gram: Gram,
    program: Program,
    *,
    tol: float,
    monitor: Monitor,
    outputs: bool = False,
    listener: Listener | None = None,
) -> Solution:
    """Solve every problem to a gap within `tol` that holds in float64, or as far as allowed.

    A row whose bounds are both zero takes no part, so `outputs` gives its held-out value.
    """
    run = Run(gram, program, tol, monitor)
    run.ledger.on_step = listener and (lambda: listener(run.multipliers))
    try:
        return run.result(_optimise(run), outputs)
    except KeyboardInterrupt:
        monitor.cancelled = True
        return run.interrupted()
    finally:
        run.ledger.on_step = None  # A cycle would keep the arrays alive.


def _optimise(run: Run) -> Scan:
    if run.gram.precision is np.float32:
        run.gram = run.gram.exactly_coded() or run.gram
    begin(run)
    if run.gram.precision is np.float32:
        rough = max(AIM * run.tol, TIGHTEST_SINGLE)
        grow(run, rough)
        if run.tol < TIGHTEST_SINGLE * max(1.0, run.program.epsilon) / 10:
            _descend(run, max(rough, TIGHTEST_SINGLE * run.program.epsilon))
        elif (scan := _certified(run)) is not None:
            return scan
        run.gram, run.ledger.stalled[:] = run.gram.at(np.float64), False
        run.recompute()
    else:
        if run.sizes.max() <= min(TINY_ROWS, run.gram.largest_block):
            goals = np.full(len(run.sizes), min(TINY_GAP, AIM * run.tol))
            improve(run.gram, run.variables, goals, run.ledger.running(), run.ledger)
        grow(run, AIM * run.tol)
    return _certified(run) or run.ops.scan(run.variables)


def _descend(run: Run, goal: float) -> Scan:
    goals = np.full(len(run.sizes), goal)
    if run.stale is not None:
        unsolved = gaps_of(run.ops.scan(run.variables), 1) > goals
        stale, doubted = run.stale, run.ops.spread(unsolved, run.variables.starts)
        run.recompute(stale & doubted)
        run.stale = stale & ~doubted
    return run.descent().run(run.variables, goals)


def _certified(run: Run) -> Scan | None:
    """Descend and audit, until the gaps hold or a limit is met. None if precision fails."""
    audit = Audit(run.gram, run.variables, run.target, twins=run.program.twins)
    for _ in range(AUDITS):
        scan = _descend(run, AIM * run.tol)
        if not _rounding_is_negligible(run):
            scan = audit.run(scan, run.stale)
        unsolved = gaps_of(scan, run.variables.groups) > run.tol
        if (unsolved & run.ledger.stalled).any():
            return None
        if not (unsolved & run.ledger.running()).any():
            return scan
    return None


def _rounding_is_negligible(run: Run) -> bool:
    # A matrix that is not known to be positive may not even be symmetric, which steps assume.
    if run.gram.precision is np.float32 or run.stale is not None or not run.gram.positive:
        return False
    roughest = float(run.gram.roughness.max())
    error = EPSILON[np.float64] * roughest * roughest * float(abs(run.variables.b).sum())
    return error < run.tol / 1000
