"""The course of one solve: choose a precision, open, descend, and audit the result."""

import numpy as np

from gpukernel.gram import EPSILON, Gram
from gpukernel.ops import Array, Ops, Scan, Variables, sizes_of
from gpukernel.solver.audit import Audit
from gpukernel.solver.blocks import improve
from gpukernel.solver.coordinates import relax
from gpukernel.solver.descent import Descent, whole_rows
from gpukernel.solver.gradients import Receivers, gradient_at
from gpukernel.solver.growth import Growth
from gpukernel.solver.monitor import Ledger, Listener, Monitor
from gpukernel.solver.program import Program, Solution, biases_of, gaps_of
from gpukernel.solver.seeding import seed
from gpukernel.solver.stall import segment_sums

AIM = 0.85  # The share of `tol` to descend to, which leaves room for what the audit finds.
AUDITS = 3  # In one precision.
TIGHTEST_SINGLE = 5e-5  # For a much smaller gap, float32 only opens and float64 finishes.
ROUGH = 0.01  # How far a sample, and the variables that it is unsure of, are solved.
SMALL_WORK = 3e7  # Multiply-adds below which float64 costs less than an audit.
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
    run = _Run(gram, program, tol, monitor)
    run.ledger.on_step = listener and (lambda: listener(run.multipliers))
    try:
        return run.result(run.solve(), outputs)
    except KeyboardInterrupt:
        monitor.cancelled = True
        return run.interrupted()
    finally:
        run.ledger.on_step = None  # A cycle would keep the arrays alive.


class _Run:
    def __init__(self, gram: Gram, program: Program, tol: float, monitor: Monitor) -> None:
        self.ops, self.program, self.tol, self.monitor = gram.ops, program, tol, monitor
        array = self.ops.array
        b = self.ops.zeros(len(program.rows))
        self.target = array(program.target)
        self.variables = Variables(
            array(program.rows),
            array(program.low),
            array(program.high),
            b if program.start is None else b + array(program.start),
            -self.target,
            program.starts,
            program.groups,
            program.epsilon,
        )
        self.ledger = Ledger(monitor, program.problems)
        self.sizes = sizes_of(self.variables.problem_starts)
        self.gram = gram.at(np.float32 if self._single_may_do(gram) else np.float64)
        self.stale: Array | None = None
        self.top_gap = 0.0

    def _single_may_do(self, gram: Gram) -> bool:
        """Whether the job is large, and one typical term of a gradient rounds well within tol."""
        if float(self.sizes @ self.sizes) * (gram.cost + 16) < SMALL_WORK:
            return False
        v, sample = self.variables, slice(None, None, len(self.variables.b) // 64 + 1)
        terms = (v.high[sample] - v.low[sample]) * abs(gram.diagonal[v.rows[sample]])
        typical = float(np.median(self.ops.host(terms)))
        return typical * EPSILON[np.float32] < max(self.tol, 1e-4)

    def solve(self) -> Scan:
        if self.gram.precision is np.float32:
            self.gram = self.gram.exactly_coded() or self.gram
        self._begin()
        if self.gram.precision is np.float32:
            rough = max(AIM * self.tol, TIGHTEST_SINGLE)
            self._open(rough)
            if self.tol < TIGHTEST_SINGLE * max(1.0, self.program.epsilon) / 10:
                self._descend(max(rough, TIGHTEST_SINGLE * self.program.epsilon))
            elif (scan := self._certified()) is not None:
                return scan
            self.gram, self.ledger.stalled[:] = self.gram.at(np.float64), False
            self._recompute()
        else:
            if self.sizes.max() <= min(TINY_ROWS, self.gram.largest_block):
                goals = np.full(len(self.sizes), min(TINY_GAP, AIM * self.tol))
                improve(self.gram, self.variables, goals, self.ledger.running(), self.ledger)
            self._open(AIM * self.tol)
        return self._certified() or self.ops.scan(self.variables)

    def _begin(self) -> None:
        """The start's gradient. Known outputs carry rounding, so only an audited run takes them."""
        v, known = self.variables, self.program.known
        if self.program.start is not None and known is None and len(self._growing()):
            return  # Growth computes the gradients that it needs.
        if known is not None and self.gram.precision is np.float32 and not self.gram.explicit:
            b, outputs = map(self.ops.array, known)
            offsets = self.gram.offsets(v.rows, v.problem_starts, b[None])[0]
            v.g += outputs + self.ops.spread(offsets, v.problem_starts)
            receivers = Receivers(self.gram, v.rows, v.problem_starts, twins=self.program.twins)
            return receivers.follow(v, v.b - b, v.g)
        if relax(self.gram, self.program, v, self.ledger, self.tol):
            return self._recompute()
        start = seed(self.gram, self.program, self._solve_sample)
        if start is not None:
            v.b = self.ops.array(start.b)
        if start is not None or self.program.start is not None:
            self._recompute()
        if start is not None:
            self._descent().run_part(v, self.ops.array(start.unsure), self._rough_goals())

    def _rough_goals(self) -> np.ndarray:
        """A gap that is small beside the spread of the targets, or else of the gradients."""
        v = self.variables
        spread = self.program.target.std() or float(v.g.std())
        return np.full(len(self.sizes), max(ROUGH * spread, AIM * self.tol))

    def _solve_sample(self, sample: Program) -> tuple[np.ndarray, np.ndarray]:
        run = _Run(self.gram, sample, self.tol, self.monitor)
        run._begin()
        scan = run._descent().run(run.variables, run._rough_goals())
        return self.ops.host(run.variables.b), biases_of(scan)

    def _descent(self) -> Descent:
        show = self._show if self.monitor.verbose else None
        return Descent(self.gram, self.ledger, twins=self.program.twins, on_round=show)

    def _recompute(self, mask: Array | None = None) -> None:
        """Compute gradients afresh: all of them, or those under a mask that covers the stale."""
        v = self.variables
        index, starts = self.ops.arange(len(v.b)), v.problem_starts
        if mask is not None:
            index, starts = self.ops.select(mask, starts)
        v.g[index] = gradient_at(self.gram, v, self.target, index, starts, self.program.twins)
        self.stale = None

    def _growing(self) -> np.ndarray:
        """The problems that gain by being grown. With a start, that is all of them or none."""
        gram, v, start = self.gram, self.variables, self.program.start
        dear = gram.positive and not gram.explicit and gram.cost >= self.ops.dear_cost
        large = (self.sizes > whole_rows(gram, len(self.sizes))) & (dear and v.groups == 1)
        if start is None or not large.any():
            return large.nonzero()[0]
        support = np.add.reduceat(start != 0, v.problem_starts[:-1], dtype=np.int64)
        room = gram.on(self.ops, gram.budget_bytes // self._workers(len(large))).largest_block
        fits = support.min() > 0 and support.max() < 0.8 * room
        return np.arange(
            len(large) * (fits and self.program.known is None and self.program.target.any())
        )

    def _workers(self, problems: int) -> int:
        return self.ops.threads if problems >= 2 * self.ops.threads else 1

    def _open(self, goal: float) -> None:
        """Grow the problems that gain by it."""
        gram, v, problems = self.gram, self.variables, self._growing()
        if not len(problems):
            return
        workers = self._workers(len(problems))
        problems = problems[np.argsort(-self.sizes[problems], kind="stable")]
        screen = gram.coded(exact=False) if gram.precision is np.float32 else None
        stale = self.stale = self.ops.zeros(len(v.b), "bool")

        def grow(ops: Ops, k: int) -> None:
            p, part = int(problems[k]), gram.on(ops, gram.budget_bytes // workers)
            growth = Growth(
                part,
                screen and screen.on(ops, part.budget_bytes),
                v.problems(p, p + 1),
                self.ledger.of(p),
            )
            stale[v.starts[p] : v.starts[p + 1]] = ops.array(growth.run(goal))

        self.ops.share(grow, len(problems), workers)

    def _descend(self, goal: float) -> Scan:
        goals = np.full(len(self.sizes), goal)
        if self.stale is not None:
            unsolved = gaps_of(self.ops.scan(self.variables), 1) > goals
            stale, doubted = self.stale, self.ops.spread(unsolved, self.variables.starts)
            self._recompute(stale & doubted)
            self.stale = stale & ~doubted
        return self._descent().run(self.variables, goals)

    def _certified(self) -> Scan | None:
        """Descend and audit, until the gaps hold or a limit is met. None if precision fails."""
        audit = Audit(self.gram, self.variables, self.target, twins=self.program.twins)
        for _ in range(AUDITS):
            scan = self._descend(AIM * self.tol)
            if not self._rounding_is_negligible():
                scan = audit.run(scan, self.stale)
            unsolved = gaps_of(scan, self.variables.groups) > self.tol
            if (unsolved & self.ledger.stalled).any():
                return None
            if not (unsolved & self.ledger.running()).any():
                return scan
        return None

    def _rounding_is_negligible(self) -> bool:
        # A matrix that is not known to be positive may not even be symmetric, which steps assume.
        if self.gram.precision is np.float32 or self.stale is not None or not self.gram.positive:
            return False
        roughest = float(self.gram.roughness.max())
        error = EPSILON[np.float64] * roughest * roughest * float(abs(self.variables.b).sum())
        return error < self.tol / 1000

    def _show(self, variables: Variables, gaps: np.ndarray, depth: int) -> None:
        if depth == 0:
            self.top_gap = float(gaps.max())
        used = np.zeros(self.gram.size, bool)
        used[self.program.rows[self.multipliers() != 0]] = True
        self.monitor.show(self.top_gap, self.tol, int(used.sum()))

    def multipliers(self) -> np.ndarray:
        """The newest b, in the middle of a solve."""
        self.ledger.collect()
        return self.ops.host(self.variables.b)

    def result(self, scan: Scan, outputs: bool) -> Solution:
        v = self.variables
        if outputs and self.stale is not None:
            self._recompute(self.stale)
        terms = v.b * (v.g - self.target) / 2
        if v.epsilon:
            terms += v.epsilon * abs(v.b)
        objective = segment_sums(self.ops, terms, v.problem_starts)
        gaps = np.maximum(gaps_of(scan, v.groups), 0.0)
        if self.monitor.verbose:
            self._show(v, gaps, 0)
        offsets = self.gram.offsets(v.rows, v.problem_starts, v.b[None])[0]
        values = None
        if outputs:
            values = self.ops.host(v.g + self.target) - offsets.repeat(self.sizes)
        b, offsets = self.ops.host(v.b), offsets.repeat(v.groups)
        bias = biases_of(scan) + offsets
        return Solution(
            b, bias, scan.top_rise + offsets, gaps, objective, self.ledger.steps, values
        )

    def interrupted(self) -> Solution:
        """The multipliers so far. There is no time for all gradients, so probes give the bias."""
        v, ops = self.variables, self.ops
        marks = ops.zeros(len(v.b), "bool")
        room = ops.xp.minimum(abs(v.b), ops.xp.minimum(v.high - v.b, v.b - v.low))
        ops.mark_largest(room, v.starts, 64, marks)
        index, starts = ops.select(marks, v.starts)
        probes = v.take(index, starts)
        probes.g = gradient_at(self.gram, v, self.target, index, probes.problem_starts, False)
        unknown, bias = np.full(len(self.sizes), np.nan), biases_of(ops.scan(probes))
        bias += self.gram.offsets(v.rows, v.problem_starts, v.b[None])[0].repeat(v.groups)
        return Solution(
            ops.host(v.b), bias, bias, unknown, unknown, self.ledger.steps, interrupted=True
        )
