"""A start for a large problem, from the solution of a sample of it.

The sample's model says which variables belong at which bound, and is unsure only of those near
its margin. Solving these first, with the others held, leaves little to correct (Portnoy and
Koenker, 1997). This pays where a start is needed anyway, since an arbitrary one costs a product
to set up and another to take back, and where products are cheap.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import sizes_of, starts_of
from gpukernel.solver.gradients import Receivers
from gpukernel.solver.program import Program
from gpukernel.solver.start import feasible

STRIDE = 8  # One variable in so many is sampled.
UNSURE = 1 / 6  # The share of the variables that is solved first.


class Seed(NamedTuple):
    b: np.ndarray
    unsure: np.ndarray


def seed(
    gram: Gram, program: Program, solve: Callable[[Program], tuple[np.ndarray, np.ndarray]]
) -> Seed | None:
    """None if seeding would not pay. `solve` gives a sample's multipliers and biases."""
    ops, b, starts = gram.ops, program.start, program.starts
    if len(program.rows) < 2 * ops.whole_rows * program.problems:
        return None
    if b is None and not gram.explicit:
        return None
    groups = [slice(first, last) for first, last in pairwise(starts)]
    room, totals = program.high - program.low, np.zeros(len(groups))
    if b is not None:
        totals = np.array([b[part].sum() for part in groups])
        free = (b != 0) & (b > program.low) & (b < program.high)
        if np.count_nonzero(free) > len(groups):  # A warm start knows more than a sample.
            return None

    picks = [part.start + _sample(program.low[part], program.high[part]) for part in groups]
    index, own_starts = np.concatenate(picks), starts_of([len(pick) for pick in picks])
    scales = [
        room[s].sum() / (room[pick].sum() or 1) for s, pick in zip(groups, picks, strict=True)
    ]
    scale, sample = np.repeat(scales, sizes_of(own_starts)), _part(program, index)
    sample.low, sample.high, sample.starts = sample.low * scale, sample.high * scale, own_starts
    sample.start = None if b is None else feasible(sample, totals)
    weights, biases = solve(sample)

    used, g = weights.nonzero()[0], ops.array(biases.repeat(sizes_of(starts)) - program.target)
    problems, sources = starts[:: program.groups], used.searchsorted(own_starts[:: program.groups])
    receivers = Receivers(gram, ops.array(program.rows), problems, twins=program.twins)
    receivers.add(ops.array(sample.rows[used]), sources, ops.array(weights[used])[None], g[None])
    slope = ops.host(g)
    beyond = np.abs(slope) - program.epsilon
    guess = np.where(beyond > 0, np.where(slope < 0, program.high, program.low), 0.0)
    doubt = np.where(room > 0, np.abs(beyond), np.inf)
    order = np.concatenate([part.start + np.argsort(doubt[part]) for part in groups])
    start, unsure = np.empty(len(room)), np.zeros(len(room), bool)
    start[order] = feasible(_part(program, order), totals, guess[order])
    for part in groups:
        unsure[order[part][: int(UNSURE * (part.stop - part.start))]] = True
    return Seed(start, unsure | (start != guess))


def _sample(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A fixed random share of a group, with the variables that have most room on either side."""
    count = max(len(low) // STRIDE, 64)
    chosen = np.random.default_rng(0).permutation(len(low))[:count]
    return np.union1d(chosen, [low.argmin(), high.argmax()]) if len(low) else chosen


def _part(program: Program, index: np.ndarray) -> Program:
    rows, target, low, high = (
        values[index] for values in (program.rows, program.target, program.low, program.high)
    )
    return replace(program, rows=rows, target=target, low=low, high=high, known=None)
