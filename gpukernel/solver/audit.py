"""Makes the KKT gap true in float64, although the gradients were summed from rounded entries.

Recomputing every gradient would cost more than the fit. So a few probes are recomputed first, to
measure how far gradients have drifted for a given roughness. Then every variable is recomputed
that could set the gap if it had drifted several times as far as the worst probe.
"""

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Array, Scan, Variables, sizes_of
from gpukernel.solver.gradients import gradient_at

PROBES = 12  # Of each kind: violators on either side, large terms, and support vectors at random.
SAFETY = 4


class Audit:
    def __init__(self, gram: Gram, variables: Variables, target: Array, *, twins: bool) -> None:
        self.gram, self.ops, self.variables = gram.at(np.float64), gram.ops, variables
        self.target, self.twins = target, twins
        # How far each gradient may be off. A later probe does not see what an earlier one found.
        self.margin = self.ops.zeros(len(variables.b))

    def _correct(self, index: Array, starts: np.ndarray) -> Array:
        """Recompute these gradients, and return how far off they were."""
        v = self.variables
        g = gradient_at(self.gram, v, self.target, index, starts[:: v.groups], self.twins)
        error, v.g[index] = g - v.g[index], g
        self.margin[index] *= 0
        return error

    def run(self, scan: Scan, stale: Array | None) -> Scan:
        """Correct the gradients that matter. Those that are `stale` are only bounds."""
        ops, v = self.ops, self.variables
        roughness = self.gram.roughness[v.rows]
        probed = self._probes(scan, roughness)
        index, starts = ops.select(probed, v.starts)
        errors, scales = ops.host(self._correct(index, starts)), ops.host(roughness[index])
        drift = np.zeros(len(v.problem_starts) - 1)
        problem = np.arange(len(drift)).repeat(sizes_of(starts[:: v.groups]))
        if stale is not None:
            scales = np.where(ops.host(stale[index]), np.inf, scales)
        np.maximum.at(drift, problem, abs(errors) / scales)

        known = ops.scan(v.take(index, starts))
        self.margin += roughness * ops.spread(SAFETY * drift, v.problem_starts)
        self.margin[index] *= 0
        margin = self.margin
        doubtful = scan.rise + margin > ops.spread(known.top_rise, v.starts)
        doubtful |= scan.fall + margin > ops.spread(known.top_fall, v.starts)
        self._correct(*ops.select(doubtful & ~probed, v.starts))
        return ops.scan(v)

    def _probes(self, scan: Scan, roughness: Array) -> Array:
        ops, v = self.ops, self.variables
        marks = ops.zeros(len(v.b), "bool")
        ops.mark_each((scan.rise, scan.fall), v.starts, PROBES, marks)
        support, starts = ops.select(v.b != 0, v.problem_starts)
        chosen = marks[support]
        scattered = (ops.zeros(len(support)) + support) * 0.6180339887498949 % 1
        ops.mark_each((scattered, abs(v.b[support]) * roughness[support]), starts, PROBES, chosen)
        marks[support] = chosen
        return marks
