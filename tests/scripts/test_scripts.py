"""The benchmark and the training example, run as their users run them, on tiny input."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_torch

import warp_rnnt

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.large, needs_torch(2, 1, "these scripts' interface to torch")]

# Stands in for torchaudio, and misbehaves in another way on each workload.
UNRULY_PEER = """
import os, time, warp_rnnt

def rnnt_loss(logits, *targets, **options):
    workload = (logits.shape[1], logits.shape[3], logits.shape[0])
    if workload == (10, 28, 2):
        os._exit(3)
    if workload == (10, 5000, 2):
        time.sleep(1000)
    return warp_rnnt.rnnt_loss(logits, *targets, from_logits=workload != (94, 50, 1))
"""


def python(*arguments, path=None, **variables):
    paths = filter(None, [path and str(path), os.getenv("PYTHONPATH")])
    variables.update(PYTHONPATH=os.pathsep.join(paths), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env={**os.environ, **variables}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_peer_that_misbehaves_costs_only_its_own_cells(tmp_path):
    (tmp_path / "torchaudio").mkdir()
    (tmp_path / "torchaudio" / "__init__.py").write_text("__version__ = 'unruly'")
    (tmp_path / "torchaudio" / "functional.py").write_text(UNRULY_PEER)
    results = tmp_path / "results.json"
    flags = "--device cpu --suites loss --tables float32 --shrink 16 --limit 10 --turns 1 --peers"
    peers = ["torchaudio", "warp-rnnt-0.7.0"]
    text = python(
        ROOT / "benchmarks/run.py", *flags.split(), *peers, "--json", results, path=tmp_path
    )

    rows = json.loads(results.read_text())["rows"]
    failures = [row["results"]["torchaudio"].get("failure") for row in rows]
    assert failures == ["crashed", "hung", "wrong", None]
    assert all(row["figures"]["gradient_error"] < 1e-5 for row in rows)
    assert ["speedup" in row["figures"] for row in rows] == [False, False, False, True]
    assert "warp-rnnt-0.7.0: not present" in text

    pytest.importorskip("matplotlib")
    python(ROOT / "benchmarks/chart.py", results, tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("no result") == 3


def test_the_first_call_is_timed_on_the_back_end_in_use():
    report = python(ROOT / "benchmarks/first_call.py")
    times = r"first step [\d.]+ ms, second step [\d.]+ ms\n"
    verdict = r"-?[\d.]+ ms more \(< 50: (met|MISSED)\)\n"
    assert re.fullmatch(f"{warp_rnnt.backend('cpu')}: {times}{verdict}", report)


def test_every_suite_is_right_and_judges_its_targets(tmp_path):
    # The package under test stands in for a release.
    release = Path(warp_rnnt.__file__).parents[1]
    flags = "--device cpu --suites align joint pruned simple tdt --shrink 150 --turns 1 --peers"
    rows = ["chars", "libri", "medium", "V=500", "V=1025", "20 minutes"]
    results = tmp_path / "results.json"
    text = python(
        ROOT / "benchmarks/run.py",
        *flags.split(),
        "--workloads",
        *rows,
        "--release",
        release,
        "--json",
        results,
    )

    rows = json.loads(results.read_text())["rows"]
    assert len({row["table"] for row in rows}) == 16
    assert all(row["figures"]["cost_error"] < 1e-2 for row in rows)
    ratios = [t for row in rows for t in row["targets"] if t["figure"].startswith("ours / ")]
    assert all(target["value"] > 0 for target in ratios)
    assert "ours / release (<= 1.05" in text and "ours / one product (<= 3.5" in text


def test_the_example_learns_under_torchrun(tmp_path):
    pytest.importorskip("tqdm")
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    flags = "--digits 300 --epochs 5 --batch 8"
    variables = {"XDG_CACHE_HOME": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
    text = python(*torchrun.split(), ROOT / "examples/train.py", *flags.split(), **variables)
    rates = [float(rate) for rate in re.findall(r"error rate ([\d.]+)%", text)]
    assert len(rates) == 6
    assert rates[0] > 90 and rates[-1] < 40


def test_the_example_trains_aligns_and_draws_a_tdt_model(tmp_path):
    pytest.importorskip("tqdm")
    pytest.importorskip("matplotlib")
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    flags = "--digits 300 --epochs 3 --batch 8 --durations 0 1 2 3 4 --draw"
    picture = tmp_path / "path.svg"
    text = python(ROOT / "examples/train.py", *flags.split(), picture, XDG_CACHE_HOME=str(tmp_path))
    assert float(re.findall(r"error rate ([\d.]+)%", text)[-1]) < 40
    words = re.findall(r"([\d.]+) +([\d.]+) s  [A-Z]+", text)
    starts = [float(start) for start, _ in words]
    assert len(words) > 1 and starts == sorted(set(starts))
    assert all(float(start) < float(end) for start, end in words)
    assert "best path" in picture.read_text()
