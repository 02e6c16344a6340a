"""A better start for a large problem whose sums keep it from starting at zero.

An arbitrary feasible point costs a product to set up and another to take back. A sample's
solution costs a fraction of one, and tells which variables belong at their bounds.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import starts_of
from gpukernel.solver.gradients import Receivers
from gpukernel.solver.program import Program
from gpukernel.solver.start import feasible

STRIDE = 8  # One variable in so many is sampled.


def seeded(
    gram: Gram, program: Program, solve: Callable[[Program], np.ndarray]
) -> np.ndarray | None:
    """A start with the same sums, or None if the program is small or its start already informed."""
    ops, b, starts = gram.ops, program.start, program.starts
    if b is None or len(b) < 2 * ops.whole_rows * program.problems or gram.explicit:
        return None
    groups = [slice(first, last) for first, last in zip(starts[:-1], starts[1:], strict=True)]
    totals, room = np.array([b[part].sum() for part in groups]), program.high - program.low
    free = (b != 0) & (b > program.low) & (b < program.high)
    if np.count_nonzero(free) > len(groups) or not totals.all():
        return None

    picks = [part.start + _sample(room[part]) for part in groups]
    index, own_starts = np.concatenate(picks), starts_of([len(pick) for pick in picks])
    scales = [room[part].sum() / room[pick].sum() for part, pick in zip(groups, picks, strict=True)]
    scale = np.repeat(scales, np.diff(own_starts))
    sample = _part(program, index)
    sample.low, sample.high, sample.starts = sample.low * scale, sample.high * scale, own_starts
    sample.start = feasible(sample, totals)
    weights = solve(sample)

    used, g = weights.nonzero()[0], ops.array(-program.target)
    problems, sources = starts[:: program.groups], used.searchsorted(own_starts[:: program.groups])
    receivers = Receivers(gram, ops.array(program.rows), problems, twins=program.twins)
    receivers.add(ops.array(sample.rows[used]), sources, ops.array(weights[used])[None], g[None])
    gradient, pairs = ops.host(g), zip(groups, totals, strict=True)
    order = np.concatenate([s.start + np.argsort(np.sign(t) * gradient[s]) for s, t in pairs])
    start = np.empty(len(b))
    start[order] = feasible(_part(program, order), totals)
    return start


def _sample(room: np.ndarray) -> np.ndarray:
    """Every variable of a small group; otherwise a fixed random share, with the roomiest one."""
    count = max(len(room) // STRIDE, min(len(room), 64))
    return np.union1d(np.random.default_rng(0).permutation(len(room))[:count], room.argmax())


def _part(program: Program, index: np.ndarray) -> Program:
    low, high = program.low[index], program.high[index]
    return replace(
        program, rows=program.rows[index], target=program.target[index], low=low, high=high
    )
