"""A Gram matrix whose large products are divided among ranks by rows.

Every rank runs the same solver on the same numbers, so all ask for the same products in the same
order. Each computes its share of the rows and gathers the rest: 8 bytes a row, for a row's
hundreds of kernel entries. Blocks and small products are computed by all, and need no traffic.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np

from gpukernel.gram.base import Gram
from gpukernel.ops import Array, Ops, Precision, Variables, sizes_of, starts_within

# In multiply-adds, or their equivalent in time.
MESSAGE_COST = 2e7
VALUE_COST = 500  # Of sending one sum.
LINK_COST = 12  # Of an entry, beyond its dot product.
READ_ENTRIES = 16  # Reading a row costs as much as so many of its entries.


class Team(Protocol):
    rank: int
    size: int

    def gather(self, ops: Ops, length: int, compute: Callable[[Array], None]) -> Array:
        """(size, length): each rank's vector of zeros, after its `compute` has filled it."""


class View:
    """Some rows, prepared on first use: all of them, or this rank's share."""

    def __init__(self, gram: "ShardedGram", rows: Array, starts: np.ndarray, reuse: bool) -> None:
        self.gram, self.rows, self.starts, self.reuse = gram.local, rows, starts, reuse
        self.ends = np.arange(gram.team.size + 1) * len(rows) // gram.team.size
        self.first, self.last = self.ends[gram.team.rank : gram.team.rank + 2].tolist()

    @cached_property
    def whole(self) -> Any:
        return self.gram.view(self.rows, self.starts, reuse=self.reuse)

    @cached_property
    def share(self) -> Any:
        part = slice(self.first, self.last)
        return self.gram.view(self.rows[part], starts_within(self.starts, part), reuse=self.reuse)


class ShardedGram(Gram):
    def __init__(self, local: Gram, team: Team) -> None:
        self.local, self.team = local, team
        for name in Gram.__annotations__:
            setattr(self, name, getattr(local, name))

    def _over(self, local: Gram) -> Self:
        return self if local is self.local else type(self)(local, self.team)

    def matmul(
        self, view: View, rows: Array, starts: np.ndarray, weights: Array, out: Array
    ) -> None:
        outputs, count = out.shape
        entries = 0 if self.explicit else float(sizes_of(view.starts) @ sizes_of(starts))
        work = (entries + READ_ENTRIES * count) * (self.cost + LINK_COST)
        if count < self.team.size or work < MESSAGE_COST + VALUE_COST * outputs * count:
            return self.local.matmul(view.whole, rows, starts, weights, out)

        def compute(vector: Array) -> None:
            sums = vector[: outputs * (view.last - view.first)].reshape(outputs, -1)
            self.local.matmul(view.share, rows, starts, weights, sums)

        sizes = sizes_of(view.ends).tolist()
        vectors = self.team.gather(self.ops, outputs * max(sizes), compute)
        for vector, first, size in zip(vectors, view.ends.tolist(), sizes, strict=False):
            out[:, first : first + size] += vector[: outputs * size].reshape(outputs, size)

    def view(self, rows: Array, starts: np.ndarray, *, reuse: bool = False) -> View:
        return View(self, rows, starts, reuse)

    def expansion(self, rows: Array, starts: np.ndarray, weights: Array) -> Any:
        return rows, starts, weights

    def apply(self, view: View, expansion: Any, out: Array) -> None:
        rows, starts, weights = expansion
        self.matmul(view, rows, starts, weights, out)

    def like(self, X: Any) -> Self:
        raise NotImplementedError("Each rank predicts alone, with the local Gram matrix.")

    def at(self, precision: Precision) -> Self:
        return self._over(self.local.at(precision))

    def on(self, ops: Ops, budget_bytes: int) -> Self:
        return self._over(self.local.on(ops, budget_bytes))

    def coded(self, *, exact: bool) -> Gram | None:
        coded = self.local.coded(exact=exact)
        return coded and self._over(coded)

    @property
    def diagonal(self) -> Array:
        return self.local.diagonal

    @property
    def roughness(self) -> Array:
        return self.local.roughness

    def fill(self, rows: Array, columns: Array, out: Array) -> None:
        self.local.fill(rows, columns, out)

    def factor(self, rows: Array) -> Array:
        return self.local.factor(rows)

    def sweeps(self, variables: Variables, goal: float) -> Iterator[int]:
        return self.local.sweeps(variables, goal)

    def first_twins(self, labels: Array) -> Array:
        return self.local.first_twins(labels)

    def offsets(self, rows: Array, starts: np.ndarray, weights: Array) -> np.ndarray:
        return self.local.offsets(rows, starts, weights)

    def ascend(self, variables: Variables, goals: np.ndarray, limits: np.ndarray) -> np.ndarray:
        return self.local.ascend(variables, goals, limits)
