"""Pairwise ascent on CUDA: one problem to a program, which never hears from the host.

A program holds its problem's gradient in registers, in the block's precision, shifted so that
the contested values lie near zero. A step is a chain of reductions and two dependent loads of a
row, so its time is latency. Reductions are therefore on integers where they can be, which a warp
reduces in one instruction, and those that can wait are placed behind a load.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from gpukernel.ops.base import Variables, sizes_of
from gpukernel.ops.plain.transfer import download, upload
from gpukernel.ops.triton.jit import launched, ordered, rise_offset

WARPS = {512: 4, 1024: 4, 2048: 8}  # By the variables that a program holds.
LARGEST = max(WARPS)


@triton.jit
def _largest(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.float32:
        top = ordered(tl.max(ordered(values.to(tl.int32, bitcast=True))))
        return top.to(tl.float32, bitcast=True)
    else:
        return tl.max(values)


@triton.jit
def _middle(rises: tl.tensor, falls: tl.tensor, members: tl.tensor) -> tl.tensor:
    """What to add to a group's gradient for its two largest gains to be equal."""
    top_rise = tl.max(tl.where(members, rises, float("-inf")))
    top_fall = tl.max(tl.where(members, falls, float("-inf")))
    both = tl.minimum(top_rise, top_fall) > float("-inf")
    return (tl.where(both, top_rise, 0.0) - tl.where(both, top_fall, 0.0)) / 2


@launched()
def ascend(
    blocks: tl.tensor,
    jobs: tl.tensor,
    b: tl.tensor,
    g: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    taken: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Program p solves the problem in row p of `jobs`, which `run` lays out."""
    dtype: tl.constexpr = blocks.dtype.element_ty
    SINGLE: tl.constexpr = dtype == tl.float32
    bits: tl.constexpr = tl.int32 if SINGLE else tl.int64
    RESOLUTION: tl.constexpr = 6e-8 if SINGLE else 1e-16
    job = jobs + 8 * tl.program_id(0).to(tl.int64)
    K, stride, first = blocks + tl.load(job), tl.load(job + 1), tl.load(job + 2)
    split, size, limit = (
        tl.load(job + 3).to(tl.int32),
        tl.load(job + 4).to(tl.int32),
        tl.load(job + 5),
    )
    goal = tl.load(job + 6).to(tl.float64, bitcast=True)
    epsilon = tl.load(job + 7).to(tl.float64, bitcast=True)
    b, g, low, high = b + first, g + first, low + first, high + first

    # A variable gains rise - gradient by rising, and fall + gradient by falling.
    k = tl.arange(0, SIZE)
    real = k < size
    start, exact = tl.load(b + k, mask=real, other=0.0), tl.load(g + k, mask=real, other=0.0)
    rise = rise_offset(start, tl.load(high + k, mask=real, other=0.0), epsilon)
    fall = rise_offset(-start, -tl.load(low + k, mask=real, other=0.0), epsilon)
    first_shift = _middle(rise - exact, fall + exact, k < split)
    second_shift = _middle(rise - exact, fall + exact, k >= split)
    gradient = (exact + tl.where(k < split, first_shift, second_shift)).to(dtype)
    rise, fall = rise.to(dtype), fall.to(dtype)
    halves = tl.load(K + k * (stride + 1), mask=real, other=0.0) / 2

    groups = tl.where((split > 0) & (split < size), 2, 1)
    second, settled, steps = split == 0, 0, tl.zeros_like(limit)
    while (settled < groups) & (steps < limit):
        members = (k >= split) == second
        gains = tl.where(members, rise - gradient, float("-inf"))
        top = _largest(gains)
        i = tl.min(tl.where(gains == top, k, size - 1))
        raised = tl.load(K + i * stride + k, mask=real, other=0.0)
        own = tl.load(K + i * (stride + 1))
        slopes = tl.where(members, fall + gradient + top, float("-inf"))
        gap = _largest(slopes)

        # The index of a score rides in its low bits.
        bends = tl.maximum(halves + own / 2 - raised, RESOLUTION * tl.abs(own) + 1e-30)
        scores = (slopes * slopes / bends).to(bits, bitcast=True)
        best = tl.max(tl.where(slopes > 0, (scores & -SIZE) | k, 0))
        j = (best & (SIZE - 1)).to(tl.int32)
        lowered = tl.load(K + j * stride + k, mask=real, other=0.0)
        diagonals = own.to(tl.float64) + tl.load(K + j * (stride + 1)).to(tl.float64)
        cross = tl.load(K + i * stride + j).to(tl.float64) + tl.load(K + j * stride + i)
        up, up_low, up_high = tl.load(b + i), tl.load(low + i), tl.load(high + i)
        down, down_low, down_high = tl.load(b + j), tl.load(low + j), tl.load(high + j)
        slope = _largest(tl.where(k == j, slopes, 0.0)).to(tl.float64)

        ceiling = tl.where(up < 0, tl.minimum(up_high, 0.0), up_high)
        ground = tl.where(down > 0, tl.maximum(down_low, 0.0), down_low)
        bend = tl.maximum(diagonals - cross, RESOLUTION * tl.abs(diagonals))
        room = tl.minimum(ceiling - up, down - ground)
        step = tl.where(slope < bend * room, slope / tl.where(bend > 0, bend, 1.0), room)
        moves = (gap > goal) & (slope > 0) & (step > 0) & (i != j)
        moves &= (up + step != up) | (down - step != down)
        if moves:
            up = tl.where(step >= ceiling - up, ceiling, up + step)
            down = tl.where(step >= down - ground, ground, down - step)
            # One thread writes b, which all of them read.
            tl.debug_barrier()
            tl.store(b + i, up)
            tl.store(b + j, down)
            tl.debug_barrier()
            gradient += step.to(dtype) * (raised - lowered)
            rise = tl.where(k == i, rise_offset(up, up_high, epsilon).to(dtype), rise)
            fall = tl.where(k == i, rise_offset(-up, -up_low, epsilon).to(dtype), fall)
            rise = tl.where(k == j, rise_offset(down, down_high, epsilon).to(dtype), rise)
            fall = tl.where(k == j, rise_offset(-down, -down_low, epsilon).to(dtype), fall)
        steps += moves.to(tl.int64)
        settled = tl.where(moves, 0, settled + 1)
        second ^= groups == 2

    shifts = tl.where(k < split, first_shift, second_shift)
    tl.store(g + k, gradient.to(tl.float64) - shifts, mask=real & (steps > 0))
    tl.store(taken + tl.program_id(0), steps)


def run(
    K: torch.Tensor,
    offsets: np.ndarray,
    strides: np.ndarray,
    variables: Variables,
    goals: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """`Ops.ascend`, where problem p's block begins offsets[p] elements after K's first."""
    v, starts = variables, variables.problem_starts
    sizes, steps = sizes_of(starts), np.zeros(len(starts) - 1, np.int64)
    opened = ((limits > 0) & (sizes > 0)).nonzero()[0]
    if not len(opened):
        return steps
    opened = opened[np.argsort(-sizes[opened], kind="stable")]  # So that programs end together.
    jobs, splits = np.empty((len(sizes), 8), np.int64), v.starts[1 :: v.groups] - starts[:-1]
    jobs.T[:6] = offsets, strides, starts[:-1], splits, sizes, limits
    jobs.view(np.float64)[:, 6], jobs.view(np.float64)[:, 7] = goals, v.epsilon
    size = min(size for size in WARPS if size >= sizes[opened[0]])
    taken = v.b.new_empty(len(opened), dtype=torch.int64)
    arrays = upload(jobs[opened], K.device), v.b, v.g, v.low, v.high, taken
    ascend[(len(opened),)](K, *arrays, SIZE=size, num_warps=WARPS[size])
    steps[opened] = download(taken)
    return steps
