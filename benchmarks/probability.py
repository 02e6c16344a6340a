"""The log-loss of `predict_proba` beside LIBSVM's, and its price in plain fits.

    python benchmarks/probability.py [NAME ...] [--data FOLDER]

Each set is split at random into training and test rows. Small sets are split several times, and
their losses averaged, because the folds of one calibration move its loss by several percent.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import data
import numpy as np
from joblib import Memory
from runner import best_time, machine, markdown_table
from sklearn import svm
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import gpukernel

MOST_TEST_ROWS = 20_000


def problems(folder: Path | None) -> dict[str, tuple[Any, int, dict[str, Any]]]:
    """A loader, the number of training rows, and the parameters."""
    found = {
        "cancer": (data.breast_cancer, 300, {}),
        "digits": (data.digits, 1000, {"C": 10.0}),
        "clusters": (partial(data.clusters, 20_000, 20), 4000, {}),
    }
    if folder is None:
        return found
    rna = partial(data.table, folder / "cod_rna_standardized.npz")
    a9a, usps = partial(data.dense, folder / "a9a.svm.gz"), folder / "usps.npz"
    return found | {
        "heart": (partial(data.dense, folder / "files" / "heart_scale"), 150, {}),
        "cod-rna-100": (rna, 100, {"C": 10.0}),
        "cod-rna": (rna, 10_000, {"C": 10.0, "gamma": 0.5}),
        "cod-rna-overfit": (rna, 4000, {"C": 100.0, "gamma": 2.0}),
        "cod-rna-nu": (rna, 4000, {"nu": 0.2, "gamma": 0.5}),
        "a9a": (a9a, 8000, {"gamma": 0.05}),
        "a9a-linear": (a9a, 4000, {"kernel": "linear"}),
        "skin": (partial(data.table, folder / "skin.npz"), 30_000, {"C": 10.0, "gamma": 1.0}),
        "covtype": (partial(data.covtype, folder / "covtype_93k.npz"), 8000, {"gamma": 1.0}),
        "letter": (partial(data.table, folder / "letter.npz"), 8000, {"C": 10.0, "gamma": 0.1}),
        "usps": (partial(data.unscaled, usps), 5000, {"C": 10.0}),
        "usps-2": (partial(data.unscaled, usps, 2), 5000, {"C": 10.0}),
        "r8": (partial(data.text, folder / "reuters_r8.svm.gz"), 2500, {"C": 10.0, "gamma": 1.0}),
    }


def loss(model: Any, X: Any, X_test: Any, y: np.ndarray, y_test: np.ndarray) -> float:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # scikit-learn is retiring `probability`.
        return log_loss(y_test, model.fit(X, y).predict_proba(X_test), labels=model.classes_)


def measure(problem: tuple[Any, int, dict[str, Any]], their_loss: Any) -> list[Any]:
    load, rows, params = problem
    X, y = load()
    kind, sizes = "NuSVC" if "nu" in params else "SVC", {"train_size": rows, "stratify": y}
    sizes["test_size"] = min(len(y) - rows, MOST_TEST_ROWS)
    losses = []
    for seed in range(max(1, min(20, 5000 // rows))):
        split = train_test_split(X, y, random_state=seed, **sizes)
        ours, theirs = (
            getattr(module, kind)(probability=True, random_state=seed, **params)
            for module in (gpukernel, svm)
        )
        losses.append((loss(ours, *split), their_loss(theirs, *split)))
    plain = clone(ours).set_params(probability=False)
    seconds = [best_time(partial(model.fit, split[0], split[2]), 0.3) for model in (ours, plain)]
    own, peer = np.mean(losses, axis=0)
    return [rows, own, peer, f"{own / peer - 1:+.1%}", seconds[0] / seconds[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=", ".join(problems(Path())))
    parser.add_argument("--data", type=Path, help="the folder of real data")
    parser.add_argument("--cache", type=Path, help="a folder that keeps LIBSVM's losses")
    args = parser.parse_args()
    found, their_loss = problems(args.data), Memory(args.cache, verbose=0).cache(loss)
    rows = [[name, *measure(found[name], their_loss)] for name in args.names or found]
    header = "Data", "Rows", "Log-loss", "LIBSVM's", "Difference", "Price in fits"
    print(markdown_table(header, rows), machine(), sep="\n\n")


if __name__ == "__main__":
    main()
