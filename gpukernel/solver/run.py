"""The state of one solve, which its opening and its descent share."""

import numpy as np

from gpukernel.gram import EPSILON, Gram
from gpukernel.ops import Array, Scan, Variables, sizes_of
from gpukernel.solver.descent import Descent
from gpukernel.solver.gradients import gradient_at
from gpukernel.solver.monitor import Ledger, Monitor
from gpukernel.solver.program import Program, Solution, biases_of, gaps_of
from gpukernel.solver.stall import segment_sums

AIM = 0.85  # The share of `tol` to descend to, which leaves room for what the audit finds.
SMALL_WORK = 3e7  # Multiply-adds below which float64 costs less than an audit.


class Run:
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

    def descent(self) -> Descent:
        show = self.show if self.monitor.verbose else None
        return Descent(self.gram, self.ledger, twins=self.program.twins, on_round=show)

    def recompute(self, mask: Array | None = None) -> None:
        """Compute gradients afresh: all of them, or those under a mask that covers the stale."""
        v = self.variables
        index, starts = self.ops.arange(len(v.b)), v.problem_starts
        if mask is not None:
            index, starts = self.ops.select(mask, starts)
        v.g[index] = gradient_at(self.gram, v, self.target, index, starts, self.program.twins)
        self.stale = None

    def show(self, variables: Variables, gaps: np.ndarray, depth: int) -> None:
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
            self.recompute(self.stale)
        terms = v.b * (v.g - self.target) / 2
        if v.epsilon:
            terms += v.epsilon * abs(v.b)
        objective = segment_sums(self.ops, terms, v.problem_starts)
        gaps = np.maximum(gaps_of(scan, v.groups), 0.0)
        if self.monitor.verbose:
            self.show(v, gaps, 0)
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
