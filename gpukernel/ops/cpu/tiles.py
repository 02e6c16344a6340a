"""One tile of kernel entries: a strip of sources against a panel of targets.

Entries go from registers straight into a weighted sum, or are stored. Wide, dense dot products
pass through the L1 cache on the way, since they need every register for themselves.
"""

import math
from typing import Any

import numpy as np

from gpukernel.ops.cpu import flags
from gpukernel.ops.cpu.jit import inline, inner
from gpukernel.ops.cpu.panels import PANEL, PART, STRIP, Sheets, Sources, bucket_of
from gpukernel.ops.cpu.table import Rows
from gpukernel.ops.cpu.vector import (
    accumulate,
    byte_fma,
    exp2,
    fma,
    full,
    get,
    lanes,
    load,
    load_like,
    minimum,
    put,
    store,
    whole_sum,
)
from gpukernel.ops.link import EXP2, POWER, Link

RUN = 96  # Columns in one float32 sum. Much longer runs lose a gap of 1e-3 on wide rows.
HALF = PANEL // 2
FEW_COLUMNS = 16  # Wider dense rows gain more by sharing each loaded column among six sources.
_TWO_LOG2_E = 2 / math.log(2)


@inline
def _finish(function: int, degree: int, t: Any, one: Any) -> Any:
    if function == EXP2:
        return exp2(t)
    if function != POWER:
        return one - 2 / (exp2(minimum(t * _TWO_LOG2_E, 60)) + one)
    value = one
    while degree:
        if degree & 1:
            value = value * t
        t, degree = t * t, degree >> 1
    return value


@inline
def cold_dots(
    rows: Rows,
    sheets: Sheets,
    slot: int,
    panels: int,
    sources: Sources,
    first: int,
    count: int,
    tiles: np.ndarray,
) -> None:
    """Start the tiles of a sheet's first `panels` with what the cold columns add to their dots."""
    span, buckets = PANEL * lanes(tiles), sheets.buckets
    values = sheets.values[slot * sheets.size + sheets.depth * (rows.width + 1) * span :]
    postings = sheets.postings[slot * sheets.posting_size :]
    for j in range(count):
        for panel in range(panels):
            store(tiles, (panel * STRIP + j) * span, full(tiles, 0, PANEL))
        bound = 2 * (first + j) + 1
        for at in range(get(sources.bounds, bound), get(sources.bounds, bound + 1)):
            column, value = get(sources.columns, at), get(sources.values, at)
            bucket = bucket_of(column, buckets)
            for place in range(get(postings, bucket), get(postings, bucket + 1)):
                if get(postings, buckets + 1 + 2 * place) == column:
                    to = j * span + get(postings, buckets + 2 + 2 * place)
                    put(tiles, to, get(tiles, to) + get(values, place) * value)


@inline
def entries(
    rows: Rows,
    link: Link,
    panel: np.ndarray,
    size: int,
    cold: bool,
    sources: Sources,
    first: int,
    count: int,
    tile: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    """K(source first + j, the panel's lane), for j below `count` and lanes below `size`.

    `count` is at most STRIP. The rest of the last part that is written gets finite values.

    With a `stride`, it goes to out[j * stride + lane]. Without, it is multiplied by
    weights[first + j] and added to sums[lane]. `tile` is scratch for STRIP rows of a panel; it
    may be `out`, and if `cold` it holds what `cold_dots` left.
    """
    span, part = PANEL * lanes(tile), PART * lanes(tile)
    if rows.sparse and rows.coded:
        job_ = sources.bounds[2 * first :], sources.columns, sources.offsets[first:], count
        flags.entries(rows.single, rows.width, panel, *job_, weights[first:], sums, out, stride)
        return
    if rows.sparse:
        total = full(tile, 0, PANEL)
        for j in range(count):
            t, bound = load(panel, rows.width * span, PANEL), 2 * (first + j)
            t = t + get(sources.offsets, first + j)
            if cold:
                t = t + load(tile, j * span, PANEL)
            for at in range(get(sources.bounds, bound), get(sources.bounds, bound + 1)):
                column = load(panel, get(sources.columns, at) * span, PANEL)
                t = fma(column, get(sources.values, at), t)
            value = _finish(link.function, link.degree, t, full(tile, 1, PANEL))
            if stride:
                store(out, j * stride, value)
            else:
                total = fma(value, get(weights, first + j), total)
        if not stride:
            accumulate(sums, 0, total)
        return
    for lane in range(0, min(size, span), part):
        columns, values = panel[lane * rows.width :], sources.values[first * rows.width :]
        offsets, own = panel[rows.width * span + lane :], sources.offsets[first:]
        job = columns, rows.width, values, offsets, own, count, tile[lane:]
        if rows.coded:
            _dense_dots(np.bool_(True), full(tile, 0, PART), *job)
            for j in range(count):
                u = whole_sum(
                    load(tile, j * span + lane, PART), load(offsets, 0, PART), get(own, j)
                )
                store(tile, j * span + lane, fma(u, link.scale, link.constant))
        elif size - lane > lanes(tile):
            _dense_dots(np.bool_(False), full(tile, 0, PART), *job)
        else:  # A row or two to predict should not pay for a part.
            for j in range(count):
                store(tile, j * span + lane, full(tile, 0, PART))
            _dense_dots(np.bool_(False), full(tile, 0, 1), *job)
        subtotal = full(tile, 0, PART)
        for j in range(count):
            u = load(tile, j * span + lane, PART)
            entry = _finish(link.function, link.degree, u, full(tile, 1, PART))
            if stride:
                store(out, j * stride + lane, entry)
            else:
                subtotal = fma(entry, get(weights, first + j), subtotal)
        if not stride:
            accumulate(sums, lane, subtotal)


@inline
def is_narrow(rows: Rows, cold: bool) -> bool:
    """Whether `gaussian_sums` serves these rows."""
    return not (cold or rows.coded) and (
        rows.sparse or (PART == HALF and rows.width <= FEW_COLUMNS)
    )


@inner
def gaussian_sums(
    sparse: bool,
    width: int,
    panel: np.ndarray,
    size: int,
    sources: Sources,
    first: int,
    last: int,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """The sums of `entries` for the commonest case, under EXP2, for any number of sources."""
    for lane in range(0, size, HALF * lanes(panel)):
        if sparse:
            _half_sums(np.bool_(True), width, panel, lane, sources, first, last, weights, sums)
        else:
            _half_sums(np.bool_(False), width, panel, lane, sources, first, last, weights, sums)


@inline
def _half_sums(
    sparse: bool,
    width: int,
    panel: np.ndarray,
    lane: int,
    sources: Sources,
    first: int,
    last: int,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    """A source's entries are finished while the next one's multiply-adds wait on each other."""
    t = _arguments(sparse, width, panel, lane, sources, first)
    for strip in range(first, last, STRIP):
        total = full(panel, 0, HALF)
        for j in range(strip, min(strip + STRIP, last)):
            ahead = _arguments(sparse, width, panel, lane, sources, min(j + 1, last - 1))
            total, t = fma(exp2(t), get(weights, j), total), ahead
        accumulate(sums, lane, total)


@inline
def _arguments(
    sparse: bool, width: int, panel: np.ndarray, lane: int, sources: Sources, j: int
) -> Any:
    span = PANEL * lanes(panel)
    t = load(panel, width * span + lane, HALF) + get(sources.offsets, j)
    if sparse:
        for at in range(get(sources.bounds, 2 * j), get(sources.bounds, 2 * j + 1)):
            column = load(panel, get(sources.columns, at) * span + lane, HALF)
            t = fma(column, get(sources.values, at), t)
    else:
        for k in range(width):
            column = load(panel, lane * width + k * HALF * lanes(panel), HALF)
            t = fma(column, get(sources.values, j * width + k), t)
    return t


@inline
def _dense_dots(
    coded: bool,
    zero: Any,
    columns: np.ndarray,
    width: int,
    S: np.ndarray,
    offsets: np.ndarray,
    own: np.ndarray,
    count: int,
    tile: np.ndarray,
) -> None:
    """The dot products of one part of a panel with `count` rows of S, six rows at a time.

    Unless `coded`, each includes the target's offset and the source's `own`. Only as many
    lanes are computed as the vector `zero` has.
    """
    span, part, run = PANEL * lanes(tile), PART * lanes(tile), width if coded else RUN
    sixes, top = (count + 3) // 6 * 6, count - 1  # One or two sources cost less singly.
    for begin in range(0, width, run):
        end = min(begin + run, width)
        for j in range(0, sixes, 6):
            fourth, fifth, sixth = min(j + 3, top), min(j + 4, top), min(j + 5, top)
            a = b = c = d = e = f = zero
            if not (coded or begin):
                h = load_like(offsets, 0, zero)
                a, b, c = h + get(own, j), h + get(own, j + 1), h + get(own, j + 2)
                d, e, f = h + get(own, fourth), h + get(own, fifth), h + get(own, sixth)
            for k in range(begin, end):
                column = load_like(columns, k * part, zero)
                a = _multiply_add(coded, column, get(S, j * width + k), a)
                b = _multiply_add(coded, column, get(S, (j + 1) * width + k), b)
                c = _multiply_add(coded, column, get(S, (j + 2) * width + k), c)
                d = _multiply_add(coded, column, get(S, fourth * width + k), d)
                e = _multiply_add(coded, column, get(S, fifth * width + k), e)
                f = _multiply_add(coded, column, get(S, sixth * width + k), f)
            _keep(tile, j * span, a, begin)
            _keep(tile, (j + 1) * span, b, begin)
            _keep(tile, (j + 2) * span, c, begin)
            _keep(tile, (j + 3) * span, d, begin)
            _keep(tile, (j + 4) * span, e, begin)
            _keep(tile, (j + 5) * span, f, begin)
        for j in range(sixes, count):
            a = zero if coded or begin else load_like(offsets, 0, zero) + get(own, j)
            for k in range(begin, end):
                a = _multiply_add(
                    coded, load_like(columns, k * part, zero), get(S, j * width + k), a
                )
            _keep(tile, j * span, a, begin)


@inline
def _multiply_add(coded: bool, column: Any, value: float, total: Any) -> Any:
    return byte_fma(column, value, total) if coded else fma(column, value, total)


@inline
def _keep(tile: np.ndarray, at: int, sums: Any, begin: int) -> None:
    if begin:
        accumulate(tile, at, sums)
    else:
        store(tile, at, sums)
