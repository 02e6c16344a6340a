"""Gram matrices whose entries the device computes in fused code."""

from copy import copy
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from gpukernel.gram.base import Gram
from gpukernel.ops import Array, Link, Matrix, Ops, Precision, Table, Variables, one_segment
from gpukernel.ops.link import POWER

# float32 serves while an entry keeps two digits, and its square neither overflows nor vanishes.
ROUGHEST_SINGLE = 1e5
SINGLE_RANGE = 1e-9, 1e9
FLATTEST_SINGLE = 1e-3  # Scaled rows shorter than this give entries that agree to many digits.


class Expansion(NamedTuple):
    sources: Any
    starts: np.ndarray
    weights: Array


class FusedGram(Gram):
    def __init__(
        self,
        ops: Ops,
        table: Table,
        link: Link,
        *,
        positive: bool,
        budget_bytes: int,
        precision: Precision = np.float64,
    ) -> None:
        self.ops, self.table, self.link, self.precision = ops, table, link, precision
        self.positive, self.budget_bytes = positive, budget_bytes
        self.size, self.cost, self.row_bytes = table.rows, table.cost, 8 * (table.cost + 4)
        self.constant_diagonal = link.stationary
        self.points = table.points(ops, link, precision)

    @cached_property
    def _survey(self) -> tuple[Array, Array]:
        return self.table.survey()

    @cached_property
    def lengths(self) -> Array:
        """|u|^2 of each shifted and scaled row."""
        with np.errstate(over="ignore", invalid="ignore"):  # `gram_of` refuses what overflows.
            return self._survey[0] * self.link.scale**2

    @cached_property
    def diagonal(self) -> Array:
        if self.link.stationary:
            return self.ops.zeros(self.size) + 1
        with np.errstate(over="ignore"):
            return self.link.finish(self.lengths + 2 * self.link.constant, self.ops.xp)

    @cached_property
    def roughness(self) -> Array:
        if self.link.function != POWER:
            return 1 + self.lengths
        with np.errstate(over="ignore"):
            return (self.lengths + 2 * abs(self.link.constant)) ** (self.link.degree / 2) + 1e-150

    @cached_property
    def roughest(self) -> float:
        """The largest term that enters an entry. Its rounding bounds the entry's error."""
        top = float(self.roughness.max())
        return top * top if self.link.function == POWER else top

    @cached_property
    def _allows_single(self) -> bool:
        if self.link.function == POWER:
            steep = float(self.lengths.mean()) > FLATTEST_SINGLE * abs(self.link.constant)
            return steep and SINGLE_RANGE[0] < self.roughest < SINGLE_RANGE[1]
        return self.roughest < ROUGHEST_SINGLE and float(self.lengths.mean()) > FLATTEST_SINGLE

    def at(self, precision: Precision) -> Self:
        if precision is self.precision or (precision is np.float32 and not self._allows_single):
            return self
        other = copy(self)
        other.precision, other.points = precision, self.table.points(self.ops, self.link, precision)
        return other

    def coded(self, *, exact: bool) -> Gram | None:
        if self.explicit or self.at(np.float32).precision is not np.float32:
            return None
        table = self.table.coded(self.link, exact=exact, budget_bytes=self.budget_bytes // 4)
        return None if table is None else CodedGram(self, table)

    def on(self, ops: Ops, budget_bytes: int) -> Self:
        other = super().on(ops, budget_bytes)
        other.points = self.table.points(ops, self.link, self.precision)
        return other

    def like(self, X: Matrix) -> Self:
        other = type(self)(
            self.ops,
            self.table.like(X),
            self.link,
            positive=self.positive,
            budget_bytes=self.budget_bytes,
            precision=self.precision,
        )
        other._allows_single = True  # The caller judges new rows one by one.
        return other

    def first_twins(self, labels: Array) -> Array:
        firsts = self.ops.first_equal(self._survey[1] + np.pi * labels)
        rows = self.ops.arange(self.size)
        twins, _ = self.ops.select(firsts != rows, one_segment(self.size))
        if len(twins):
            theirs = firsts[twins]
            same = self.table.equal(twins, theirs) & (labels[twins] == labels[theirs])
            firsts[twins] = self.ops.xp.where(same, theirs, twins)
        return firsts

    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> Any:
        return self.points.targets(rows, starts, self.budget_bytes // 8 if reuse else 0)

    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        return Expansion(self.points.sources(rows), starts, weights)

    def apply(self, view: Any, expansion: Any, out: Array) -> None:
        sources, starts, weights = expansion
        self.points.multiply(view, sources, starts, weights, out)

    def fill(self, rows: Array, columns: Array, out: Array) -> None:
        targets = self.points.targets(columns, one_segment(len(columns)), 0)
        step = self._piece_rows
        for first in range(0, len(rows), step):
            part = slice(first, first + step)
            self.points.fill(targets, self.points.sources(rows[part]), out[part])

    def ascend(self, variables: Variables, goals: np.ndarray, limits: np.ndarray) -> np.ndarray:
        diagonal = self.diagonal[variables.rows]
        return self.points.ascend(variables, diagonal, goals, limits, self.budget_bytes * 5 // 8)


class CodedGram(FusedGram):
    """As good as float32 between rows that are not `inexact`, and only a guide for the others."""

    def __init__(self, plain: FusedGram, table: Table) -> None:
        self.__dict__ = dict(vars(plain), roughness=plain.roughness, diagonal=plain.diagonal)
        self.plain, self.table, self.cost, self.inexact = plain, table, table.cost, table.inexact
        self.precision = np.float32
        self.points = self.ops.points(table, self.link, np.float32)

    def at(self, precision: Precision) -> Any:
        return self if precision is np.float32 else self.plain.at(precision)

    def coded(self, *, exact: bool) -> Gram | None:
        return None
