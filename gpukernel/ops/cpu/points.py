"""Kernel entries on the CPU: sizes the buffers, and hands the tasks to a team."""

from dataclasses import dataclass

import numpy as np

from gpukernel.ops.base import Points, Precision, Variables, one_segment, sizes_of, starts_of
from gpukernel.ops.cpu import blocks, products, team
from gpukernel.ops.cpu.products import Targets
from gpukernel.ops.cpu.table import CpuTable
from gpukernel.ops.cpu.tiles import PANEL, STRIP, Panels, Sources
from gpukernel.ops.cpu.vector import REGISTER_BYTES, aligned
from gpukernel.ops.link import Link

# Panels that outgrow the shared cache are no quicker to read back than to pack again.
KEEP_BYTES = 16 * 2**20
DEAR_COLUMNS = 48  # From here on, one dense row at a time is limited by reading the panels.


@dataclass
class PackedTargets:
    table: CpuTable
    targets: Targets
    cold_entries: int  # The most in one panel.
    panels: Panels | None  # Kept ones, once they are packed.


class CpuPoints(Points):
    def __init__(self, table: CpuTable, link: Link, precision: Precision, threads: int) -> None:
        self.table, self.link, self.dtype, self.threads = table, link, precision, threads
        self.itemsize = np.dtype(precision).itemsize
        self.lanes = REGISTER_BYTES // self.itemsize
        self.span = PANEL * self.lanes
        self.entry_cost = (table.cost + 12) * 0.25 / self.lanes
        self.cache = np.empty(0, precision)

    def _cold_entries(self, rows: np.ndarray, starts: np.ndarray) -> int:
        """The most cold entries in any run of a panel's length."""
        if not self.table.data.sparse or self.table.cold_lengths is None or not len(rows):
            return 0
        totals = starts_of(self.table.cold_lengths[rows])
        span = min(self.span, len(rows))
        return int((totals[span:] - totals[:-span]).max())

    def _panel_sizes(self, cold: int) -> tuple[int, int, int]:
        """The last three fields of `Panels`. Half-empty buckets keep the chains short."""
        size = (self.table.layout.width + 1) * self.span + -(-cold // self.lanes) * self.lanes
        return size, 5 * cold, 2 * cold

    def _panel_bytes(self, cold: int) -> int:
        size, chain_size, _ = self._panel_sizes(cold)
        return size * self.itemsize + 4 * chain_size

    def _panels(self, slots: int, cold: int) -> Panels:
        size, chain_size, buckets = self._panel_sizes(cold)
        values, chains = aligned(slots * size, self.dtype), np.empty(slots * chain_size, np.int32)
        return Panels(values, chains, size, chain_size, buckets)

    def _scratch(self, threads: int) -> np.ndarray:
        staging = 0 if self.table.data.sparse else self.lanes * self.table.layout.width
        return aligned(threads * (STRIP * self.span + staging), self.dtype).reshape(threads, -1)

    def _empty_sources(self, count: int, entries: int) -> Sources:
        sparse = self.table.data.sparse
        values = np.empty(entries if sparse else count * self.table.layout.width, self.dtype)
        bounds = np.zeros(2 * count + 1 if sparse else 0, np.int64)
        return Sources(values, np.empty(count, self.dtype), bounds, np.empty(entries, np.int32))

    def targets(self, rows: np.ndarray, starts: np.ndarray, keep_bytes: int) -> PackedTargets:
        panel_starts = starts_of((sizes_of(starts) + (self.span - 1)) // self.span)
        cold = self._cold_entries(rows, starts)
        kept = int(panel_starts[-1]) * self._panel_bytes(cold) <= min(keep_bytes, KEEP_BYTES)
        targets = Targets(rows, np.ascontiguousarray(starts), panel_starts, kept)
        return PackedTargets(self.table, targets, cold, None)

    def sources(self, rows: np.ndarray) -> Sources:
        sparse = self.table.data.sparse
        sources = self._empty_sources(len(rows), self.table.lengths[rows].sum() if sparse else 0)
        # Each sparse source starts where the last one ends, so one thread gathers them.
        threads, cost = 1 if sparse else self.threads, len(rows) * (10 + 0.3 * self.table.cost)
        job = (self.table.data, self.link, rows, sources)
        team.run(products.gather, threads, len(rows), cost, *job)
        return sources

    def multiply(
        self,
        targets: PackedTargets,
        sources: Sources,
        starts: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
    ) -> None:
        unused = np.empty(0, self.dtype)
        self._sweep(targets, sources, starts, weights.astype(self.dtype, order="C"), out, unused, 0)

    def fill(self, targets: PackedTargets, sources: Sources, out: np.ndarray) -> None:
        if out.size:
            unused = np.empty((0, 0), self.dtype), np.empty((0, 0))
            self._sweep(targets, sources, one_segment(len(out)), *unused, *blocks.flat(out))

    def _sweep(
        self,
        packed: PackedTargets,
        sources: Sources,
        starts: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        matrix: np.ndarray,
        stride: int,
    ) -> None:
        targets, ready = packed.targets, packed.panels is not None
        count = int(targets.panel_starts[-1])
        # Packing a panel costs about as much as one strip of entries.
        strips = int(sizes_of(targets.panel_starts) @ sizes_of(starts)) + count * (
            4 if ready else STRIP
        )
        cost = strips * self.span * (self.entry_cost + 0.02 * len(weights))
        threads = team.team_size(self.threads, count, cost)
        panels = packed.panels or self._panels(
            count if targets.kept else threads, packed.cold_entries
        )
        sums = aligned(threads * len(weights) * self.span, np.float64).reshape(threads, -1)
        inputs = (packed.table.data, self.link, targets, panels, ready, sources)
        outputs = (out, matrix, stride, self._scratch(threads), sums)
        starts = np.ascontiguousarray(starts)
        team.run(products.sweep, threads, count, cost, *inputs, starts, weights, *outputs)
        if targets.kept:
            packed.panels = panels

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
        size, cold = int(sizes[0]), self._cold_entries(variables.rows, batch.starts)
        area, slots = size * blocks.padded(size, self.dtype), -(-size // self.span)
        fitting = budget_bytes // (area * self.itemsize + slots * self._panel_bytes(cold))
        cost = float(sizes @ sizes) * (self.entry_cost + 0.3)
        threads = team.team_size(min(self.threads, fitting), len(sizes), cost)
        if len(self.cache) < threads * area:
            self.cache = np.empty(0, self.dtype)  # Free the old one first.
            self.cache = aligned(threads * area, self.dtype)

        sparse, count = self.table.data.sparse, threads * (blocks.AHEAD + 1)
        longest = int(self.table.lengths[variables.rows].max()) if sparse else 0
        sources = self._empty_sources(count, count * longest)
        sources.bounds[::2] = np.arange(count + 1 if sparse else 0) * longest
        ahead = blocks.AHEAD if not sparse and self.table.cost >= DEAR_COLUMNS else 1
        team.run(
            blocks.ascend_lazily,
            threads,
            len(sizes),
            cost,
            self.table.data,
            self.link,
            variables.rows,
            batch,
            blocks.workspace(threads, size, self.dtype),
            self._panels(threads * slots, cold),
            slots,
            sources,
            ahead,
            self._scratch(threads),
            self.cache[: threads * area].reshape(threads, area),
        )
        return batch.steps
