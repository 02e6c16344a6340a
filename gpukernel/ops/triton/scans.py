"""Triton kernels for passes over the variables."""

import triton.language as tl

from gpukernel.ops.triton.jit import launched, ordered, read_piece, rise_offset


@launched()
def scan(
    pieces: tl.tensor,
    b: tl.tensor,
    g: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    epsilon_bits: tl.int64,
    rises: tl.tensor,
    falls: tl.tensor,
    summaries: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    """The gains of one piece, and its row of summaries for `plain.scans.gathered`."""
    _, first, last = read_piece(pieces)
    epsilon = epsilon_bits.to(tl.int64).to(tl.float64, bitcast=True)
    k = tl.arange(0, SPAN)
    at, real = first + k, first + k < last
    value, gradient = tl.load(b + at, mask=real, other=0.0), tl.load(g + at, mask=real, other=0.0)
    floor, ceiling = (
        tl.load(low + at, mask=real, other=0.0),
        tl.load(high + at, mask=real, other=0.0),
    )
    rise = rise_offset(value, ceiling, epsilon) - gradient
    fall = rise_offset(-value, -floor, epsilon) + gradient
    tl.store(rises + at, rise, mask=real)
    tl.store(falls + at, fall, mask=real)

    # A maximum would pass over NaN, and the solver must hear of an overflow.
    top_rise, riser = tl.max(tl.where(rise == rise, rise, float("inf")), 0, return_indices=True)
    top_fall, faller = tl.max(tl.where(fall == fall, fall, float("inf")), 0, return_indices=True)
    free = (value != 0) & (value > floor) & (value < ceiling)
    summary = summaries + 6 * tl.program_id(0).to(tl.int64)
    tl.store(summary, top_rise)
    tl.store(summary + 1, top_fall)
    tl.store(summary + 2, (first + riser).to(tl.float64))
    tl.store(summary + 3, (first + faller).to(tl.float64))
    tl.store(summary + 4, tl.sum(free.to(tl.int32)).to(tl.float64))
    tl.store(summary + 5, tl.sum(tl.where(free, rise, 0.0)))


@launched()
def sift(
    pieces: tl.tensor,
    scores: tl.tensor,
    entrants: tl.tensor,
    count: tl.int32,
    slots: tl.tensor,
    out: tl.tensor,
    SPAN: tl.constexpr,
) -> None:
    """Find the `count` largest scores in one piece of `entrants`, or of all if that is None.

    Piece p's winners go to `out` in their order, from slots[p] on. Without `slots`, `out` is
    marks. An entrant of -1 is an empty place. Of equal scores, the first wins.
    """
    _, first, last = read_piece(pieces)
    index = first + tl.arange(0, SPAN)
    real = index < last
    if entrants is not None:
        index = tl.load(entrants + index, mask=real, other=-1)
        real = index >= 0
    score = tl.load(scores + index, mask=real, other=float("-inf"))
    real = score > float("-inf")
    NONE: tl.constexpr = -(2**63) + 1
    keys = tl.where(real, ordered(score.to(tl.int64, bitcast=True)), NONE)

    # Bisect: `reaching` keys are at least `bar`, and fewer than `count` are above `top`.
    top = tl.max(keys)
    bar, reaching = tl.min(tl.where(real, keys, top)), tl.sum(real.to(tl.int32))
    while (reaching > count) & (bar < top):
        middle = (bar | top) - ((bar ^ top) >> 1)
        above = tl.sum((keys >= middle).to(tl.int32))
        enough = above >= count
        bar, top = tl.where(enough, middle, bar), tl.where(enough, top, middle - 1)
        reaching = tl.where(enough, above, reaching)

    tied = real & (keys == bar)
    room = count - tl.sum((keys > bar).to(tl.int32))
    won = (keys > bar) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= room))
    if slots is None:
        tl.store(out + index, won, mask=won)
    else:
        places = tl.load(slots + tl.program_id(0)) + tl.cumsum(won.to(tl.int32), 0) - 1
        tl.store(out + places, index, mask=won)
