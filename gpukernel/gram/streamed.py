"""Rows that stay on the host or on disk, and pass through the device's own tables in pieces."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukernel.ops import (
    Array,
    Link,
    Matrix,
    Ops,
    Points,
    Precision,
    Table,
    Variables,
    starts_within,
)
from gpukernel.ops.feed import feed, resident
from gpukernel.ops.sample import sample_rows

Piece = tuple[slice, Table]


def table_of(ops: Ops, X: Matrix, *, centred: bool, budget_bytes: int) -> Table:
    """The device's own table where it can hold or read X, and else a streamed one."""
    held = resident(ops, X, budget_bytes)
    if held is not None:
        return ops.table(held, centred=centred, budget_bytes=budget_bytes)
    pattern = ops.table(np.array(sample_rows(X)), centred=centred, budget_bytes=budget_bytes)
    return StreamedTable(ops, X, pattern, budget_bytes)


class StreamedTable(Table):
    """Each piece is a table `like` the `pattern`, which fixes the centre and the layout."""

    def __init__(self, ops: Ops, X: Matrix, pattern: Table, budget_bytes: int) -> None:
        self.ops, self.X, self.pattern = ops, X, pattern
        (self.rows, self.columns), self.cost = X.shape, pattern.cost
        self.row_bytes = 8 * (self.columns + 4)
        self.step = max(64, min(budget_bytes // 32, ops.chunk_bytes // 4) // self.row_bytes)

    def like(self, X: Matrix) -> Table:
        return self.pattern.like(X)

    def points(self, ops: Ops, link: Link, precision: Precision) -> Points:
        return StreamedPoints(ops, self, link, precision)

    def _parts(self, count: int) -> list[slice]:
        return [slice(at, min(at + self.step, count)) for at in range(0, count, self.step)]

    def _tables(self, picks: Iterable[Any]) -> Iterator[Table]:
        return map(self.pattern.like, feed(self.ops, (self.X[pick] for pick in picks)))

    def take(self, rows: Array) -> Table:
        """A table of these rows alone, on the device."""
        return next(self._tables([self.ops.host(rows)]))

    def pieces(self, rows: Array) -> Iterator[Piece]:
        """Parts of `rows`, each with a table of its own."""
        index, parts = self.ops.host(rows), self._parts(len(rows))
        return zip(parts, self._tables(index[part] for part in parts), strict=True)

    def survey(self) -> tuple[Array, Array]:
        (norms, keys), parts = self.ops.zeros((2, self.rows)), self._parts(self.rows)
        for part, table in zip(parts, self._tables(parts), strict=True):
            norms[part], keys[part] = table.survey()
        return norms, keys

    def equal(self, first: Array, second: Array) -> Array:
        same = self.ops.zeros(len(first), "bool")
        for part in self._parts(len(first)):
            table = self.take(self.ops.xp.concatenate([first[part], second[part]]))
            same[part] = table.equal(*self.ops.arange(table.rows).reshape(2, -1))
        return same

    def combine(self, rows: Array, starts: np.ndarray, weights: Array) -> Array:
        nothing = self.ops.arange(0), np.zeros(len(starts), np.int64), weights[:0]
        vectors = self.pattern.combine(*nothing)
        for part, table in self.pieces(rows):
            low, high = starts.searchsorted([part.start, part.stop - 1], "right").tolist()
            cuts = starts_within(starts[low - 1 : high + 1], part)
            sums = table.combine(self.ops.arange(table.rows), cuts, weights[part])
            vectors[low - 1 : high] += sums
        return vectors

    def project(self, rows: Array, starts: np.ndarray, vectors: Array, out: Array) -> None:
        for part, table in self.pieces(rows):
            table.project(
                self.ops.arange(table.rows), starts_within(starts, part), vectors, out[part]
            )


class Targets(NamedTuple):
    """Rows that are read again for each product, unless their prepared pieces are `kept`."""

    points: "StreamedPoints"
    rows: Array
    starts: np.ndarray
    kept: list[tuple[slice, Any]] | None = None

    def pieces(self, keep_bytes: int = 0) -> Iterator[tuple[slice, Any]]:
        if self.kept is not None:
            yield from self.kept
            return
        own = self.points
        for part, table in own.table.pieces(self.rows):
            rows, share = own.ops.arange(table.rows), keep_bytes * table.rows // len(self.rows)
            yield part, own.on(table).targets(rows, starts_within(self.starts, part), share)


class StreamedPoints(Points):
    def __init__(self, ops: Ops, table: StreamedTable, link: Link, precision: Precision) -> None:
        self.ops, self.table, self.link, self.precision = ops, table, link, precision
        self.inner = self.on(table.pattern)

    def on(self, table: Table) -> Points:
        return table.points(self.ops, self.link, self.precision)

    def targets(self, rows: Array, starts: np.ndarray, keep_bytes: int) -> Targets:
        targets = Targets(self, rows, starts)
        spare = keep_bytes - len(rows) * self.table.row_bytes
        return targets if spare < 0 else targets._replace(kept=list(targets.pieces(spare)))

    def sources(self, rows: Array) -> Any:
        if not len(rows):
            return self.inner.sources(rows)
        return self.on(self.table.take(rows)).sources(self.ops.arange(len(rows)))

    def multiply(
        self, targets: Any, sources: Any, starts: np.ndarray, weights: Array, out: Array
    ) -> None:
        if not isinstance(targets, Targets):  # They are of a table `like` this one.
            return self.inner.multiply(targets, sources, starts, weights, out)
        for part, piece in targets.pieces():
            sums = self.ops.zeros((len(weights), part.stop - part.start))
            self.inner.multiply(piece, sources, starts, weights, sums)
            out[:, part] += sums

    def fill(self, targets: Any, sources: Any, out: Array) -> None:
        for part, piece in targets.pieces():
            self.inner.fill(piece, sources, out[:, part])

    def ascend(
        self,
        variables: Variables,
        diagonal: Array,
        goals: np.ndarray,
        limits: np.ndarray,
        budget_bytes: int,
    ) -> np.ndarray:
        """As many problems at a time as make one piece of rows."""
        starts, steps, first = variables.problem_starts, np.zeros(len(goals), np.int64), 0
        while first < len(goals):
            fitting = int(starts.searchsorted(starts[first] + self.table.step, "right")) - 1
            last = max(first + 1, fitting)
            batch, part = slice(first, last), variables.problems(first, last)
            if limits[batch].any() and len(part.rows):
                points = self.on(self.table.take(part.rows))
                steps[batch] = points.ascend(
                    replace(part, rows=self.ops.arange(len(part.rows))),
                    diagonal[int(starts[first]) : int(starts[last])],
                    goals[batch],
                    limits[batch],
                    budget_bytes,
                )
            first = last
        return steps
