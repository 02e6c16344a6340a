"""Several block steps at once on one problem, for a device that a single block leaves idle.

The candidates are divided into *cells* around violators that lie far apart, and each cell gives a
block. All are solved from the same gradient, as in parallel block minimisation (Hsieh, Si and
Dhillon, 2017). There a line search then shortens the steps, which takes variables off their
bounds. Here a block is kept whole or dropped, by what it gains beside those already kept.
"""

from dataclasses import replace

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Array, Variables, one_segment, sizes_of
from gpukernel.solver.blocks import improve, longest_run
from gpukernel.solver.gradients import Receivers
from gpukernel.solver.monitor import Ledger

SURVIVING = 0.5  # The share of its own gain that a block must add to the others' to be kept.
SCORE_BYTES = 32  # What choosing holds for each variable and cell.
LONGEST_REST = 8  # In rounds, between tries where blocks keep clashing.


class Cells:
    """Takes twice as many blocks as were last kept, as far as the device and the budget go."""

    def __init__(self, gram: Gram, ledger: Ledger, block_rows: int) -> None:
        self.gram, self.ops, self.ledger, self.block_rows = gram, gram.ops, ledger, block_rows
        fitting = (gram.largest_block // block_rows) ** 2
        self.most = min(gram.ops.parallel_blocks, fitting) if len(ledger.steps) == 1 else 1
        self.wanted, self.rest, self.resting = self.most, 0, 0
        self.own = Ledger(ledger.monitor, self.most)  # Each block counts as a problem.

    def count(self, size: int) -> int:
        """How many blocks to try in this round, among `size` variables."""
        if self.resting or self.most < 2:
            self.resting = max(self.resting - 1, 0)
            return 1
        steps_left = self.ledger.monitor.max_steps - self.ledger.steps[0]
        allowed = steps_left // longest_run(self.block_rows)
        affordable = self.gram.budget_bytes // 4 // (SCORE_BYTES * size)
        return int(min(self.wanted, size // self.block_rows, allowed, affordable))

    def step(
        self,
        variables: Variables,
        receivers: Receivers,
        violators: Array,
        candidates: Array,
        count: int,
        goal: float,
    ) -> bool:
        """Improve up to `count` blocks, unless the mask of `candidates` is too small for two."""
        ops = self.ops
        members, starts = ops.select(candidates | violators, variables.starts)
        size = len(members)
        count = min(count, size // self.block_rows)
        if count < 2:
            self._adapt(0)
            return False
        scores = self._scores(variables, receivers, violators, members, count)
        marks, lines = ops.zeros(count * size, "bool"), np.arange(count + 1) * size
        ops.mark_largest(scores.reshape(-1), lines, self.block_rows, marks)
        places, starts = ops.select(marks, np.append(lines[:-1, None] + starts[:-1], lines[-1]))
        index = members[places % size]
        before = variables.take(index, starts)
        blocks = replace(before, b=ops.copy(before.b), g=ops.copy(before.g))

        ledger = self.own.of(0, count)
        ledger.steps[:] = 0
        improve(self.gram, blocks, np.full(count, goal), np.ones(count, bool), ledger)
        self.ledger.steps += ledger.steps.sum()
        kept = self._kept(before, blocks)
        self._adapt(int(kept.sum()))
        b = ops.xp.where(ops.spread(kept, blocks.problem_starts), blocks.b, before.b)
        variables.b[index] = b
        joined = replace(blocks, starts=one_segment(len(index)), groups=1)
        receivers.follow(joined, b - before.b, variables.g)
        return True

    def _adapt(self, kept: int) -> None:
        self.wanted = min(max(2 * kept, 2), self.most) if kept else self.wanted
        self.rest = 0 if kept > 1 else min(2 * self.rest or 1, LONGEST_REST)
        self.resting = self.rest

    def _scores(
        self,
        variables: Variables,
        receivers: Receivers,
        violators: Array,
        members: Array,
        count: int,
    ) -> Array:
        """(count, members): each one's nearness to its own cell's seed, and -inf to the others.

        All the violators go first to the first cell. That block alone then gains what a round must.
        """
        gram, ops = self.gram, self.ops
        pool = variables.rows[ops.select(violators, variables.starts)[0]]
        seeds = pool[ops.array(_far_apart(ops.host(gram.block(pool)), count))]
        nearness = ops.zeros((count, len(variables.b)))
        receivers.add(seeds, one_segment(count), ops.array(np.eye(count)), nearness)
        scores = nearness[:, members]
        if not gram.constant_diagonal:
            scores -= (gram.diagonal[seeds][:, None] + gram.diagonal[variables.rows[members]]) / 2
        scores[0] = ops.xp.where(violators[members], np.inf, scores[0])
        return ops.xp.where(scores.argmax(0) == ops.arange(count)[:, None], scores, -np.inf)

    def _kept(self, before: Variables, after: Variables) -> np.ndarray:
        """Which blocks to keep. They are judged in the order of their gains."""
        ops, count, change = self.ops, len(after.problem_starts) - 1, after.b - before.b
        moved, starts = ops.select(change != 0, after.problem_starts)
        owned = np.arange(count)[:, None] == np.arange(count).repeat(sizes_of(starts))
        lines, rows = ops.array(owned) * change[moved], after.rows[moved]
        slopes = before.g[moved][None]
        if after.epsilon:
            slopes = slopes + after.epsilon * (abs(after.b) - abs(before.b))[moved] / change[moved]
        products = ops.xp.concatenate([slopes, self.gram.product(rows, rows, lines)])
        terms = ops.host(ops.xp.einsum("ik,jk->ij", products, lines))
        crossed, kept = terms[1:], np.zeros(count, bool)
        gains = -terms[0] - crossed.diagonal() / 2
        for block in np.argsort(-gains):
            lost = crossed[block, kept].sum()
            kept[block] = not kept.any() or lost < (1 - SURVIVING) * gains[block]
        return kept


def _far_apart(K: np.ndarray, count: int) -> np.ndarray:
    """Rows of a Gram block, each the farthest from those before it (Gonzalez, 1985)."""
    distances = K.diagonal()[:, None] + K.diagonal() - 2 * K
    chosen, nearest = [0], distances[0]
    for _ in range(count - 1):
        chosen.append(int(nearest.argmax()))
        nearest = np.minimum(nearest, distances[chosen[-1]])
    return np.array(chosen)
