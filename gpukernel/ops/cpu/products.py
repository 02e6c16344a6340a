"""Tasks that walk over tiles: they pack targets, gather sources, and sum or keep the entries."""

from typing import NamedTuple

import numpy as np

from gpukernel.ops.cpu.jit import entry, inner
from gpukernel.ops.cpu.panels import PANEL, STRIP, Sheets, Sources, pack, read_source
from gpukernel.ops.cpu.table import Rows, segment_of
from gpukernel.ops.cpu.team import claim
from gpukernel.ops.cpu.tiles import cold_dots, entries, gaussian_sums, is_narrow
from gpukernel.ops.cpu.vector import accumulate, fma, full, get, lanes, load, put
from gpukernel.ops.link import EXP2, Link


class Targets(NamedTuple):
    """Segments of rows, cut into sheets. Unless `kept`, each thread packs its own slot anew."""

    members: np.ndarray
    starts: np.ndarray
    sheet_starts: np.ndarray
    kept: bool


@entry
def gather(
    tickets: np.ndarray, thread: int, rows: Rows, link: Link, index: np.ndarray, sources: Sources
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for j in range(first, last):
            read_source(rows, link, index[j], sources, j)


@inner
def sheet_entries(
    rows: Rows,
    link: Link,
    sheets: Sheets,
    slot: int,
    size: int,
    sources: Sources,
    begin: int,
    end: int,
    tiles: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
    stride: int,
    exact: bool,
) -> None:
    """The entries of sources `begin` to `end` - 1 and a sheet of `size` targets.

    With a `stride` they go to out[(source - begin) * stride + target], in whole panels unless
    `exact`. Without, each row of `weights` adds its sums to a sheet's length of `sums`.
    """
    span, outputs, cold = PANEL * lanes(tiles), len(weights), sheets.buckets > 0
    if link.function == EXP2 and outputs == 1 and is_narrow(rows, cold):  # A sheet is one panel.
        values = sheets.values[slot * sheets.size :]
        gaussian_sums(rows.sparse, rows.width, values, size, sources, begin, end, weights[0], sums)
        return
    panels = (size + span - 1) // span
    for j in range(begin, end, STRIP):
        count = min(STRIP, end - j)
        if cold:
            cold_dots(rows, sheets, slot, panels, sources, j, count, tiles)
        for p in range(panels):
            panel = sheets.values[slot * sheets.size + p * (rows.width + 1) * span :]
            tile, own = tiles[p * STRIP * span :], sums[p * span :]
            to, step = out[(j - begin) * stride + p * span :], stride
            staged = (exact and size < (p + 1) * span) if stride else outputs > 1
            if staged:
                to, step = tile, span
            line = weights[0] if outputs else tile
            job = panel, size - p * span, cold, sources, j, count, tile, line, own, to
            entries(rows, link, *job, step)
            for output in range(outputs if staged else 0):
                total, line = full(tile, 0, PANEL), weights[output]
                for k in range(count):
                    total = fma(load(tile, k * span, PANEL), get(line, j + k), total)
                accumulate(own, output * sheets.depth * span, total)
            for k in range(count if staged and stride else 0):
                at = (j - begin + k) * stride + p * span
                for lane in range(size - p * span):
                    put(out, at + lane, get(tile, k * span + lane))


@entry
def sweep(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    link: Link,
    targets: Targets,
    sheets: Sheets,
    packed: bool,
    sources: Sources,
    source_starts: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    matrix: np.ndarray,
    stride: int,
    scratch: np.ndarray,
    sums: np.ndarray,
) -> None:
    """For each sheet, add its weighted sums to `out` or, if `stride`, put its entries in `matrix`.

    A thread's row of `scratch` holds a sheet's tiles, then the staging for `pack`; its row of
    `sums` holds a sheet's length for each row of `weights`.
    """
    length = sheets.depth * PANEL * lanes(scratch)
    tiles, staging, totals = scratch[thread], scratch[thread, STRIP * length :], sums[thread]
    while True:
        first_sheet, last_sheet = claim(tickets, thread)
        if first_sheet == last_sheet:
            return
        for sheet in range(first_sheet, last_sheet):
            segment = segment_of(targets.sheet_starts, sheet)
            first = targets.starts[segment] + (sheet - targets.sheet_starts[segment]) * length
            size = min(length, targets.starts[segment + 1] - first)
            begin, end = source_starts[segment], source_starts[segment + 1]
            slot = sheet if targets.kept else thread
            if not packed and (targets.kept or begin < end):
                pack(rows, link, targets.members[first : first + size], sheets, slot, staging)
            if begin == end:
                continue
            for k in range(len(weights) * length):
                put(totals, k, 0.0)
            to = matrix[begin * stride + first :]
            sheet_entries(
                rows, link, sheets, slot, size, sources, begin, end, tiles, weights, totals, to,
                stride, np.bool_(True),
            )  # fmt: skip
            for output in range(len(weights)):
                line, own = out[output, first:], totals[output * length :]
                for k in range(size):
                    put(line, k, get(line, k) + get(own, k))
