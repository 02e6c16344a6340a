"""Single passes over the variables, and over a kept matrix."""

import numpy as np

from gpukernel.ops.cpu.ascent import rise_offset
from gpukernel.ops.cpu.jit import entry, inner, summing
from gpukernel.ops.cpu.team import claim
from gpukernel.ops.cpu.vector import get, lanes, largest, load, maximum, put, store, transpose


@summing
def _gains(
    b: np.ndarray,
    g: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    epsilon: float,
    rise: np.ndarray,
    fall: np.ndarray,
) -> tuple[int, float]:
    free, total = 0, 0.0
    for k in range(len(b)):
        value, floor, ceiling = get(b, k), get(low, k), get(high, k)
        gain = rise_offset(value, ceiling, epsilon, -np.inf) - get(g, k)
        put(rise, k, gain)
        put(fall, k, rise_offset(-value, -floor, epsilon, -np.inf) + get(g, k))
        inside = (value != 0) & (value > floor) & (value < ceiling)
        free += inside
        total += gain if inside else 0.0
    return free, total


@inner
def _top(values: np.ndarray) -> tuple[float, int]:
    """The largest value and its first index."""
    best, at, width = -np.inf, 0, 4 * lanes(values)
    whole = len(values) // width * width
    for k in range(0, whole, width):
        top = largest(load(values, k, 4))
        if top > best:
            best, at = top, k
    for k in range(whole, len(values)):
        if get(values, k) > best:
            best, at = get(values, k), k
    while at < len(values) - 1 and get(values, at) < best:
        at += 1
    return best, at


@entry
def scan(
    tickets: np.ndarray,
    thread: int,
    b: np.ndarray,
    g: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    epsilon: float,
    starts: np.ndarray,
    rise: np.ndarray,
    fall: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
) -> None:
    """Per segment: top_rise, top_fall, free_rise in `values`; riser, faller, free in `places`."""
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for s in range(first, last):
            a, z = starts[s], starts[s + 1]
            rises, falls = rise[a:z], fall[a:z]
            places[2, s], values[2, s] = _gains(
                b[a:z], g[a:], low[a:], high[a:], epsilon, rises, falls
            )
            values[0, s], riser = _top(rises)
            values[1, s], faller = _top(falls)
            places[0, s], places[1, s] = a + riser, a + faller


@inner
def _threshold(scores: np.ndarray, count: int, maxima: np.ndarray) -> float:
    """A score that about `count` reach, judged from the maxima of interleaved groups."""
    size, groups = len(scores), min(len(maxima), len(scores))
    for k in range(groups):
        put(maxima, k, get(scores, k))
    for first in range(groups, size, groups):
        length = min(groups, size - first)
        whole = length // lanes(scores) * lanes(scores)
        for k in range(0, whole, lanes(scores)):
            store(maxima, k, maximum(load(maxima, k, 1), load(scores, first + k, 1)))
        for k in range(whole, length):
            put(maxima, k, max(get(maxima, k), get(scores, first + k)))
    # The share of groups that hold one of the `count` largest, if these lie at random.
    rank = groups * (1 - (1 - count / size) ** (size / groups))
    # Each maximum that is still a candidate serves as the next pivot of a bisection.
    low, high = -np.inf, np.inf
    for candidate in range(groups):
        pivot = get(maxima, candidate * 7919 % groups)
        if low < pivot < high:
            reaching = 0
            for k in range(groups):
                reaching += get(maxima, k) >= pivot
            low, high = (pivot, high) if reaching >= rank else (low, pivot)
    return low


@entry
def mark_largest(
    scores: np.ndarray, starts: np.ndarray, count: int, marks: np.ndarray, maxima: np.ndarray
) -> None:
    for segment in range(len(starts) - 1):
        a, z = starts[segment], starts[segment + 1]
        bar = _threshold(scores[a:z], count, maxima) if z - a > count else -np.inf
        # Scores above the bar go first, so that ties at it cannot crowd them out.
        room = _mark(scores[a:z], np.nextafter(bar, np.inf), np.inf, count + count // 4, marks[a:])
        if bar > -np.inf:
            _mark(scores[a:z], bar, bar, room - count // 4, marks[a:])


@inner
def _mark(scores: np.ndarray, low: float, high: float, room: int, marks: np.ndarray) -> int:
    """Mark the first `room` scores from `low` to `high`, and return the room that is left."""
    width = 2 * lanes(scores)
    for first in range(0, len(scores), width):
        if room <= 0:
            break
        if first + width > len(scores) or largest(load(scores, first, 2)) >= low:
            for k in range(first, min(first + width, len(scores))):
                hit = (get(scores, k) >= low) & (get(scores, k) <= high) & (room > 0)
                put(marks, k, get(marks, k) | hit)
                room -= hit
    return room


@entry
def bar_unless(allowed: np.ndarray, scores: np.ndarray) -> None:
    for line in scores:
        for k in range(len(allowed)):
            put(line, k, get(line, k) if get(allowed, k) else -np.inf)


@entry
def first_equal(keys: np.ndarray, slots: np.ndarray, firsts: np.ndarray) -> None:
    """Open addressing on the keys' bits. `slots` is zeroed, and a power of two long."""
    mask = len(slots) - 1
    for k in range(len(keys)):
        key = get(keys, k)
        slot = ((key ^ (key >> 32)) * 0x2545F4914F6CDD1D >> 32) & mask
        while get(slots, slot) and get(keys, get(slots, slot) - 1) != key:
            slot = (slot + 1) & mask
        if not get(slots, slot):
            put(slots, slot, k + 1)
        put(firsts, k, get(slots, slot) - 1)


@summing
def _weighted_sum(values: np.ndarray, weights: np.ndarray) -> float:
    total = 0.0
    for k in range(len(weights)):
        total += get(values, k) * get(weights, k)
    return total


@entry
def weighted_rows(
    tickets: np.ndarray,
    thread: int,
    K: np.ndarray,
    stride: int,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for i in range(first, last):
            out[i] = _weighted_sum(K[i * stride :], weights)


@entry
def mirror(
    tickets: np.ndarray, thread: int, K: np.ndarray, stride: int, old: int, new: int
) -> None:
    """One task copies `lanes` of the first `old` rows, from column `old` to `new`."""
    square = lanes(K)
    while True:
        first, last = claim(tickets, thread)
        if first == last:
            return
        for j in range(old, new, square):
            for i in range(first * square, min(last * square, old), square):
                if i + square <= old and j + square <= new:
                    transpose(K, i * stride + j, stride, K, j * stride + i, stride)
                    continue
                for column in range(j, min(j + square, new)):
                    for row in range(i, min(i + square, old)):
                        put(K, column * stride + row, get(K, row * stride + column))


@entry
def compact(K: np.ndarray, stride: int, keep: np.ndarray) -> None:
    for i in range(len(keep)):
        source, target = keep[i] * stride, i * stride
        for j in range(len(keep)):
            put(K, target + j, get(K, source + get(keep, j)))
