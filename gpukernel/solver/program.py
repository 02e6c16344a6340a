"""The quadratic program that all the formulations reduce to, and its answer.

With signed multipliers b, and K the Gram matrix of the variables' rows:

    minimise  b'Kb / 2 - target'b + epsilon |b|_1
    where     low <= b <= high,  and the sum of b over each group stays as it starts.

Its KKT gap is LIBSVM's stopping measure (Chang and Lin, 2011): within a group, the most that
raising one variable and lowering another gains per unit.
"""

from dataclasses import dataclass

import numpy as np

from gpukernel.ops import Scan


@dataclass
class Program:
    """Several such problems over one Gram matrix, laid end to end in arrays on the host."""

    rows: np.ndarray
    target: np.ndarray
    low: np.ndarray
    high: np.ndarray
    starts: np.ndarray  # Of the groups. Each problem is `groups` consecutive ones.
    groups: int = 1
    epsilon: float = 0.0
    start: np.ndarray | None = None  # A feasible b. None is zero.
    twins: bool = False  # Whether two variables of a problem may share a row.
    # Any b with its Kb, as an earlier solve gave them. The start's gradient follows from these.
    known: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def problems(self) -> int:
        return (len(self.starts) - 1) // self.groups


@dataclass
class Solution:
    """`bias` and `top_rise` have a value per group, and the next three a value per problem."""

    b: np.ndarray
    bias: np.ndarray  # The mean of -gradient over the free variables.
    top_rise: np.ndarray  # The largest -gradient of a variable that may rise.
    gap: np.ndarray
    objective: np.ndarray
    steps: np.ndarray
    outputs: np.ndarray | None = None  # Kb for each variable, if it was asked for.
    interrupted: bool = False  # By Ctrl-C. `b` is feasible, but `gap` and `objective` are NaN.


def gaps_of(scan: Scan, groups: int) -> np.ndarray:
    """Each problem's KKT gap, which is negative if the optimum has room to spare."""
    gaps = scan.top_rise + scan.top_fall
    return gaps if groups == 1 else gaps.reshape(-1, groups).max(axis=1)


def biases_of(scan: Scan) -> np.ndarray:
    """Each group's mean gain over its free variables, or else the middle of what is allowed."""
    if scan.free.all():
        return scan.free_rise / scan.free
    can_rise, can_fall = scan.top_rise > -np.inf, scan.top_fall > -np.inf
    ends = np.where(can_rise, scan.top_rise, 0) - np.where(can_fall, scan.top_fall, 0)
    middle = np.where(can_rise & can_fall, ends / 2, ends)
    return np.where(scan.free > 0, scan.free_rise / np.maximum(scan.free, 1), middle)
