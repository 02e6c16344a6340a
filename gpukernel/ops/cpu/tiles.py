"""One tile of kernel entries: a strip of source rows against a panel of target rows.

A panel holds PANEL registers' worth of targets, transposed, so that a source's value multiplies
one of its columns with no shuffle. The tile stays in the L1 cache between its two passes: the dot
products, then the link.
"""

import math
from typing import NamedTuple

import numpy as np

from gpukernel.ops.cpu.jit import inline, inner, summing
from gpukernel.ops.cpu.table import Rows, value_at
from gpukernel.ops.cpu.vector import (
    REGISTERS,
    accumulate,
    exp2,
    fma,
    full,
    get,
    lanes,
    load,
    minimum,
    put,
    store,
    transpose,
)
from gpukernel.ops.link import EXP2, POWER, Link

PANEL = 8  # Registers. That many independent sums hide the latency of a multiply-add.
PART = REGISTERS // 8  # Dense panels go a part at a time: six sums of it must fit the registers.
STRIP = 24  # Sources in a tile. float32 sums over sources are never longer than this.
RUN = 96  # Columns in one float32 sum. Much longer runs lose a gap of 1e-3 on wide rows.


class Sources(NamedTuple):
    """Shifted and scaled rows, with each one's h(v). Sparse ones are laid out as in `Rows`."""

    values: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray
    columns: np.ndarray


class Panels(NamedTuple):
    """Slots for panels. A slot of `values` is the columns, each target's h(u), then cold values.

    A slot of `chains` is a hash table from a cold column to its entries: `buckets` heads, then
    (column, lane, next) for each entry.
    """

    values: np.ndarray
    chains: np.ndarray
    size: int
    chain_size: int
    buckets: int


@summing
def _read_dense(rows: Rows, link: Link, i: int, out: np.ndarray, at: int) -> float:
    """Write dense row i from out[at] on, and return its h."""
    norm = 0.0
    for k in range(rows.width):
        value = value_at(rows.single, rows.double, i * rows.width + k)
        put(out, at + k, _scaled(value, get(rows.centre, k), link.scale))
        rounded = np.float64(get(out, at + k))
        norm += rounded * rounded
    return link.norm_weight * norm + link.constant


@inner
def _scaled(value: float, centre: float, scale: float) -> float:
    """Apart from its caller, whose leave to reorder would undo the gain of shifting first."""
    return (value - centre) * scale


@inner
def read_source(rows: Rows, link: Link, i: int, sources: Sources, j: int) -> None:
    """Make row i source j. A sparse one starts at sources.bounds[2j], and sets the next start."""
    if not rows.sparse:
        sources.offsets[j] = _read_dense(rows, link, i, sources.values, j * rows.width)
        return
    shift, norm = sources.bounds[2 * j] - rows.bounds[2 * i], 0.0
    for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
        put(sources.columns, at + shift, get(rows.columns, at))
        put(sources.values, at + shift, get(rows.double, at) * link.scale)
        rounded = np.float64(get(sources.values, at + shift))
        norm += rounded * rounded
    sources.bounds[2 * j + 1] = rows.bounds[2 * i + 1] + shift
    sources.bounds[2 * j + 2] = rows.bounds[2 * i + 2] + shift
    sources.offsets[j] = link.norm_weight * norm + link.constant


@inner
def pack(
    rows: Rows, link: Link, index: np.ndarray, panels: Panels, slot: int, staging: np.ndarray
) -> None:
    """Put rows `index`, a panel of them at most, in a slot. `staging` holds `lanes` rows."""
    panel, square = panels.values[slot * panels.size :], lanes(staging)
    span, part, width = PANEL * square, PART * square, rows.width
    if rows.sparse or len(index) < span:
        for at in range(0, (width + 1) * span, span):
            store(panel, at, full(panel, 0, PANEL))
    if rows.sparse:
        _scatter(
            rows, link, index, panel, panels.chains[slot * panels.chain_size :], panels.buckets
        )
        return
    for first in range(0, len(index), square):
        count = min(square, len(index) - first)
        for lane in range(count):
            offset = _read_dense(rows, link, index[first + lane], staging, lane * width)
            put(panel, width * span + first + lane, offset)
        corner = first // part * part * width + first % part
        squared = width // square * square if count == square else 0
        for k in range(0, squared, square):
            transpose(staging, k, width, panel, corner + k * part, part)
        for k in range(squared, width):
            for lane in range(count):
                put(panel, corner + k * part + lane, get(staging, lane * width + k))


@inner
def _scatter(
    rows: Rows, link: Link, index: np.ndarray, panel: np.ndarray, chains: np.ndarray, buckets: int
) -> None:
    span, entries = PANEL * lanes(panel), 0
    for bucket in range(buckets):
        put(chains, bucket, -1)
    for lane in range(len(index)):
        i, norm = index[lane], 0.0
        cold = rows.bounds[2 * i + 1]
        for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
            column = get(rows.columns, at)
            to = column * span + lane
            if at >= cold:
                to, bucket = (rows.width + 1) * span + entries, _bucket(column, buckets)
                put(chains, buckets + 3 * entries, column)
                put(chains, buckets + 3 * entries + 1, lane)
                put(chains, buckets + 3 * entries + 2, get(chains, bucket))
                put(chains, bucket, entries)
                entries += 1
            put(panel, to, get(rows.double, at) * link.scale)
            rounded = np.float64(get(panel, to))
            norm += rounded * rounded
        put(panel, rows.width * span + lane, link.norm_weight * norm + link.constant)


@inline
def _bucket(column: int, buckets: int) -> int:
    return (column * 0x9E3779B1 & 0xFFFFFFFF) * buckets >> 32


@inner
def entries(
    rows: Rows,
    link: Link,
    panels: Panels,
    slot: int,
    sources: Sources,
    first: int,
    count: int,
    tile: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    """out[j * stride + lane] = K(source first + j, the slot's lane), for j below `count`.

    `count` is at most STRIP. `tile` is scratch for STRIP rows of a panel, and may be `out`.
    """
    panel, span = panels.values[slot * panels.size :], PANEL * lanes(tile)
    if rows.sparse:
        _hot_dots(panel, sources, first, count, tile)
        if panels.buckets:
            chains, cold = panels.chains[slot * panels.chain_size :], (rows.width + 1) * span
            _cold_dots(panel[cold:], chains, panels.buckets, sources, first, count, tile)
    else:
        _dense_dots(panel, rows.width, sources.values[first * rows.width :], count, tile)
    _apply(link, panel[rows.width * span :], sources.offsets[first:], count, tile, out, stride)


@inner
def _hot_dots(
    panel: np.ndarray, sources: Sources, first: int, count: int, tile: np.ndarray
) -> None:
    span = PANEL * lanes(tile)
    for j in range(count):
        total, bound = full(tile, 0, PANEL), 2 * (first + j)
        for at in range(get(sources.bounds, bound), get(sources.bounds, bound + 1)):
            column = load(panel, get(sources.columns, at) * span, PANEL)
            total = fma(column, get(sources.values, at), total)
        store(tile, j * span, total)


@inner
def _cold_dots(
    values: np.ndarray,
    chains: np.ndarray,
    buckets: int,
    sources: Sources,
    first: int,
    count: int,
    tile: np.ndarray,
) -> None:
    span = PANEL * lanes(tile)
    for j in range(count):
        bound = 2 * (first + j) + 1
        for at in range(get(sources.bounds, bound), get(sources.bounds, bound + 1)):
            column = get(sources.columns, at)
            entry = get(chains, _bucket(column, buckets))
            while entry >= 0:
                if get(chains, buckets + 3 * entry) == column:
                    to = j * span + get(chains, buckets + 3 * entry + 1)
                    put(tile, to, get(tile, to) + get(values, entry) * get(sources.values, at))
                entry = get(chains, buckets + 3 * entry + 2)


@inner
def _dense_dots(panel: np.ndarray, width: int, S: np.ndarray, count: int, tile: np.ndarray) -> None:
    span, part = PANEL * lanes(tile), PART * lanes(tile)
    sixes = (count + 3) // 6 * 6  # One or two sources cost less singly than padded to six.
    for lane in range(0, span, part):
        for begin in range(0, width, RUN):
            end = min(begin + RUN, width)
            for j in range(0, sixes, 6):
                row, top = j * width, (count - 1) * width
                third, fourth = row + 2 * width, min(row + 3 * width, top)
                fifth, sixth = min(row + 4 * width, top), min(row + 5 * width, top)
                a = b = c = d = e = f = full(tile, 0, PART)
                for k in range(begin, end):
                    column = load(panel, lane * width + k * part, PART)
                    a = fma(column, get(S, row + k), a)
                    b = fma(column, get(S, row + width + k), b)
                    c = fma(column, get(S, third + k), c)
                    d = fma(column, get(S, fourth + k), d)
                    e = fma(column, get(S, fifth + k), e)
                    f = fma(column, get(S, sixth + k), f)
                at = j * span + lane
                if begin:
                    accumulate(tile, at, a)
                    accumulate(tile, at + span, b)
                    accumulate(tile, at + 2 * span, c)
                    accumulate(tile, at + 3 * span, d)
                    accumulate(tile, at + 4 * span, e)
                    accumulate(tile, at + 5 * span, f)
                else:
                    store(tile, at, a)
                    store(tile, at + span, b)
                    store(tile, at + 2 * span, c)
                    store(tile, at + 3 * span, d)
                    store(tile, at + 4 * span, e)
                    store(tile, at + 5 * span, f)
            for j in range(sixes, count):
                a = full(tile, 0, PART)
                for k in range(begin, end):
                    a = fma(load(panel, lane * width + k * part, PART), get(S, j * width + k), a)
                if begin:
                    accumulate(tile, j * span + lane, a)
                else:
                    store(tile, j * span + lane, a)


_TWO_LOG2_E = 2 / math.log(2)


@inner
def _apply(
    link: Link,
    target_offsets: np.ndarray,
    source_offsets: np.ndarray,
    count: int,
    tile: np.ndarray,
    out: np.ndarray,
    stride: int,
) -> None:
    span, part = PANEL * lanes(tile), PART * lanes(tile)
    for lane in range(0, span, part):
        offsets = load(target_offsets, lane, PART)
        for j in range(count):
            # The offsets are summed first, so that K(x, z) and K(z, x) round alike.
            t = load(tile, j * span + lane, PART) + (offsets + get(source_offsets, j))
            if link.function == EXP2:
                value = exp2(t)
            elif link.function == POWER:
                value, degree = full(tile, 1, PART), link.degree
                while degree:
                    if degree & 1:
                        value = value * t
                    t, degree = t * t, degree >> 1
            else:
                value = 1 - 2 / (exp2(minimum(t * _TWO_LOG2_E, 60)) + 1)
            store(out, j * stride + lane, value)
