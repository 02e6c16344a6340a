"""The estimators among other code: copies, pipelines, workers, and global state."""

import copy
import multiprocessing
import os
import pickle
import random
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from problems import KINDS, assert_same_bits, every_kind, make, problem, values
from sklearn import svm
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info

from gpukernel import SVC, kernels


@every_kind
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_pickles_copies_and_clones_give_the_same_bits(kind, kernel, device):
    X, y = problem(kind, 600, classes=3)
    model = make(kind, kernel=kernel, nu=0.8, device=device).fit(X, y)
    size, expected = len(pickle.dumps(model)), values(model, X)
    assert len(pickle.dumps(model)) == size  # What prediction prepared is not stored.
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), clone(model).fit(X, y)):
        assert_array_equal(values(other, X), expected)


def test_a_model_that_has_predicted_agrees_with_its_copy_after_set_params():
    X, y = problem("SVC", 400)
    model = SVC(kernel=kernels.RBF(1.0)).fit(X, y)
    model.predict(X)
    model.set_params(kernel__gamma=50.0)
    assert_array_equal(values(model, X), values(copy.deepcopy(model), X))


def test_a_refit_forgets_the_last_model_but_leaves_its_copy_alone():
    (X, y), model = problem("SVC", 400), SVC()
    before = model.fit(X, y).decision_function(X)
    earlier = copy.copy(model)
    model.set_params(gamma=3.0).fit(X, 1 - y)
    assert_array_equal(values(model, X), values(SVC(gamma=3.0).fit(X, 1 - y), X))
    assert_array_equal(values(earlier, X), before)


def test_a_pipeline_searched_by_joblib_workers_scores_as_libsvm_does():
    X, y = problem("SVC", 150, classes=3)

    def scores(estimator, n_jobs):
        pipeline = make_pipeline(StandardScaler(), estimator(tol=1e-8, break_ties=True))
        search = GridSearchCV(pipeline, {"svc__C": [0.1, 10]}, cv=3, n_jobs=n_jobs)
        return search.fit(X, y).cv_results_["mean_test_score"]

    assert_allclose(scores(SVC, 2), scores(svm.SVC, None))


def test_cross_validation_cuts_a_precomputed_matrix_on_both_sides():
    X, y = problem("SVC", 90)
    linear = cross_val_score(SVC(kernel="linear"), X, y)
    assert_allclose(cross_val_score(SVC(kernel="precomputed"), X @ X.T, y), linear)


def test_threads_may_fit_and_predict_at_once(device):
    def fit(kind):
        return make(kind, n_jobs=2, device=device).fit(*problem(kind, 2500))

    alone, new = [fit(kind) for kind in KINDS], problem("SVC", 3000, seed=1)[0]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit, KINDS))
        shared = list(pool.map(lambda _: values(together[0], new), range(8)))
    for first, second in zip(alone, together, strict=True):
        assert_same_bits(first, second)
    assert_array_equal(shared, [values(alone[0], new)] * 8)


def fitted_values(kernel, columns):
    X, y = problem("SVC", 2200, columns)
    X = X @ X.T / columns if kernel == "precomputed" else X
    return SVC(kernel=kernel, n_jobs=2, device="cpu").fit(X, y).decision_function(X)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("case", [("rbf", 5), ("rbf", 200), ("precomputed", 5)], ids=str)
def test_a_forked_child_fits_after_its_parent_did(case):
    expected = fitted_values(*case)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_allclose(pool.apply_async(fitted_values, case).get(timeout=60), expected, atol=5e-3)


def global_state():
    return {
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "matmul": torch.get_float32_matmul_precision(),
        "pools": {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()},
        "random": pickle.dumps((random.getstate(), np.random.get_state())),
        "torch's random": torch.get_rng_state().tolist(),
        "errors": np.geterr(),
        "subnormals": np.float32(1e-40) * np.float32(0.5) > 0,
        "warnings": list(warnings.filters),
        "interrupts": signal.getsignal(signal.SIGINT),
        "environment": dict(os.environ),
    }


@every_kind
def test_global_state_is_left_as_found(kind, device):
    make(kind, device=device).fit(*problem(kind))  # Imports may set what they like.
    before = global_state()
    for columns, kernel in [(5, "rbf"), (150, "rbf"), (5, lambda A, B: (A @ B.T + 1) ** 2)]:
        X, y = problem(kind, 300 if callable(kernel) else 2100, columns)
        model = make(kind, kernel=kernel, probability=True, nu=0.8, n_jobs=3, device=device)
        model.fit(X, y).predict(X)
    assert global_state() == before


def test_the_callers_numpy_and_torch_defaults_do_not_matter():
    X, y = problem("SVC", 2200, classes=3)
    expected = SVC(device="cpu").fit(X, y).decision_function(X)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), np.errstate(all="raise"):
            assert_array_equal(SVC(device="cpu").fit(X, y).decision_function(X), expected)
    finally:
        torch.set_default_dtype(torch.float32)
