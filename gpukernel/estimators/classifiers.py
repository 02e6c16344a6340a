"""The two formulations of classification."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from gpukernel.estimators.base import C_RANGE, HARD_MARGIN, SHARE, Fit
from gpukernel.estimators.pairs import PairBatch
from gpukernel.estimators.voting import PairSolution, VotingMachine
from gpukernel.ops import sizes_of
from gpukernel.solver import feasible


class SVC(VotingMachine):
    """An exact C-support vector classifier, a drop-in for `sklearn.svm.SVC`.

    Several classes are fitted one against one. The Gram matrix is never stored.

    Parameters
    ----------
    C : float, default=1.0
        The cost of a unit of margin violation.
    kernel : str, Kernel or callable, default="rbf"
        "linear", "poly", "rbf", "sigmoid", "precomputed", an object from `gpukernel.kernels`, or
        a function `f(X, Z)`, which is called on tiles in the container that `fit` got.
    degree, gamma, coef0
        The parameters of a named kernel. `gamma="scale"` is 1 / (n_features * X.var()), and
        "auto" is 1 / n_features.
    shrinking : bool, default=True
        Accepted for scikit-learn's sake. The solver always shrinks, and the answer is the same.
    probability : bool, default=False
        Also fit `predict_proba`. It changes neither `predict` nor `decision_function`.
    tol : float, default=1e-3
        The KKT gap to reach. It holds in float64, whatever the input's type.
    cache_size : float, optional
        The memory budget in MB, for all but the data, the model and O(n) vectors. The default is
        1,024 on the CPU, and a share of the free memory on CUDA.
    class_weight : dict or "balanced", optional
        Multiplies the weights of each class's rows.
    verbose : bool, default=False
        Show a progress bar on stderr.
    max_iter : int, default=-1
        Stop each pair of classes after this many pairwise steps; -1 is no limit.
    decision_function_shape : {"ovr", "ovo"}, default="ovr"
    break_ties : bool, default=True
        Settle tied votes by margin. With False, the first class wins, as in LIBSVM.
    random_state : int or RandomState, optional
        Draws the folds that calibrate probabilities. None is a fixed draw.
    max_time : float, optional
        Stop after about this many seconds.
    device : str or torch.device, optional
        The default is a tensor's own device; for other input, CUDA if the job is large enough.
    n_jobs : int, optional
        CPU threads. The default is `torch.get_num_threads()`.
    warm_start : bool, default=False
        Start from the last solution, after a change of parameters or rows added at the end.

    Attributes
    ----------
    classes_, class_weight_, support_, support_vectors_, n_support_, dual_coef_, intercept_, coef_
        As in scikit-learn, and on the host.
    fit_status_ : int
        1 if the fit stopped before `tol`, which also warns; otherwise 0.
    kkt_gap_ : float
        LIBSVM's stopping measure at this model, the worst over the pairs of classes.
    dual_objective_ : float
        The minimised dual objective, summed over the pairs of classes.
    gamma_ : float
        The value of `gamma` that was used.
    device_ : str
        Where the fit ran.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **VotingMachine._parameter_constraints,
        "C": [C_RANGE],
    }
    C: float

    def __init__(
        self,
        *,
        C: float = 1.0,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = True,
        random_state: Any = None,
        max_time: float | None = None,
        device: str | torch.device | None = None,
        n_jobs: int | None = None,
        warm_start: bool = False,
    ) -> None:
        self._keep(locals())

    @property
    def _bound(self) -> float:
        return HARD_MARGIN if np.inf == self.C else self.C

    def _solve(self, fit: Fit, batch: PairBatch, guess: np.ndarray | None) -> PairSolution:
        program = batch.program
        if guess is not None:
            program = replace(program, start=feasible(program, np.zeros(program.problems), guess))
        solution = fit.solve(program, self.tol, outputs=self.probability)
        fit.record(solution, self.tol)
        return PairSolution(solution, solution.bias, np.ones(program.problems))


class NuSVC(VotingMachine):
    """An exact nu-support vector classifier, a drop-in for `sklearn.svm.NuSVC`.

    At most a share `nu` of the rows violates the margin, and at least that share are support
    vectors. See `SVC` for the other parameters and the fitted attributes.
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **VotingMachine._parameter_constraints,
        "nu": [SHARE],
    }
    nu: float

    def __init__(
        self,
        *,
        nu: float = 0.5,
        kernel: Any = "rbf",
        degree: int = 3,
        gamma: float | str = "scale",
        coef0: float = 0.0,
        shrinking: bool = True,
        probability: bool = False,
        tol: float = 1e-3,
        cache_size: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        verbose: bool = False,
        max_iter: int = -1,
        decision_function_shape: str = "ovr",
        break_ties: bool = True,
        random_state: Any = None,
        max_time: float | None = None,
        device: str | torch.device | None = None,
        n_jobs: int | None = None,
        warm_start: bool = False,
    ) -> None:
        self._keep(locals())

    def _check_classes(self, totals: np.ndarray) -> None:
        largest = 2 * totals.min() / (totals.min() + totals.max()) * (1 + 1e-12)
        if self.nu > largest:
            digits = 3 - math.floor(math.log10(largest))
            raise ValueError(
                f"specified nu is infeasible: nu={self.nu}, but with classes this unequal it can "
                f"be at most {math.floor(largest * 10**digits) / 10**digits:g}."
            )

    def _solve(self, fit: Fit, batch: PairBatch, guess: np.ndarray | None) -> PairSolution:
        """Each class is a group. The margin is half the distance between their biases."""
        pairs, runs = batch.program, batch.runs
        program = replace(pairs, target=np.zeros(runs[-1]), starts=runs, groups=2)
        weights = np.add.reduceat(pairs.high - pairs.low, pairs.starts[:-1])
        totals = np.outer(self.nu * weights, [0.5, -0.5]).ravel()
        if guess is not None:
            sums = np.add.reduceat(np.abs(guess), pairs.starts[:-1])
            guess = guess * batch.spread(self.nu * weights / np.maximum(sums, 1e-300))
        program.start = feasible(program, totals, guess)

        # Gradients scale with the weights, so tiny weights need a smaller gap.
        wanted = tol = self.tol * min(1.0, (weights / sizes_of(pairs.starts)).min())
        finest = wanted * (1e-2 if sizes_of(pairs.starts).max() > 2000 else 1e-6)
        steps = np.zeros(program.problems, np.int64)
        while True:
            solution = fit.solve(program, tol, outputs=self.probability)
            steps += solution.steps
            up, down = solution.bias.reshape(-1, 2).T
            margins = (down - up) / 2
            if (
                margins > np.maximum(solution.gap, 1e-4 * tol)
            ).all() or not solution.gap.max() <= tol:
                break
            if tol <= 1.01 * finest:
                raise ValueError(
                    f"With nu={self.nu} the margin is zero: two classes overlap too much for this "
                    "kernel, so no model exists. Raise nu, or use SVC."
                )
            # The margin is no larger than its own error, so even its sign is in doubt.
            tol, program.start = tol / 100, solution.b
        solution.steps = steps
        fit.record(solution, wanted)
        return PairSolution(solution, (up + down) / 2, np.where(margins > 0, margins, 1.0))
