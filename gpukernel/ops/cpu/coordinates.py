"""Coordinate descent on a linear kernel's dual, through its weight vector (Hsieh et al., 2008).

A step reads one sparse row, where a pairwise step needs a row of the Gram matrix. The constraint
sum(b) = 0 is met only in the limit, by the method of multipliers.
"""

from collections.abc import Iterator

import numpy as np

from gpukernel.ops.base import Array, Variables
from gpukernel.ops.cpu.jit import entry, inner
from gpukernel.ops.cpu.table import CpuTable, Rows, _dot
from gpukernel.ops.cpu.vector import get, put

PENALTY = 0.1  # On sum(b)^2, as a share of the mean diagonal.
MARGIN = 0.5  # A variable rests if it would stay put were its gradient off by this much of the gap.
DEPTH = 0.03  # How far the gap falls before resting variables are visited again.
ACTIVE, TOTAL, BIAS, GAP, WAKE, STEPS, DRAW = range(7)


def sweeps(
    table: CpuTable, scale: float, variables: Variables, diagonal: Array, goal: float
) -> Iterator[int]:
    v, size, penalty = variables, len(variables.b), PENALTY * float(diagonal.mean())
    state = np.array([size, 0, 0, np.inf, 0, 0, 1])
    order, w = np.arange(size), np.zeros(table.layout.width + table.columns)
    problem = v.rows, v.g, v.low, v.high, float(v.epsilon), diagonal + penalty
    going = penalty > 0
    while going:
        going = _sweep(table.data, float(scale), *problem, penalty, goal, order, state, v.b, w)
        yield int(state[STEPS])


@inner
def _best(b: float, step: float, kink: float, low: float, high: float) -> float:
    free = b - step
    return min(max(max(free - kink, 0.0) + min(free + kink, 0.0), low), high)


@entry
def _sweep(
    rows: Rows,
    scale: float,
    index: np.ndarray,
    start: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    epsilon: float,
    curvature: np.ndarray,
    penalty: float,
    goal: float,
    order: np.ndarray,
    state: np.ndarray,
    b: np.ndarray,
    w: np.ndarray,
) -> bool:
    """Make about len(b) visits, in rounds of random order. Returns whether more are needed."""
    size, visits, total, draw = len(b), 0, state[TOTAL], np.int64(state[DRAW])
    while visits < size:
        active, kept, gap = np.int64(state[ACTIVE]), 0, 0.0
        for k in range(active - 1, 0, -1):
            draw = (draw * 1664525 + 1013904223) & 0xFFFFFFFF
            other = (draw * (k + 1)) >> 32
            order[k], order[other] = order[other], order[k]
        for k in range(active):
            v = order[k]
            i, reach = index[v], 1 / curvature[v]
            g = start[v] + _dot(rows, i, w) + state[BIAS] + penalty * total
            step, kink, doubt = g * reach, epsilon * reach, MARGIN * state[GAP] * reach
            least = _best(b[v], step + doubt, kink, low[v], high[v])
            if least == b[v] == _best(b[v], step - doubt, kink, low[v], high[v]):
                continue
            order[k], order[kept] = order[kept], v
            kept += 1
            new = _best(b[v], step, kink, low[v], high[v])
            change = new - b[v]
            if change != 0:
                gap = max(gap, abs(g + (epsilon if new + b[v] > 0 else -epsilon)))
                b[v], total, weight = new, total + change, change * scale * scale
                state[STEPS] += 1
                cold = rows.bounds[2 * i + 1]
                for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
                    column = get(rows.columns, at) + (at >= cold) * rows.width
                    put(w, column, get(w, column) + weight * get(rows.double, at))
        visits += int(active) + 1
        gap = max(gap, abs(penalty * total))
        state[BIAS] += penalty * total
        if active == size:
            if gap < goal:
                return False
            state[WAKE] = max(0.8 * goal, DEPTH * gap)
        state[ACTIVE], state[GAP] = size if gap < state[WAKE] or not kept else kept, gap
    state[TOTAL], state[DRAW] = total, draw
    return True
