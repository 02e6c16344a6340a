"""`gpukernel compare`, and the rule behind its verdict."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from gpukernel import cli, load
from gpukernel.compare import Run, verdict

CONFIGS = Path(__file__).parent.parent / "configs"


@pytest.fixture
def compare(capsys):
    def run(*words):
        assert cli.main(["compare", *map(str, words), "--json"]) == 0
        facts = json.loads(capsys.readouterr().out)
        return facts, {run["method"]: run for run in facts["runs"]}

    return run


def test_the_exact_map_reaches_the_objective_and_its_memory_shows(compare, tmp_path, device):
    model, picture = tmp_path / "model", tmp_path / "costs.png"
    poly = "--kernel", "poly", "--degree", 3, "--coef0", 1, "--device", device
    facts, runs = compare("breast-cancer", *poly, "--model", model, "--plot", picture)
    kernel, explicit = runs["kernel"], runs["explicit"]
    assert list(runs) == ["kernel", "explicit", "nystroem"]
    assert (kernel["features"], explicit["features"]) == (30, math.comb(33, 3))
    assert explicit["dual_objective"] == pytest.approx(kernel["dual_objective"], rel=1e-4)
    assert explicit["score"] == kernel["score"] > 0.9
    assert facts["rows"] + facts["test_rows"] == 569
    assert set(explicit["seconds"]) == {"map", "fit", "predict"}
    assert explicit["peak_mb"] > 569 * 5456 * 8 / 2**20 > kernel["peak_mb"] > 0
    assert runs["nystroem"]["peak_mb"] < explicit["peak_mb"]
    assert load(model).dual_objective_ == kernel["dual_objective"]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_gaussian_kernel_gets_three_approximations(compare):
    facts, runs = compare("diabetes", "--task", "ridge", "--components", 100)
    assert {name: run["features"] for name, run in runs.items()} == {
        "kernel": 10,
        "taylor": 66,
        "fourier": 100,
        "nystroem": 100,
    }
    assert facts["metric"] == "r2"
    assert runs["nystroem"]["score"] == pytest.approx(runs["kernel"]["score"], abs=0.01)


def test_sparse_rows_are_mapped_sparsely_and_a_huge_map_is_only_sized(compare, tmp_path):
    X = np.random.default_rng(0).random((200, 300)) < 0.02
    dump_svmlight_file(X * 1.0, X[:, :150].sum(axis=1) > 3, file := str(tmp_path / "rows.svm"))
    poly = file, "--test", file, "--kernel", "poly", "--coef0", 1, "--max-memory", 9
    _, runs = compare(*poly, "--degree", 2, "--components", 1000)
    assert runs["explicit"]["dual_objective"] == pytest.approx(
        runs["kernel"]["dual_objective"], rel=1e-4
    )
    facts, runs = compare(*poly, "--degree", 9, "--max-memory", 1)
    assert runs["explicit"]["features"] == math.comb(309, 9)
    assert "PB" in runs["explicit"]["skipped"]
    assert facts["verdict"].startswith("Use the kernel")


def test_the_table_says_why_a_map_is_skipped(capsys):
    assert cli.main(["compare", "circles", "--kernel", "sigmoid", "--task", "one-class"]) == 0
    assert "inliers" in (out := capsys.readouterr().out)
    assert "skipped: the kernel is not known" in out
    assert cli.main(["compare", str(CONFIGS / "circles.toml"), "--max-memory", "0.001"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Use the kernel: no map")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--plot", "costs.txt"], ".png"),
        (["--checkpoint", "file"], "--checkpoint"),
        (["--components", "0"], "whole number"),
        (["--task", "nu-svc", "--nu", "1"], "nu"),
    ],
)
def test_bad_input(words, message, capsys):
    assert cli.main(["compare", "rings", *words]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("method", "seconds", "score", "converged", "start"),
    [
        ("explicit", 4, 0.9, True, "Use the kernel: the explicit map takes 4.0x as long"),
        ("explicit", 0.5, 0.9, True, "Map the features: the explicit map is 2.0x quicker"),
        ("explicit", 1.1, 0.9, True, "Either will do"),
        ("explicit", 0.1, 0.9, False, "Use the kernel: no map converged"),
        ("fourier", 0.1, 0.8, True, "Use the kernel: the Fourier map is 10.0x quicker, and scores"),
        ("fourier", 0.1, 0.899, True, "Map the features"),
    ],
)
def test_verdict(method, seconds, score, converged, start):
    kernel = Run("kernel", 2, seconds={"fit": 1.0}, score=0.9)
    rival = Run(method, 9, seconds={"fit": seconds}, score=score, converged=converged)
    assert verdict([kernel, rival]).startswith(start)
