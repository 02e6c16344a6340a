"""Check that peak memory keeps to `cache_size`, over a fit and a far larger prediction.

    python benchmarks/memory.py

Each case runs in its own process, and reads the growth of its peak resident memory (Linux only).
The allowance is the budget, the fitted model, and 256 bytes for each row's O(n) vectors in a fit,
or 16 for its result in a prediction. A sample is fitted first, to load the compiled code.
"""

import argparse
import ctypes
import sys
from contextlib import suppress

import data
import numpy as np
from runner import machine, markdown_table, report, run_apart, time_and_memory

FIT_ROW_BYTES, PREDICT_ROW_BYTES = 256, 16
CASES = {
    "narrow": ("SVC", lambda rows: data.clusters(rows, 20), {}),
    "wide": ("SVC", lambda rows: data.embeddings(rows, 200), {"C": 3.0}),
    "10-classes": ("SVC", lambda rows: data.clusters(rows, 20, 10), {}),
    "regression": ("SVR", data.friedman, {"epsilon": 0.2}),
    "linear": ("SVC", lambda rows: data.clusters(rows, 20), {"kernel": "linear"}),
}


def release_freed_memory() -> None:
    """Otherwise the measured call could reuse what was freed earlier, and seem to need less."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def measure(args: argparse.Namespace) -> None:
    import gpukernel

    kind, load, params = CASES[args.names[0]]
    new, y = load(max(args.rows, args.new_rows))
    X, y, new = new[: args.rows], y[: args.rows], new[: args.new_rows]
    model = getattr(gpukernel, kind)(cache_size=args.cache_size, **params)
    model.fit(X[:5000], y[:5000]).predict(X[:5000])
    release_freed_memory()
    _, fit = time_and_memory(lambda: model.fit(X, y))
    release_freed_memory()
    _, predict = time_and_memory(lambda: model.predict(new))
    if fit is None:
        sys.exit("This system does not tell a process's peak memory.")
    size = sum(v.nbytes for v in vars(model).values() if isinstance(v, np.ndarray)) / 2**20
    report({"fit": fit, "predict": predict, "model": size, "sv": len(model.support_)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--cache-size", type=float, default=64, help="MB")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--new-rows", type=int, default=500_000)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if args.child:
        return measure(args)

    rows, over = [], []
    sizes = ["--cache-size", args.cache_size, "--rows", args.rows, "--new-rows", args.new_rows]
    for name in args.names:
        result = run_apart([name, "--child", *sizes], limit=600)
        if "fit" not in result:
            sys.exit(f"{name} gave no result")
        fit = args.cache_size + result["model"] + FIT_ROW_BYTES * args.rows / 2**20
        predict = args.cache_size + result["model"] + PREDICT_ROW_BYTES * args.new_rows / 2**20
        rows.append([name, result["sv"], result["fit"], fit, result["predict"], predict])
        over += [name] * (result["fit"] > fit or result["predict"] > predict)
    print(markdown_table(["Case", "SVs", "Fit, MB", "Allowed", "Predict, MB", "Allowed"], rows))
    print(
        f"\ncache_size={args.cache_size:g}, {args.rows:,} rows fitted and {args.new_rows:,} "
        f"predicted. The Gram matrix would take {4 * args.rows**2 / 2**20:,.0f} MB in float32."
    )
    print(machine())
    sys.exit(f"over the allowance: {', '.join(over)}" if over else None)


if __name__ == "__main__":
    main()
