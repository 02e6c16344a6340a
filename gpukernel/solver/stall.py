"""Notices when a problem has stopped improving, so that no fit runs for ever."""

import numpy as np

from gpukernel.ops import Array, Ops, Variables
from gpukernel.solver.monitor import Ledger

ROUNDS = 16


def segment_sums(ops: Ops, values: Array, starts: np.ndarray) -> np.ndarray:
    """The sum of each segment, on the host."""
    padded = np.append(ops.host(values), 0.0)
    return np.add.reduceat(padded, starts)[:-1] * (starts[1:] > starts[:-1])


class StallGuard:
    """Every ROUNDS rounds, a problem must have lowered its gap or its objective.

    In exact arithmetic each step lowers the objective. It fails to when steps fall below the
    rounding of b, or when the matrix is not symmetric.
    """

    def __init__(self, ops: Ops, variables: Variables, ledger: Ledger) -> None:
        self.ops, self.variables, self.ledger, self.rounds = ops, variables, ledger, 0
        self.best: np.ndarray | float = np.inf
        self.before: tuple[Array, Array, np.ndarray | float, np.ndarray] | None = None

    def check(self, gaps: np.ndarray, goals: np.ndarray) -> None:
        if not (gaps < np.inf).all():
            raise ValueError(
                "The kernel overflows: its sums are not finite. Scale the features, or lower C."
            )
        self.rounds, self.best = self.rounds + 1, np.minimum(self.best, gaps)
        if self.rounds % ROUNDS:
            return
        v = self.variables
        if self.before is not None:
            b, g, best, steps = self.before
            change = (v.b - b) * (v.g + g) / 2 + v.epsilon * (abs(v.b) - abs(b))
            blur = 1e-15 * (abs(v.b) * (v.b != b)) * (abs(v.g) + v.epsilon)
            gained = segment_sums(self.ops, change + blur, v.problem_starts) < 0
            # In a batch, one problem may wait while others take their steps.
            idle = self.ledger.steps == steps
            waiting = idle & ~idle.all()
            self.ledger.stalled |= (gaps > goals) & ~(gained | waiting | (self.best < 0.9 * best))
        self.before = self.ops.copy(v.b), self.ops.copy(v.g), self.best, self.ledger.steps.copy()
