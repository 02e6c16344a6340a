"""What comes before the descent: a start and its gradient, then growth where entries are dear."""

from functools import partial
from threading import Lock

import numpy as np

from gpukernel.ops import Ops
from gpukernel.solver.coordinates import relax
from gpukernel.solver.descent import whole_rows
from gpukernel.solver.gradients import Receivers
from gpukernel.solver.growth import Growth
from gpukernel.solver.program import Program, biases_of
from gpukernel.solver.run import AIM, Run
from gpukernel.solver.seeding import seed

# How far a sample, and the variables that it is unsure of, are solved. Its own error is as large.
ROUGH = 0.05


def begin(run: Run) -> None:
    """The start's gradient. Known outputs carry rounding, so only an audited run takes them."""
    v, known = run.variables, run.program.known
    if run.program.start is not None and known is None and len(_growing(run)):
        return  # Growth computes the gradients that it needs.
    if known is not None and run.gram.precision is np.float32 and not run.gram.explicit:
        b, outputs = map(run.ops.array, known)
        offsets = run.gram.offsets(v.rows, v.problem_starts, b[None])[0]
        v.g += outputs + run.ops.spread(offsets, v.problem_starts)
        receivers = Receivers(run.gram, v.rows, v.problem_starts, twins=run.program.twins)
        return receivers.follow(v, v.b - b, v.g)
    if relax(run.gram, run.program, v, run.ledger, run.tol):
        return run.recompute()
    start = seed(run.gram, run.program, partial(_solve_sample, run))
    if start is not None:
        v.b = run.ops.array(start.b)
    if start is not None or run.program.start is not None:
        run.recompute()
    if start is not None:
        run.descent().run_part(v, run.ops.array(start.unsure), _rough_goals(run))


def _rough_goals(run: Run) -> np.ndarray:
    """A gap that is small beside the spread of the targets, or else of the gradients."""
    v = run.variables
    spread = run.program.target.std() or float(v.g.std())
    return np.full(len(run.sizes), max(ROUGH * spread, AIM * run.tol))


def _solve_sample(whole: Run, sample: Program) -> tuple[np.ndarray, np.ndarray]:
    run = Run(whole.gram, sample, whole.tol, whole.monitor)
    begin(run)
    scan = run.descent().run(run.variables, _rough_goals(run))
    return run.ops.host(run.variables.b), biases_of(scan)


def _growing(run: Run) -> np.ndarray:
    """The problems that gain by being grown. With a start, that is all of them or none."""
    gram, v, start = run.gram, run.variables, run.program.start
    dear = gram.positive and not gram.explicit and gram.cost >= run.ops.dear_cost
    large = (run.sizes > whole_rows(gram, len(run.sizes))) & (dear and v.groups == 1)
    if start is None or not large.any():
        return large.nonzero()[0]
    support = np.add.reduceat(start != 0, v.problem_starts[:-1], dtype=np.int64)
    room = gram.on(run.ops, gram.budget_bytes // _workers(run.ops, len(large))).largest_block
    fits = support.min() > 0 and support.max() < 0.8 * room
    return np.arange(len(large) * (fits and run.program.known is None and run.program.target.any()))


def _workers(ops: Ops, problems: int) -> int:
    return ops.threads if problems >= 2 * ops.threads else 1


def grow(run: Run, goal: float) -> None:
    """Grow the problems that gain by it."""
    gram, v, problems = run.gram, run.variables, _growing(run)
    if not len(problems):
        return
    workers = _workers(run.ops, len(problems))
    problems = problems[np.argsort(-run.sizes[problems], kind="stable")]
    screen = gram.coded(exact=False) if gram.precision is np.float32 else None
    stale = run.stale = run.ops.zeros(len(v.b), "bool")
    busy = [Lock() for _ in problems]

    def one(ops: Ops, k: int) -> None:
        p, part = int(problems[k]), gram.on(ops, gram.budget_bytes // workers)
        growth = Growth(
            part,
            screen and screen.on(ops, part.budget_bytes),
            v.problems(p, p + 1),
            run.ledger.of(p),
        )
        with busy[k]:
            stale[v.starts[p] : v.starts[p + 1]] = ops.array(growth.run(goal))

    try:
        run.ops.share(one, len(problems), workers)
    except KeyboardInterrupt:
        run.monitor.cancelled = True
        for lock in busy:  # The multipliers so far may be read only once no thread writes them.
            with lock:
                pass
        raise
