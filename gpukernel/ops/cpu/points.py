"""Kernel entries on the CPU: sizes the buffers, and hands the tasks to a team."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpukernel.ops.base import Points, Precision, Variables, one_segment, sizes_of, starts_of
from gpukernel.ops.cpu import blocks, products, team
from gpukernel.ops.cpu.panels import PANEL, STRIP, Sheets, Sources
from gpukernel.ops.cpu.products import Targets
from gpukernel.ops.cpu.table import CpuTable
from gpukernel.ops.cpu.vector import REGISTER_BYTES, aligned
from gpukernel.ops.link import Link

SHEET_ROWS = 512, 4096  # Rows that share an index, and so the cost of looking up a cold column.
SHEET_BYTES = 2**21  # Of hot columns. A strip reads them all, so they should stay in a cache.
EAGER_ROWS = 1280  # A busy block up to this size has all its rows computed at once, by a team.
BUSY_STEPS = 0.25  # Per variable. A row costs about twice as much alone as among others.
DEAR_COLUMNS = 48  # From here on, one row at a time is limited by reading the panels.
OUTPUT_COST = 0.4  # Of weighing a register of entries for one more output.
POOLING_SOURCES = 32  # Setting up a pooled product costs as much as so many of its sources.


class Shape(NamedTuple):
    """The last four fields of `Sheets`, and what a slot takes."""

    size: int
    posting_size: int
    buckets: int
    depth: int
    bytes: int


@dataclass
class PackedTargets:
    table: CpuTable
    targets: Targets
    shape: Shape
    sheets: Sheets | None  # Kept ones, once they are packed.


class Gathered(NamedTuple):
    table: CpuTable
    rows: np.ndarray
    sources: Sources


class CpuPoints(Points):
    def __init__(self, table: CpuTable, link: Link, precision: Precision, crew: team.Crew) -> None:
        self.table, self.link, self.dtype, self.crew = table, link, precision, crew
        if table.data.coded and table.layout.code:
            # The link's argument is then scale * (the sum that `CpuTable.coded` names) + constant.
            scale = (link.scale * table.layout.code.step) ** 2 / 2
            self.link = link._replace(scale=scale, constant=2 * link.constant)
        self.itemsize = np.dtype(precision).itemsize
        self.lanes = REGISTER_BYTES // self.itemsize
        self.span = PANEL * self.lanes
        self.entry_cost = (table.cost + 12) * 0.25 / self.lanes
        self.cache = np.empty(0, precision)
        self.busy = False  # Whether the last block took so many steps that it used most rows.

    @property
    def threads(self) -> int:
        return self.crew.each

    def _shape(self, rows: np.ndarray, wanted: int) -> Shape:
        """How to cut these rows into sheets, each of about `wanted` rows if that helps."""
        hot = (self.table.data.width + 1) * self.span
        if not self.table.data.sparse or self.table.cold_lengths is None or not len(rows):
            return Shape(hot, 0, 0, 1, hot * self.itemsize)
        fitting = max(1, SHEET_BYTES // (hot * self.itemsize))
        depth = min(
            -(-min(max(wanted, SHEET_ROWS[0]), SHEET_ROWS[1], len(rows)) // self.span), fitting
        )
        totals, length = starts_of(self.table.cold_lengths[rows]), min(depth * self.span, len(rows))
        cold = int((totals[length:] - totals[:-length]).max()) + 1
        size = depth * hot + -(-cold // self.lanes) * self.lanes
        return Shape(size, 3 * cold + 1, cold, depth, size * self.itemsize + 12 * cold)

    def _slots(self, rows: int, shape: Shape) -> int:
        return -(-rows // (shape.depth * self.span))

    def _sheets(self, slots: int, shape: Shape) -> Sheets:
        values = aligned(slots * shape.size, self.dtype)
        postings = np.empty(slots * shape.posting_size, np.int32)
        return Sheets(values, postings, shape.size, shape.posting_size, shape.buckets, shape.depth)

    def _scratch(self, threads: int, shape: Shape) -> np.ndarray:
        staging = 0 if self.table.data.sparse else self.lanes * self.table.data.width
        size = STRIP * shape.depth * self.span + staging
        return aligned(threads * size, self.dtype).reshape(threads, size)

    def _empty_sources(self, count: int, entries: int) -> Sources:
        sparse = self.table.data.sparse
        values = np.empty(entries if sparse else count * self.table.data.width, self.dtype)
        bounds = np.zeros(2 * count + 1 if sparse else 0, np.int64)
        return Sources(values, np.empty(count, self.dtype), bounds, np.empty(entries, np.int32))

    def targets(self, rows: np.ndarray, starts: np.ndarray, keep_bytes: int) -> PackedTargets:
        shape = self._shape(rows, len(rows) // (4 * self.threads))
        length = shape.depth * self.span
        sheet_starts = starts_of((sizes_of(starts) + (length - 1)) // length)
        kept = int(sheet_starts[-1]) * shape.bytes <= keep_bytes
        targets = Targets(rows, np.ascontiguousarray(starts), sheet_starts, kept)
        return PackedTargets(self.table, targets, shape, None)

    def sources(self, rows: np.ndarray) -> Gathered:
        sparse = self.table.data.sparse
        sources = self._empty_sources(len(rows), self.table.lengths[rows].sum() if sparse else 0)
        # Each sparse source starts where the last one ends, so one thread gathers them.
        threads, cost = 1 if sparse else self.threads, len(rows) * (10 + 0.3 * self.table.cost)
        job = (self.table.data, self.link, rows, sources)
        team.run(products.gather, threads, len(rows), cost, *job)
        return Gathered(self.table, rows, sources)

    def multiply(
        self,
        targets: PackedTargets,
        sources: Gathered,
        starts: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
    ) -> None:
        alike = len(weights) == 1 and targets.table is sources.table is self.table
        if alike and self._multiply_pooled(
            targets.targets, sources.rows, starts, weights[0], out[0]
        ):
            return
        unused = np.empty(0, self.dtype)
        self._sweep(targets, sources, starts, weights.astype(self.dtype, order="C"), out, unused, 0)

    def _multiply_pooled(
        self,
        targets: Targets,
        rows: np.ndarray,
        starts: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
    ) -> bool:
        """Compute once the entries that segments share, as folds do, if that is quicker.

        Every row of the table then meets every source, with an output for each segment.
        """
        segments, size = len(starts) - 1, self.table.rows
        if segments < 2 or 2 * len(targets.members) < segments * size:
            return False
        apart = self.entry_cost * float(sizes_of(targets.starts) @ sizes_of(starts))
        each = size * (self.entry_cost + OUTPUT_COST * segments / self.lanes)
        if each * (sizes_of(starts).max() + POOLING_SOURCES) > apart:
            return False
        pool, places = np.unique(rows, return_inverse=True)
        if each * (len(pool) + POOLING_SOURCES) > apart:
            return False
        places += np.arange(segments).repeat(sizes_of(starts)) * len(pool)
        lines = np.bincount(places, weights, segments * len(pool)).reshape(segments, -1)
        sums, everyone = (
            np.zeros((segments, size)),
            self.targets(np.arange(size), one_segment(size), 0),
        )
        self.multiply(everyone, self.sources(pool), one_segment(len(pool)), lines, sums)
        for line, (first, last) in zip(sums, pairwise(targets.starts), strict=True):
            out[first:last] += line[targets.members[first:last]]
        return True

    def fill(self, targets: PackedTargets, sources: Gathered, out: np.ndarray) -> None:
        if out.size:
            unused = np.empty((0, 0), self.dtype), np.empty((0, 0))
            self._sweep(targets, sources, one_segment(len(out)), *unused, *blocks.flat(out))

    def _sweep(
        self,
        packed: PackedTargets,
        sources: Gathered,
        starts: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        matrix: np.ndarray,
        stride: int,
    ) -> None:
        targets, shape, ready = packed.targets, packed.shape, packed.sheets is not None
        count, length = int(targets.sheet_starts[-1]), shape.depth * self.span
        # Packing a sheet costs about as much as one strip of its entries.
        lines = int(sizes_of(targets.sheet_starts) @ sizes_of(starts))
        lines += count * (4 if ready else STRIP)
        cost = lines * length * (self.entry_cost + 0.02 * len(weights))
        threads = team.team_size(self.threads, count, cost)
        sheets = packed.sheets or self._sheets(count if targets.kept else threads, shape)
        sums = np.empty((threads, len(weights) * length + 16))
        inputs = (packed.table.data, self.link, targets, sheets, ready, sources.sources)
        outputs = (out, matrix, stride, self._scratch(threads, shape), sums)
        starts = np.ascontiguousarray(starts)
        team.run(products.sweep, threads, count, cost, *inputs, starts, weights, *outputs)
        if targets.kept:
            packed.sheets = sheets

    def ascend(
        self,
        variables: Variables,
        diagonal: np.ndarray,
        goals: np.ndarray,
        limits: np.ndarray,
        budget_bytes: int,
    ) -> np.ndarray:
        batch = blocks.batch_of(variables, diagonal, goals, limits)
        if not len(batch.order):
            return batch.steps
        sizes = sizes_of(batch.starts)[batch.order]
        size, shape = int(sizes[0]), self._shape(variables.rows, int(sizes[0]))
        area, slots = size * blocks.padded(size, self.dtype), self._slots(size, shape)
        fitting = budget_bytes // (area * self.itemsize + slots * shape.bytes)
        cost = float(sizes @ sizes) * (self.entry_cost + 0.3)
        threads = team.team_size(min(self.threads, fitting), len(sizes), cost)
        if len(self.cache) < threads * area:
            self.cache = np.empty(0, self.dtype)  # Free the old one first.
            self.cache = aligned(threads * area, self.dtype)
        if len(sizes) == 1 and self.busy and size <= EAGER_ROWS:
            self._ascend_eagerly(batch, variables.rows)
        else:
            cache = self.cache[: threads * area].reshape(threads, area)
            self._ascend_lazily(batch, variables.rows, size, shape, cache, cost)
        self.busy = batch.steps.sum() > BUSY_STEPS * size
        return batch.steps

    def _ascend_lazily(
        self,
        batch: blocks.Batch,
        index: np.ndarray,
        size: int,
        shape: Shape,
        cache: np.ndarray,
        cost: float,
    ) -> None:
        """`size` is the largest problem's, and `cache` has a row for each thread."""
        threads, slots = len(cache), self._slots(size, shape)
        sparse, count = self.table.data.sparse, threads * (blocks.AHEAD + 1)
        longest = int(self.table.lengths[index].max()) if sparse else 0
        sources = self._empty_sources(count, count * longest)
        sources.bounds[::2] = np.arange(count + 1 if sparse else 0) * longest
        ahead = blocks.AHEAD if self.table.cost >= DEAR_COLUMNS else 1
        team.run(
            blocks.ascend_lazily,
            threads,
            len(batch.order),
            cost,
            self.table.data,
            self.link,
            index,
            batch,
            blocks.workspace(threads, size, self.dtype),
            self._sheets(threads * slots, shape),
            slots,
            sources,
            ahead,
            self._scratch(threads, shape),
            cache,
        )

    def _ascend_eagerly(self, batch: blocks.Batch, index: np.ndarray) -> None:
        problem = batch.order[0]
        rows = index[batch.starts[problem] : batch.starts[problem + 1]]
        starts, stride = one_segment(len(rows)), blocks.padded(len(rows), self.dtype)
        self.cache[: len(rows) * stride].reshape(-1, stride)[:, len(rows) :] = 0
        unused = np.empty((0, 0), self.dtype), np.empty((0, 0))
        self._sweep(
            self.targets(rows, starts, 0), self.sources(rows), starts, *unused, self.cache, stride
        )
        blocks.ascend_one(
            self.cache, stride, batch, problem, blocks.workspace(1, len(rows), self.dtype)
        )
