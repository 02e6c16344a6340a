"""Tasks that walk over tiles: they pack targets, gather sources, and sum or keep the entries."""

from typing import NamedTuple

import numpy as np

from gpukernel.ops.cpu.jit import entry, inner
from gpukernel.ops.cpu.table import Rows, segment_of
from gpukernel.ops.cpu.team import claim
from gpukernel.ops.cpu.tiles import PANEL, STRIP, Panels, Sources, entries, pack, read_source
from gpukernel.ops.cpu.vector import accumulate, fma, full, get, lanes, load, put, store
from gpukernel.ops.link import Link


class Targets(NamedTuple):
    """Segments of rows, cut into panels. Unless `kept`, each thread packs its own slot anew."""

    members: np.ndarray
    starts: np.ndarray
    panel_starts: np.ndarray
    kept: bool


@inner
def _locate(targets: Targets, panel: int, span: int) -> tuple[int, int, int]:
    """A panel's segment, and the range of targets in it."""
    segment = segment_of(targets.panel_starts, panel)
    first = targets.starts[segment] + (panel - targets.panel_starts[segment]) * span
    return segment, first, min(first + span, targets.starts[segment + 1])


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


@entry
def sweep(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    link: Link,
    targets: Targets,
    panels: Panels,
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
    """For each panel, add its weighted sums to `out` and, if `stride`, its entries to `matrix`.

    A thread's row of `scratch` holds a tile and the staging for `pack`; its row of `sums` holds a
    panel for each row of `weights`.
    """
    span, outputs = PANEL * lanes(scratch), len(weights)
    tile, staging, totals = scratch[thread], scratch[thread, STRIP * span :], sums[thread]
    while True:
        first_panel, last_panel = claim(tickets, thread)
        if first_panel == last_panel:
            return
        for panel in range(first_panel, last_panel):
            segment, first, last = _locate(targets, panel, span)
            begin, end = source_starts[segment], source_starts[segment + 1]
            slot = panel if targets.kept else thread
            if not packed and (targets.kept or begin < end):
                pack(rows, link, targets.members[first:last], panels, slot, staging)
            for k in range(outputs * span):
                put(totals, k, 0.0)
            for j in range(begin, end, STRIP):
                count = min(STRIP, end - j)
                entries(rows, link, panels, slot, sources, j, count, tile, tile, span)
                for output in range(outputs):
                    total, row = full(tile, 0, PANEL), weights[output]
                    for k in range(count):
                        total = fma(load(tile, k * span, PANEL), get(row, j + k), total)
                    accumulate(totals, output * span, total)
                for k in range(count if stride else 0):
                    to = (j + k) * stride + first
                    if last - first == span:
                        store(matrix, to, load(tile, k * span, PANEL))
                    else:
                        for lane in range(last - first):
                            put(matrix, to + lane, get(tile, k * span + lane))
            for output in range(outputs):
                line = out[output]
                for lane in range(last - first):
                    total_ = get(line, first + lane) + get(totals, output * span + lane)
                    put(line, first + lane, total_)
