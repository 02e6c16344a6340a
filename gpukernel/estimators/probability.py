"""Class probabilities: a sigmoid on each pair's held-out values, then one coupling of the pairs.

The sigmoid is Platt's, fitted as in Lin, Lin and Weng (2007), and the coupling is the second
method of Wu, Lin and Weng (2004). Both are LIBSVM's choices.
"""

import numpy as np
from scipy.special import expit

from gpukernel.estimators.base import Fit
from gpukernel.estimators.pairs import class_pairs
from gpukernel.ops import sizes_of, starts_of
from gpukernel.solver import Program

LEAST_PROBABILITY = 1e-7


def held_out_values(
    fit: Fit, program: Program, b: np.ndarray, values: np.ndarray, tol: float, seed: int
) -> np.ndarray:
    """For each variable of a solved C-SVC program, its value from a model that has not seen it.

    Leaving out a row that is no support vector changes nothing, so it keeps its own value. The
    support vectors are cross-validated, among themselves and the rows next in line to replace them.
    """
    rng, margins = np.random.default_rng(seed), np.where(b != 0, -np.inf, program.target * values)
    pools = []
    for first, last in zip(program.starts[:-1], program.starts[1:], strict=True):
        sides = []
        for side in (1, -1):
            own = first + (program.target[first:last] == side).nonzero()[0]
            count = min(len(own), 3 * int(np.count_nonzero(b[own])) // 2 + 16)
            near = own[np.argpartition(margins[own], count - 1)[:count]]
            near = rng.permutation(np.sort(near))
            sides.append(near[np.argsort(b[near] == 0, kind="stable")])
        pools.append(np.concatenate(sides))
    # Five folds, unless they would cost more than the fit itself did twice over.
    pooled = sum(len(pool) ** 2 for pool in pools) / float((sizes_of(program.starts) ** 2).sum())
    folds = 5 if pooled < 0.15 or len(b) < 300 else 3
    index = np.concatenate([np.tile(pool, folds) for pool in pools])
    held = np.concatenate(
        [(np.arange(len(pool)) % folds == np.arange(folds)[:, None]).ravel() for pool in pools]
    )
    starts = starts_of(np.repeat([len(pool) for pool in pools], folds))
    low, high = program.low[index] * ~held, program.high[index] * ~held
    trials = Program(program.rows[index], program.target[index], low, high, starts)
    solution = fit.solve(trials, tol, outputs=True)
    if solution.outputs is None:
        return values
    values, wanted = values.copy(), held & (b[index] != 0)
    values[index[wanted]] = (solution.outputs + solution.bias.repeat(sizes_of(starts)))[wanted]
    return values


def fit_sigmoids(
    values: np.ndarray, positive: np.ndarray, weights: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each segment, A and B such that P(positive) = 1 / (1 + exp(A value + B))."""
    sizes = sizes_of(starts)

    def total(terms: np.ndarray) -> np.ndarray:
        return np.add.reduceat(weights * terms, starts[:-1])

    def loss(A: np.ndarray, B: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = A.repeat(sizes) * values + B.repeat(sizes)
        p = expit(-z)
        return total(wanted * z - np.minimum(z, 0) - np.log(np.maximum(p, 1 - p))), p

    ups, downs = total(positive), total(~positive)
    wanted = np.where(
        positive, ((ups + 1) / (ups + 2)).repeat(sizes), 1 / (downs + 2).repeat(sizes)
    )
    A, B = np.zeros(len(sizes)), np.log((downs + 1) / (ups + 1))
    best, p = loss(A, B)
    for _ in range(100):
        slope, bend = wanted - p, p * (1 - p)
        dA, dB = total(slope * values), total(slope)
        AA, AB, BB = total(bend * values**2) + 1e-12, total(bend * values), total(bend) + 1e-12
        determinant = np.maximum(AA * BB - AB * AB, 1e-12 * AA * BB)
        stepA, stepB = (AB * dB - BB * dA) / determinant, (AB * dA - AA * dB) / determinant
        promise = dA * stepA + dB * stepB
        length = 1.0 * (promise < -1e-7 * best)
        if not length.any():
            break
        for _ in range(40):
            new, p = loss(A + length * stepA, B + length * stepB)
            failed = new > best + 1e-4 * length * promise
            if not failed.any():
                break
            length[failed] /= 2
        A, B, best = A + length * stepA, B + length * stepB, new
    return A, B


def couple(values: np.ndarray, A: np.ndarray, B: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Probabilities of shape (rows, classes), from values of shape (pairs, rows).

    A class that is not `present` gets 0.
    """
    first, second = class_pairs(len(present))
    used, count = present[first] & present[second], int(present.sum())
    wins = expit(-(A[used] * values[used].T + B[used]))
    wins = wins.clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    out = np.zeros((len(wins), len(present)))
    if count == 2:
        out[:, present] = np.hstack([wins, 1 - wins])
        return out
    first, second = class_pairs(count)
    r = np.zeros((len(wins), count, count))
    r[:, first, second], r[:, second, first] = wins, 1 - wins
    # p minimises p'Qp with sum(p) = 1. Adding 1 to Q keeps that minimiser, and makes Q regular.
    Q = 1 - r * r.transpose(0, 2, 1)
    Q[:, np.arange(count), np.arange(count)] += (r * r).sum(axis=1)
    p = np.linalg.solve(Q, np.ones((len(wins), count, 1)))[:, :, 0].clip(1e-300)
    out[:, present] = p / p.sum(axis=1, keepdims=True)
    return out
