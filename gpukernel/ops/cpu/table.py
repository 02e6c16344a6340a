"""Rows of data on the CPU. Dense rows are read where they lie, and shifted as they are read."""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from gpukernel.ops.base import Matrix, Table
from gpukernel.ops.cpu import flags, team
from gpukernel.ops.cpu.jit import entry, inner, summing
from gpukernel.ops.cpu.layout import Layout
from gpukernel.ops.cpu.team import claim
from gpukernel.ops.cpu.vector import get, put
from gpukernel.ops.link import EXP2, Link


class Rows(NamedTuple):
    """A table as compiled code sees it. One type for every layout means one compilation."""

    sparse: bool
    # Coded and dense: `columns` has each row's `width` words of codes, and its two offsets.
    # Coded and sparse: the rows are `flags`, every entry is hot, and `single` has their powers.
    coded: bool
    width: int
    single: np.ndarray  # Dense float32 values, row after row, or empty.
    double: np.ndarray  # Dense float64 values; or sparse ones, which are already shifted.
    centre: np.ndarray
    bounds: np.ndarray  # Row i has hot entries from bounds[2i], and cold from bounds[2i + 1].
    columns: np.ndarray  # A hot entry's place in a panel, or a cold entry's column.


def _frozen(array: np.ndarray) -> np.ndarray:
    """A flat, read-only view: Numba would compile again for each of the two kinds of array."""
    view = np.asarray(array).reshape(-1)
    view.flags.writeable = False
    return view


_NO_SINGLE, _NO_DOUBLE = _frozen(np.empty(0, np.float32)), _frozen(np.empty(0))


def _by_width(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = _frozen(np.ascontiguousarray(values))
    return (values, _NO_DOUBLE) if values.dtype == np.float32 else (_NO_SINGLE, values)


class CpuTable(Table):
    def __init__(self, X: Matrix, layout: Layout, threads: int) -> None:
        X = X.cpu().numpy() if isinstance(X, torch.Tensor) else X
        self.rows, self.columns = X.shape
        self.layout, self.cost, self.threads = layout, layout.cost, threads
        if layout.places is None:
            values = _by_width(X.toarray() if sp.issparse(X) else X)
            unused = np.empty(0, np.int64), np.empty(0, np.int32)
            self.data = Rows(False, False, layout.width, *values, layout.centre, *unused)
        else:
            self.data = self._compress(X, layout.places)

    def _compress(self, X: Matrix, places: np.ndarray) -> Rows:
        centre = self.layout.centre
        if sp.issparse(X):
            ends, indices = X.indptr.astype(np.int64), X.indices.astype(np.int32, copy=False)
            values = _by_width(X.data)
        else:
            values, ends = _by_width(X), np.zeros(self.rows + 1, np.int64)
            job = (self.threads, self.rows, 0.3 * X.size, *values, self.columns, ends)
            team.run(_find_nonzeros, *job, np.empty(0, np.int32))
            indices = np.empty(np.cumsum(ends, out=ends)[-1], np.int32)
            team.run(_find_nonzeros, *job, indices)
        size = ends[-1] + self.rows * len(centre) + 1
        bounds, columns = np.zeros(2 * self.rows + 1, np.int64), np.empty(size, np.int32)
        shifted, stride = np.empty(size), 0 if sp.issparse(X) else self.columns
        source = (*values, stride, ends, _frozen(np.ascontiguousarray(indices)))
        _shift(*source, places, centre, np.empty(len(centre)), bounds, columns, shifted)
        values = _NO_SINGLE, _frozen(shifted)
        return Rows(True, False, self.layout.width, *values, centre, bounds, columns)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The entries stored for each sparse row."""
        return self.data.bounds[2::2] - self.data.bounds[:-1:2]

    @cached_property
    def cold_lengths(self) -> np.ndarray | None:
        lengths = self.data.bounds[2::2] - self.data.bounds[1::2]
        return lengths if lengths.any() else None

    def like(self, X: Matrix) -> "CpuTable":
        return CpuTable(X, self.layout, self.threads)

    def coded(self, link: Link, *, exact: bool, budget_bytes: int) -> "CpuTable | None":
        if self.layout.flag and exact and link.stationary and link.function == EXP2:
            return self._as_flags(link)
        code, words = self.layout.code, -(-self.columns // 4)
        if code is None or (exact and code.slack < 0) or 4 * words * self.rows > budget_bytes:
            return None
        table, codes = copy(self), np.empty((self.rows, words + 2), np.int32)
        table.inexact, table.cost = np.empty(self.rows, bool), words + 4
        # Twice a dot product of codes, with both rows' offsets, is -|x - z|^2 or 2 x . z in steps.
        steps = np.rint(code.origin / code.step * (not link.stationary))
        job = (self.data, code.origin, code.step, code.slack, link.stationary, steps)
        outputs = codes.view(np.int8), codes, table.inexact
        team.run(_encode, self.threads, self.rows, self._read_cost(self.rows), *job, *outputs)
        table.data = self.data._replace(coded=True, width=words, columns=codes.reshape(-1))
        return table

    def _as_flags(self, link: Link) -> "CpuTable":
        layout, table, columns = self.layout, copy(self), np.empty_like(self.data.columns)
        table.inexact, table.cold_lengths = np.empty(self.rows, bool), None
        table.cost = layout.cost / 4
        places = layout.width - 1 + np.cumsum(layout.places == 0)
        job = (self.data, layout.flag, places, columns, table.inexact)
        team.run(_list_flags, self.threads, self.rows, self._read_cost(self.rows), *job)
        powers, words = _frozen(flags.powers(link, layout.flag)), -(-self.columns // 4)
        table.data = self.data._replace(coded=True, width=words, single=powers, columns=columns)
        return table

    def _read_cost(self, rows: int) -> float:
        return rows * (5 + 0.3 * self.cost)

    def survey(self) -> tuple[np.ndarray, np.ndarray]:
        norms, keys = np.empty((2, self.rows))
        cost = self._read_cost(self.rows)
        team.run(_survey, self.threads, self.rows, cost, self.data, _PROJECTION, norms, keys)
        return norms, keys

    def equal(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        same = np.empty(len(first), bool)
        cost = 2 * self._read_cost(len(first))
        team.run(_compare, self.threads, len(first), cost, self.data, first, second, same)
        return same

    def combine(self, rows: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> np.ndarray:
        cold = self.columns if self.data.sparse and self.columns > self.layout.width else 0
        vectors = np.zeros((len(starts) - 1, self.layout.width + cold))
        job = (self.data, rows, np.ascontiguousarray(starts), weights, vectors)
        team.run(_combine, self.threads, len(vectors), self._read_cost(len(rows)), *job)
        return vectors

    def project(
        self, rows: np.ndarray, starts: np.ndarray, vectors: np.ndarray, out: np.ndarray
    ) -> None:
        job = (self.data, rows, np.ascontiguousarray(starts), vectors, out)
        team.run(_project, self.threads, len(rows), self._read_cost(len(rows)), *job)


_PERIOD = 1024
_PROJECTION = np.random.default_rng(0).uniform(1, 2, _PERIOD)


@inner
def segment_of(starts: np.ndarray, index: int) -> int:
    low, high = 0, len(starts) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if starts[middle] <= index else (low, middle)
    return low


@inner
def value_at(single: np.ndarray, double: np.ndarray, at: int) -> float:
    """An element of whichever array is in use. LLVM lifts the test out of the caller's loop."""
    return np.float64(get(single, at)) if len(single) else get(double, at)


@entry
def _find_nonzeros(
    tickets: np.ndarray,
    thread: int,
    single: np.ndarray,
    double: np.ndarray,
    width: int,
    ends: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Count each dense row's non-zeros into `ends`; or, given room in `indices`, list them."""
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            if len(indices):
                at, end, k = ends[i], ends[i + 1], 0
                while at < end:
                    put(indices, at, k)
                    at += value_at(single, double, i * width + k) != 0
                    k += 1
            else:
                count = 0
                for k in range(width):
                    count += value_at(single, double, i * width + k) != 0
                ends[i + 1] = count


@entry
def _shift(
    single: np.ndarray,
    double: np.ndarray,
    stride: int,
    ends: np.ndarray,
    indices: np.ndarray,
    places: np.ndarray,
    centre: np.ndarray,
    scratch: np.ndarray,
    bounds: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Subtract the centre from compressed rows, whose values lie in dense rows if `stride`."""
    at, centred = 0, len(centre)
    for i in range(len(ends) - 1):
        for k in range(centred):
            put(scratch, k, 0.0)
        cold = False
        for entry_ in range(ends[i], ends[i + 1]):
            column = get(indices, entry_)
            value = value_at(single, double, i * stride + column if stride else entry_)
            place = get(places, column) - 1
            cold |= place < 0
            if 0 <= place < centred:
                put(scratch, place, value)
            put(columns, at, place)
            put(values, at, value)
            at += (place >= centred) & (value != 0)
        for k in range(centred):
            put(columns, at, k)
            put(values, at, get(scratch, k) - get(centre, k))
            at += get(scratch, k) != get(centre, k)
        bounds[2 * i + 1] = at
        for entry_ in range(ends[i], ends[i + 1] if cold else 0):
            column = get(indices, entry_)
            value = value_at(single, double, i * stride + column if stride else entry_)
            put(columns, at, column)
            put(values, at, value)
            at += (get(places, column) == 0) & (value != 0)
        bounds[2 * i + 2] = at


@entry
def _encode(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    origin: np.ndarray,
    step: float,
    slack: float,
    stationary: bool,
    steps: np.ndarray,
    codes: np.ndarray,
    words: np.ndarray,
    inexact: np.ndarray,
) -> None:
    """`codes` and `words` are the same memory. `steps` is the origin, in steps."""
    scale, width = 1 / step, words.shape[1] - 2
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            words[i, width - 1], line = 0, codes[i]
            offset = total = misses = 0
            for k in range(rows.width):
                value = value_at(rows.single, rows.double, i * rows.width + k) - get(origin, k)
                nearest = np.rint(min(max(value * scale, -128.0), 127.0))
                misses += abs(value - nearest * step) > slack
                code, shift = int(np.int32(nearest)), int(np.int32(get(steps, k)))
                put(line, k, code)
                offset += -code * code if stationary else (2 * code + shift) * shift
                total += code
            # A target's codes are raised by 128 to be unsigned, which its sources take back.
            words[i, width], words[i, width + 1], inexact[i] = offset, offset - 256 * total, misses


@entry
def _list_flags(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    flag: float,
    places: np.ndarray,
    columns: np.ndarray,
    inexact: np.ndarray,
) -> None:
    """Give each cold entry its column's place. A column whose centre is `flag` holds -flag."""
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            begin, cold, end = rows.bounds[2 * i], rows.bounds[2 * i + 1], rows.bounds[2 * i + 2]
            other = end - begin > flags.MOST_FLAGS
            for at in range(begin, end):
                place = get(rows.columns, at) if at < cold else get(places, get(rows.columns, at))
                other |= get(rows.double, at) != (-flag if place < len(rows.centre) else flag)
                put(columns, at, place)
            inexact[i] = other


@summing
def _norm_and_key(rows: Rows, i: int, projection: np.ndarray) -> tuple[float, float]:
    norm = key = 0.0
    if rows.sparse:
        for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
            value = get(rows.double, at)
            norm += value * value
            key += value * get(projection, get(rows.columns, at) & (_PERIOD - 1))
    else:
        for first in range(0, rows.width, _PERIOD):
            for k in range(min(_PERIOD, rows.width - first)):
                value = value_at(rows.single, rows.double, i * rows.width + first + k)
                value -= get(rows.centre, first + k)
                norm += value * value
                key += value * get(projection, k)
            key *= 0.75
    return norm, key


@entry
def _survey(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    projection: np.ndarray,
    norms: np.ndarray,
    keys: np.ndarray,
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            norms[i], keys[i] = _norm_and_key(rows, i, projection)


@entry
def _compare(
    tickets: np.ndarray, thread: int, rows: Rows, one: np.ndarray, two: np.ndarray, same: np.ndarray
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for pair in range(first, last):
            i, j, length, equal = one[pair], two[pair], rows.width, True
            a, b = i * length, j * length
            if rows.sparse:
                a, b = rows.bounds[2 * i], rows.bounds[2 * j]
                length = rows.bounds[2 * i + 2] - a
                equal = rows.bounds[2 * j + 2] - b == length
                equal &= rows.bounds[2 * i + 1] - a == rows.bounds[2 * j + 1] - b
                for k in range(length if equal else 0):
                    equal &= get(rows.columns, a + k) == get(rows.columns, b + k)
            for k in range(length if equal else 0):
                left = value_at(rows.single, rows.double, a + k)
                equal &= left == value_at(rows.single, rows.double, b + k)
            same[pair] = equal


@entry
def _combine(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    index: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    vectors: np.ndarray,
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for segment in range(first, last):
            vector = vectors[segment]
            for j in range(starts[segment], starts[segment + 1]):
                i, weight = index[j], weights[j]
                if rows.sparse:
                    cold = rows.bounds[2 * i + 1]
                    for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
                        k = get(rows.columns, at) + (at >= cold) * rows.width
                        put(vector, k, get(vector, k) + weight * get(rows.double, at))
                else:
                    for k in range(rows.width):
                        value = value_at(rows.single, rows.double, i * rows.width + k)
                        put(vector, k, get(vector, k) + weight * (value - get(rows.centre, k)))


@summing
def _dot(rows: Rows, i: int, vector: np.ndarray) -> float:
    total = 0.0
    if rows.sparse:
        cold = rows.bounds[2 * i + 1]
        for at in range(rows.bounds[2 * i], rows.bounds[2 * i + 2]):
            k = get(rows.columns, at) + (at >= cold) * rows.width
            total += get(rows.double, at) * get(vector, k)
    else:
        for k in range(rows.width):
            value = value_at(rows.single, rows.double, i * rows.width + k)
            total += (value - get(rows.centre, k)) * get(vector, k)
    return total


@entry
def _project(
    tickets: np.ndarray,
    thread: int,
    rows: Rows,
    index: np.ndarray,
    starts: np.ndarray,
    vectors: np.ndarray,
    out: np.ndarray,
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        segment = segment_of(starts, first)
        for k in range(first, last):
            while k >= starts[segment + 1]:
                segment += 1
            out[k] += _dot(rows, index[k], vectors[segment])
