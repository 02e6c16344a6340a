"""Newton steps on the free variables, for problems on which pairwise steps crawl.

A pair moves along one edge of an ill-conditioned valley. A Newton step goes down the valley
until a variable meets its bound; that variable is then held, and the step is taken again.
"""

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

REFRESH = 32  # Held variables between factorisations; in between, the inverse is only updated.


def cost(free: int) -> float:
    """The price of `polish`, in variables visited by pairwise steps."""
    return 2e5 + free**3 / 4


def polish(
    K: np.ndarray,
    b: np.ndarray,
    g: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    group: np.ndarray,
    noise: float,
) -> np.ndarray:
    """A point no worse than b, within the bounds and with the same sum in each group.

    The objective has gradient g at b and Hessian K, whose entries have relative error `noise`.
    """
    ridge = 4 * noise * np.abs(K.diagonal()).max() * np.sqrt(len(b))
    members = (group == np.unique(group)[:, None]).astype(float)
    means = members / members.sum(axis=1, keepdims=True)
    # Removing what the sums make irrelevant leaves the curvature that is left in full digits.
    K = (K + K.T) / 2
    K -= members.T @ (means @ K)
    K -= (K @ means.T) @ members
    ridge = max(ridge, 1e-10 * np.abs(K.diagonal()).max(), 1e-290)
    b, g, free = b.copy(), g - members.T @ (means @ g), np.arange(len(b))
    for _ in range(max(4, 2**24 // len(b) ** 3 * 4 + 1)):
        try:
            inverse = _inverse(K[np.ix_(free, free)], ridge, members[:, free])
        except LinAlgError:  # The kernel is indefinite here.
            break
        loose = np.ones(len(free), bool)
        for _ in range(max(REFRESH, len(free) // 8)):
            direction = np.zeros(len(b))
            direction[free] = _balanced(-inverse @ g[free], members[:, free] * loose)
            held = _step(K, b, g, low, high, direction)
            if held < 0:
                return b
            k = np.searchsorted(free, held)
            loose[k] = False
            if inverse[k, k] <= 0:
                break
            inverse -= np.outer(inverse[k], inverse[k] / inverse[k, k])
        free = free[loose]
        if len(free) < 2:
            break
    return b


def _inverse(K: np.ndarray, ridge: float, members: np.ndarray) -> np.ndarray:
    """The inverse of K + ridge I on the directions that keep each group's sum."""
    members, identity = members[members.any(axis=1)], np.eye(len(K))
    scale = max(K.diagonal().max(), ridge)
    # Curvature across the constraints changes nothing along them, and makes K regular.
    regular = (K + ridge * identity) / scale + members.T @ members / len(K)
    inverse = cho_solve(cho_factor(regular, check_finite=False), identity, check_finite=False)
    for member in members:
        column = inverse @ member
        inverse -= np.outer(column, column / (member @ column))
    return inverse


def _balanced(direction: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The direction without what rounding has put on held variables, or into a group's sum."""
    means = members @ direction / np.maximum(members.sum(axis=1), 1)
    return (direction - means @ members) * members.sum(axis=0)


def _step(
    K: np.ndarray, b: np.ndarray, g: np.ndarray, low: np.ndarray, high: np.ndarray, d: np.ndarray
) -> int:
    """Move b and g to the minimum along d. Returns the variable that stopped it, or -1."""
    length = np.abs(d).max()
    if not 0 < length < np.inf or not g @ (d := d / length) < 0:
        return -1
    bound, bend = np.where(d > 0, high, low), K @ d
    with np.errstate(over="ignore"):
        room = np.divide(bound - b, d, out=np.full(len(b), np.inf), where=d != 0)
    first, slope, curvature = int(room.argmin()), -g @ d, d @ bend
    stopped = curvature * room[first] <= slope
    step = room[first] if stopped else slope / curvature
    np.clip(b + step * d, low, high, out=b)
    g += step * bend
    if stopped:
        b[first] = bound[first]
    return first if stopped else -1
