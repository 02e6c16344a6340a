"""KernelRidge beside scikit-learn's: time, memory and the distance between their predictions.

    python benchmarks/ridge.py [--data FOLDER] [NAME ...]

Both get the same float64 rows. scikit-learn is left out where its Gram matrix would pass 4 GB.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import data
import numpy as np
from runner import (
    best_time,
    machine,
    markdown_table,
    parse_problems,
    report,
    run_apart,
    time_and_memory,
)

TEST_ROWS = 2000
LARGEST_PEER = 23_000


def problems(folder: Path | None) -> dict[str, Any]:
    """Each name's loader, rows and parameters."""
    found: dict[str, Any] = {
        "friedman": (data.friedman, 15_000, {"alpha": 1.0}),
        "friedman-200k": (data.friedman, 200_000, {"alpha": 1.0}),
    }
    if folder:
        housing = partial(data.regression, folder / "california_housing.npz")
        flights = partial(data.regression, folder / "flights.npz")
        found["housing"] = housing, 15_000, {"alpha": 1.0}
        found["housing-narrow"] = housing, 15_000, {"alpha": 0.1, "gamma": 0.5}
        found["housing-hard"] = housing, 15_000, {"alpha": 0.001, "gamma": 0.5}
        found["flights"] = flights, 15_000, {"alpha": 1.0}
        found["flights-200k"] = flights, 200_000, {"alpha": 1.0}
    return found


def measure(system: str, load: Any, rows: int, params: dict[str, float]) -> None:
    from sklearn import kernel_ridge

    import gpukernel

    X, y = load(rows + TEST_ROWS)
    X = X.astype(np.float64)
    model = (gpukernel if system == "ours" else kernel_ridge).KernelRidge(kernel="rbf", **params)
    model.fit(X[:2500], y[:2500])
    fit = partial(model.fit, X[:rows], y[:rows])
    seconds, mb = time_and_memory(fit)
    if seconds < 5:
        seconds = min(seconds, best_time(fit))
    result = {"fit": seconds, "mb": mb, "steps": getattr(model, "n_iter_", None)}
    result |= {"gap": getattr(model, "kkt_gap_", None), "r2": model.score(X[rows:], y[rows:])}
    report(result | {"predictions": model.predict(X[rows:]).tolist()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int)
    args, known = parse_problems(parser, problems, limit=900)
    if args.child:
        return measure(args.child, *known[args.names[0]])

    lines, shared = [], ["--data", args.data] if args.data else []
    run = partial(run_apart, limit=args.limit, threads=args.threads)
    for name in args.names or known:
        _, rows, params = known[name]
        ours = run([name, "--child", "ours", *shared])
        if "fit" not in ours:
            raise SystemExit(f"gpukernel gave no result on {name}")
        peer = run([name, "--child", "peer", *shared]) if rows <= LARGEST_PEER else {}
        line = [name, rows, ", ".join(f"{key}={value:g}" for key, value in params.items())]
        line += [ours["fit"], ours["mb"], ours["steps"], f"{ours['gap']:.0e}", ours["r2"]]
        if "fit" in peer:
            apart = abs(np.subtract(ours["predictions"], peer["predictions"])).max()
            line += [peer["fit"], peer["mb"], peer["fit"] / ours["fit"], f"{apart:.0e}"]
        else:
            line += ["failed" if peer else None, None, None, None]
        lines.append(line)
    header = ["Data", "Rows", "Parameters", "Fit, s", "MB", "Steps", "Gap", "Test R²"]
    print(markdown_table([*header, "scikit-learn, s", "MB", "Ratio", "Largest difference"], lines))
    print(f"\n{machine(args.threads)}")


if __name__ == "__main__":
    main()
