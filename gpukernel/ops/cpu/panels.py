"""Rows made ready for a tile: sources one after another, and targets in transposed panels.

A panel holds PANEL registers' worth of targets, so that a source's value multiplies one of its
columns with no shuffle. A *sheet* is one panel or, if the table has cold columns, several that
share an inverted index of their cold entries.
"""

from typing import NamedTuple

import numpy as np

from gpukernel.ops.cpu import flags
from gpukernel.ops.cpu.jit import inline, inner, summing
from gpukernel.ops.cpu.table import Rows, value_at
from gpukernel.ops.cpu.vector import REGISTERS, full, get, lanes, put, put_bits, store, transpose
from gpukernel.ops.link import Link

PANEL = 8  # Registers. That many independent sums hide the latency of a multiply-add.
PART = REGISTERS // 8  # Dense panels go a part at a time: six sums of it must fit the registers.
STRIP = 24  # Sources in a tile. float32 sums over sources are never longer than this.


class Sources(NamedTuple):
    """Shifted and scaled rows, with each one's h(v). Sparse ones are laid out as in `Rows`."""

    values: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray
    columns: np.ndarray


class Sheets(NamedTuple):
    """Slots for sheets of `depth` panels.

    A slot of `values` is each panel's columns and its targets' h(u), then the cold values, sorted
    by a hash of their column. A slot of `postings` is where each of the `buckets` starts and the
    last ends, then for each cold value its column and its target's place in a tile.
    """

    values: np.ndarray
    postings: np.ndarray
    size: int
    posting_size: int
    buckets: int
    depth: int


@summing
def _read_dense(
    rows: Rows, link: Link, i: int, out: np.ndarray, at: int, offsets: np.ndarray, source: int
) -> None:
    """Write dense row i from out[at] on, and its h to offsets[0]. `source` is 0 for a target."""
    if rows.coded:
        first, flip = i * (rows.width + 2), 0 if source else 0x80808080
        for k in range(rows.width):
            put_bits(out, at + k, get(rows.columns, first + k) ^ flip)
        put_bits(offsets, 0, get(rows.columns, first + rows.width + source))
        return
    norm = 0.0
    for k in range(rows.width):
        value = value_at(rows.single, rows.double, i * rows.width + k)
        put(out, at + k, _scaled(value, get(rows.centre, k), link.scale))
        rounded = np.float64(get(out, at + k))
        norm += rounded * rounded
    put(offsets, 0, link.norm_weight * norm + link.constant)


@inline
def _scaled(value: float, centre: float, scale: float) -> float:
    """Apart from its caller, whose leave to reorder would undo the gain of shifting first."""
    return (value - centre) * scale


@inner
def read_source(rows: Rows, link: Link, i: int, sources: Sources, j: int) -> None:
    """Make row i source j. A sparse one starts at sources.bounds[2j], and sets the next start."""
    if not rows.sparse:
        _read_dense(rows, link, i, sources.values, j * rows.width, sources.offsets[j:], np.int64(1))
        return
    first, last, to = rows.bounds[2 * i], rows.bounds[2 * i + 2], sources.bounds[2 * j]
    sources.bounds[2 * j + 1] = to + rows.bounds[2 * i + 1] - first
    sources.bounds[2 * j + 2] = to + last - first
    for k in range(last - first):
        put(sources.columns, to + k, get(rows.columns, first + k))
    if rows.coded:
        flags.write_source(last - first, sources.offsets, j)
        return
    norm = 0.0
    for k in range(last - first):
        put(sources.values, to + k, get(rows.double, first + k) * link.scale)
        rounded = np.float64(get(sources.values, to + k))
        norm += rounded * rounded
    sources.offsets[j] = link.norm_weight * norm + link.constant


@inner
def pack(
    rows: Rows, link: Link, index: np.ndarray, sheets: Sheets, slot: int, staging: np.ndarray
) -> None:
    """Put rows `index`, a sheet of them at most, in a slot. `staging` holds `lanes` rows."""
    sheet, square = sheets.values[slot * sheets.size :], lanes(staging)
    span, part, width = PANEL * square, PART * square, rows.width
    if rows.sparse or len(index) < span:
        for at in range(0, (len(index) + span - 1) // span * (width + 1) * span, span):
            store(sheet, at, full(sheet, 0, PANEL))
    if rows.sparse and rows.coded:
        for target in range(len(index)):
            bound = 2 * get(index, target)
            own = rows.columns[get(rows.bounds, bound) : get(rows.bounds, bound + 2)]
            flags.write_target(own, width, sheet, target)
        return
    if rows.sparse:
        _scatter(rows, link, index, sheet, sheets.postings[slot * sheets.posting_size :], sheets)
        return
    for first in range(0, len(index), square):
        count = min(square, len(index) - first)
        for lane in range(count):
            offsets = sheet[width * span + first + lane :]
            _read_dense(
                rows, link, index[first + lane], staging, lane * width, offsets, np.int64(0)
            )
        corner = first // part * part * width + first % part
        squared = width // square * square if count == square else 0
        for k in range(0, squared, square):
            transpose(staging, k, width, sheet, corner + k * part, part)
        for k in range(squared, width):
            for lane in range(count):
                put(sheet, corner + k * part + lane, get(staging, lane * width + k))


@inline
def _scatter(
    rows: Rows,
    link: Link,
    index: np.ndarray,
    sheet: np.ndarray,
    postings: np.ndarray,
    sheets: Sheets,
) -> None:
    span, buckets = PANEL * lanes(sheet), sheets.buckets
    size = (rows.width + 1) * span
    if buckets:  # A counting sort: each bucket's mark moves from its end down to its start.
        for bucket in range(buckets + 1):
            put(postings, bucket, 0)
        for i in index:
            for at in range(get(rows.bounds, 2 * i + 1), get(rows.bounds, 2 * i + 2)):
                bucket = bucket_of(get(rows.columns, at), buckets)
                put(postings, bucket, get(postings, bucket) + 1)
        for bucket in range(buckets):
            put(postings, bucket + 1, get(postings, bucket + 1) + get(postings, bucket))
    for target in range(len(index)):
        i, panel, lane, norm = get(index, target), target // span, target % span, 0.0
        cold = get(rows.bounds, 2 * i + 1)
        for at in range(get(rows.bounds, 2 * i), get(rows.bounds, 2 * i + 2)):
            column = get(rows.columns, at)
            to = panel * size + column * span + lane
            if at >= cold:
                bucket = bucket_of(column, buckets)
                place = get(postings, bucket) - 1
                put(postings, bucket, place)
                put(postings, buckets + 1 + 2 * place, column)
                put(postings, buckets + 2 + 2 * place, panel * STRIP * span + lane)
                to = sheets.depth * size + place
            put(sheet, to, get(rows.double, at) * link.scale)
            rounded = np.float64(get(sheet, to))
            norm += rounded * rounded
        put(sheet, (panel + 1) * size - span + lane, link.norm_weight * norm + link.constant)


@inline
def bucket_of(column: int, buckets: int) -> int:
    return (column * 0x9E3779B1 & 0xFFFFFFFF) * buckets >> 32
