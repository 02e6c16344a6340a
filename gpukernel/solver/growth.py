"""An opening phase for dear entries: grow an active set whose Gram matrix is kept.

Rows are visited in random order, in doubling batches, and violators join the active set. A row
outside it remembers its slack and an *odometer*: the length that w and the bias have travelled.
By Cauchy-Schwarz its output has since moved by at most sqrt(K(x, x)) |dw| + |dbias|, so it is
looked at again only once that could have used up its slack. This needs a positive semi-definite
kernel, and one group of variables, whose gradient is given at zero. A start's support vectors
are the first active set.

A *screen*, a quicker matrix on rounded rows, may do the searching. It proves nothing: once it
finds no more violators, every row that it has judged is evaluated again with the real matrix.
"""

import math

import numpy as np

from gpukernel.gram import Gram
from gpukernel.ops import Array, Variables, one_segment
from gpukernel.solver.blocks import improve
from gpukernel.solver.monitor import Ledger

FIRST_ROWS = 256
BAND = 0.1  # Of the targets' half range: rows with less slack join, and early solves stop here.
FEW = 0.02  # Violators, as a share of the active set, below which it is solved to the goal.
BATCH = 0.2  # The share of all rows that is looked at again first.
IDLE = 0.25  # The share of the active set that may be idle before those rows are let go.
REACH = 0.05  # The share of the odometer by which a screen expects outputs to move.
FULL = 0.9  # The share of the kept matrix's rows at which support vectors have outgrown it.


class Growth:
    """One problem. Its bookkeeping is on the host; the kept matrix is on the device."""

    def __init__(
        self, gram: Gram, screen: Gram | None, variables: Variables, ledger: Ledger
    ) -> None:
        self.screen = screen
        self.gram, self.ops, self.variables, self.ledger = gram, gram.ops, variables, ledger
        host, size = self.ops.host, len(variables.b)
        self.b, self.g = host(variables.b), host(variables.g)
        self.target, self.epsilon = -self.g, variables.epsilon
        self.can_rise, self.can_fall = host(variables.high) > 0, host(variables.low) < 0
        self.norms = np.sqrt(host(gram.diagonal[variables.rows]).clip(0))
        self.capacity = min(size, gram.rows_within(0.7))  # Doubling briefly takes a quarter more.
        self.K: Array = self.ops.matrix(0, gram.precision)
        self.members = np.zeros(0, np.int64)
        self.bias = self.travel = self.drift = 0.0  # The odometers of w and of the bias.
        # When each row was last evaluated, as its allowance then; and its slack plus that.
        self.seen_at, self.lasts = np.zeros(size), np.full(size, -np.inf)
        self.fresh = np.zeros(size, bool)
        self.guessed = np.zeros(size, bool)  # Last evaluated by the screen.
        self.band = 0.0

    def run(self, goal: float) -> np.ndarray:
        """Solve as far as the kept matrix allows. Returns where the gradient is out of date.

        There it is left at the worst value that it could have, which proves the row idle if the
        problem was solved.
        """
        size = len(self.b)
        order = np.random.default_rng(0).permutation(size)
        half = min(FIRST_ROWS, self.capacity) // 2
        new = np.union1d(order[self.can_rise[order]][:half], order[self.can_fall[order]][:half])
        self.band = BAND * float(np.ptp(self.target[new])) / 2
        new = self.b.nonzero()[0] if self.b.any() else new
        unseen, tight = order[np.isin(order, new, invert=True, kind="table")], False
        try:
            while self.ledger.running()[0]:
                self._admit(new)
                self._optimise(0.9 * goal if tight else max(self.band, goal))
                if not self._make_room(tight):
                    break
                if len(unseen):
                    batch, unseen = np.split(unseen, [size - len(unseen)])
                    self._evaluate(batch)
                else:
                    violators = self._review(tight)
                    if tight and not violators:
                        break
                    loose, tight = not tight, violators < FEW * len(self.members)
                    if loose and tight:  # The early, long steps have left rounding behind.
                        self._refresh(0)
                new = self._entrants(0.0 if len(unseen) else self.band)
        finally:
            self.variables.b[:] = self.ops.array(self.b)
        return self._settle()

    def _allowance(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self.norms[rows] * self.travel + self.drift

    def _slack(self, rows: np.ndarray) -> np.ndarray:
        """How far variables at zero are from gaining by a move."""
        output = self.g[rows] + self.bias
        rising = np.where(self.can_rise[rows], output, np.inf)
        return np.minimum(rising, np.where(self.can_fall[rows], -output, np.inf)) + self.epsilon

    def _remember(self, rows: np.ndarray) -> np.ndarray:
        slack = self._slack(rows)
        self.seen_at[rows], self.fresh[rows] = self._allowance(rows), True
        self.lasts[rows] = self.seen_at[rows] + slack
        return slack

    def _rows(self, index: np.ndarray) -> Array:
        return self.variables.rows[self.ops.array(index)]

    def _admit(self, new: np.ndarray) -> None:
        old, size = len(self.members), len(self.members) + len(new)
        if size > len(self.K):
            # Sizes halve from the capacity down, so the old and the new matrix fit side by side.
            halvings = int(math.log2(self.capacity / max(size, min(self.capacity, 2048))))
            K = self.ops.matrix(-(-self.capacity >> halvings), self.gram.precision)
            K[:old, :old], self.K = self.K[:old, :old], K
        self.members = np.concatenate([self.members, new])
        self.lasts[new], self.fresh[new] = np.inf, False
        if len(new):
            self.gram.fill(self._rows(self.members), self._rows(new), self.K[:size, old:size])
            self.ops.mirror(self.K, old, size)
        if not old and self.b.any():
            self._refresh(0)
        if self.guessed[new].any():
            guesses, self.guessed[new] = self.g[new], False
            self._refresh(old)
            if np.median(abs(guesses - self.g[new])) > 2 * self.band:
                self.screen = None

    def _refresh(self, first: int) -> None:
        """Sum the gradients of the members from `first` on afresh, from the kept matrix."""
        size, rows = len(self.members), self.members[first:]
        sums = self.ops.weighted_rows(
            self.K[first:size, :size], self.ops.array(self.b[self.members])
        )
        self.g[rows] = self.ops.host(sums) - self.target[rows]

    def _optimise(self, goal: float) -> None:
        members, ops, size = self.members, self.ops, len(self.members)
        active = self.variables.take(ops.array(members), one_segment(size))
        b, g = self.b[members], self.g[members]
        active.b, active.g = ops.array(b.copy()), ops.array(g.copy())

        def ascend(block: Variables, goals: np.ndarray, limits: np.ndarray) -> np.ndarray:
            return ops.ascend([self.K[:size, :size]], block, goals, limits)

        for _ in range(64):  # A problem that crawls for longer is left to the block solver.
            steps = int(self.ledger.steps[0])
            improve(self.gram, active, np.array([goal]), self.ledger.running(), self.ledger, ascend)
            scan = ops.scan(active)
            rise, fall = float(scan.top_rise[0]), float(scan.top_fall[0])
            if rise + fall <= 1.1 * goal or self.ledger.steps[0] == steps:
                break
        self.b[members], self.g[members] = ops.host(active.b), ops.host(active.g)
        moved = self.b[members] - b
        if moved.any():
            self.travel += math.sqrt(max((moved * (self.g[members] - g)).sum(), 0.0))
            self.fresh[:] = False
        if math.isfinite(rise + fall):
            self.drift += abs((rise - fall) / 2 - self.bias)
            self.bias = (rise - fall) / 2

    def _make_room(self, tight: bool) -> bool:
        """Let idle rows go if they are many. Returns whether the rest leave room to go on."""
        size = len(self.members)
        crowded = self.capacity < len(self.b) and size > 0.95 * self.capacity
        if crowded or (size > 4 * FIRST_ROWS and not tight):
            idle = self.b[self.members] == 0
            idle &= self._slack(self.members) >= (0.0 if crowded else self.band)
            if crowded or idle.sum() > IDLE * size:
                self._remember(self.members[idle])
                self.fresh[self.members[idle]] = False
                self.ops.compact(self.K, self.ops.array((~idle).nonzero()[0]))
                self.members = self.members[~idle]
        return not crowded or len(self.members) <= FULL * self.capacity

    def _evaluate(self, batch: np.ndarray) -> int:
        """Bring rows' gradients up to date. Returns how many violate."""
        support = self.members[self.b[self.members] != 0]
        weights = self.ops.array(self.b[support])[None]
        sums = (self.screen or self.gram).product(self._rows(batch), self._rows(support), weights)
        self.guessed[batch] = self.screen is not None
        self.g[batch] = self.ops.host(sums[0]) - self.target[batch]
        return int((self._remember(batch) < 0).sum())

    def _review(self, tight: bool) -> int:
        """Evaluate doubtful rows, likeliest first. If `tight`, go on until one violates."""
        size = int(max(BATCH * len(self.b), len(self.members)))
        while True:
            allowance = self._allowance()
            if self.screen is None:
                doubtful = ((self.lasts < allowance) | self.guessed).nonzero()[0]
            else:
                reach = self.seen_at + REACH * (allowance - self.seen_at)
                doubtful = (self.lasts < reach).nonzero()[0]
            last = len(doubtful) <= 1.3 * size
            if not last:
                since = allowance[doubtful] - self.seen_at[doubtful]
                risk = (self.lasts[doubtful] - self.seen_at[doubtful]) / (
                    since + self.band + 1e-300
                )
                doubtful = np.sort(doubtful[np.argpartition(risk, size)[:size]])
            violators = self._evaluate(doubtful) if len(doubtful) else 0
            if self.screen is not None and tight and violators < FEW * len(self.members) / 4:
                self.screen = None  # What is left is within the screen's own error.
                return violators or self._review(tight)
            if violators or last or not tight or self.ledger.monitor.expired:
                return violators
            size *= 2

    def _entrants(self, band: float) -> np.ndarray:
        """The rows just evaluated that have less slack than `band`, or the worst of them."""
        fresh = self.fresh.nonzero()[0]
        slack = self._slack(fresh)
        fresh, slack = fresh[slack < band], slack[slack < band]
        room = self.capacity - len(self.members)
        return fresh if len(fresh) <= room else fresh[np.argsort(slack, kind="stable")[:room]]

    def _settle(self) -> np.ndarray:
        stale, self.lasts[self.guessed] = ~self.fresh | self.guessed, -np.inf
        stale[self.members] = False
        slack = np.maximum(self.lasts - self._allowance(), -1e100)[stale] - self.epsilon
        self.g[stale] = np.where(self.can_rise[stale], slack, -slack) - self.bias
        self.variables.g[:] = self.ops.array(self.g)
        return stale
