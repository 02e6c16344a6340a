"""Times GraKeL with scikit-learn for `structured.py`. It may run in an environment of its own.

Standard input is a pickle of (kernel name, C, train, labels, test, labels), and the output is JSON.
"""

import json
import pickle
import sys
import time

import grakel
from sklearn.svm import SVC

KERNELS = {
    "WeisfeilerLehman": lambda: grakel.WeisfeilerLehman(n_iter=5, normalize=True),
    "ShortestPath": lambda: grakel.ShortestPath(normalize=True),
}


def main() -> None:
    name, C, train, y, test, truth = pickle.load(sys.stdin.buffer)
    times: list[float] = []
    while len(times) < 3 and sum(times) < 10:
        start, kernel = time.perf_counter(), KERNELS[name]()
        gram = kernel.fit_transform(grakel.graph_from_networkx(train, node_labels_tag="label"))
        model = SVC(kernel="precomputed", C=C).fit(gram, y)
        times.append(time.perf_counter() - start)
    gram = kernel.transform(grakel.graph_from_networkx(test, node_labels_tag="label"))
    values = model.decision_function(gram).tolist()
    print(
        json.dumps({"seconds": min(times), "accuracy": model.score(gram, truth), "values": values})
    )


if __name__ == "__main__":
    main()
