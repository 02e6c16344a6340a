"""First impressions: the very first command, which compiles, and a later one on a small file.

    python benchmarks/startup.py

Each is a whole process, from start to exit. Compiled code goes to a new, empty folder. "Imports"
is a process that only imports the other packages' modules that the command loads.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import data
from runner import machine, markdown_table, timed
from sklearn.datasets import dump_svmlight_file

LIBRARIES = "numba", "numpy", "pyarrow", "safetensors", "scipy", "sklearn", "torch", "tqdm"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5, help="of each later run; the best counts")
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        small = str(Path(folder, "small.svm"))
        dump_svmlight_file(*data.clusters(270, 13), small, zero_based=False)
        env = os.environ | {"NUMBA_CACHE_DIR": str(Path(folder, "compiled"))}

        def python(*arguments: str) -> str:
            options = {"env": env, "check": True, "capture_output": True, "text": True}
            return subprocess.run([sys.executable, *arguments], **options).stderr

        def seconds(*arguments: str, repeats: int = args.repeats) -> float:
            return min(timed(lambda: python(*arguments)) for _ in range(repeats))

        train = "-m", "gpukernel", "train"
        first = seconds(*train, small, repeats=1)
        larger = seconds(*train, "digits", repeats=1)
        later = seconds(*train, small)
        lines = python("-X", "importtime", *train, small).splitlines()
        loaded = [line.split("|")[-1].strip() for line in lines if line.startswith("import time")]
        public = [m for m in loaded if m.split(".")[0] in LIBRARIES and m.count(".") <= 1]
        imports = seconds("-c", "import " + ", ".join(m for m in public if "._" not in m))
        usage = seconds("-m", "gpukernel", "--help")
    rows = [
        ["Imports", imports, None],
        ["First `train`, on 270 rows", first, first - imports],
        ["Then the first `train digits`", larger, larger - imports],
        ["A later `train`, on 270 rows", later, later - imports],
        ["`--help`", usage, None],
    ]
    print(markdown_table(["Process", "Seconds", "Beyond the imports"], rows))
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
