"""The benchmark and the training example, run as their users run them, on tiny input."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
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
# Stands in for this library: the tests' reference, after a delay far beyond any noise.
DELAYED_LIBRARY = """
import time, reference

__version__, backend = "delayed", str

def rnnt_loss(scores, *integers, **options):
    time.sleep({seconds})
    exact = reference.Reference(reference.Batch(scores, *integers), **options)
    return exact.costs + ((scores - scores.detach()) * exact.gradient()).sum((1, 2, 3))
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


def benchmark(flags, results, *more, path=None):
    """The text that run.py prints, and its rows by name."""
    words = ["--device", "cpu", "--turns", "1", *flags.split(), *more, "--json", results]
    text = python(ROOT / "benchmarks/run.py", *words, path=path)
    return text, {row["name"]: row for row in json.loads(results.read_text())["rows"]}


def in_benchmarks(program):
    return python(
        "-c", program, path=os.pathsep.join(str(ROOT / x) for x in ("benchmarks", "tests"))
    )


def test_a_peer_that_misbehaves_costs_only_its_own_cells(tmp_path):
    (tmp_path / "torchaudio").mkdir()
    (tmp_path / "torchaudio" / "__init__.py").write_text("__version__ = 'unruly'")
    (tmp_path / "torchaudio" / "functional.py").write_text(UNRULY_PEER)
    results = tmp_path / "results.json"
    flags = "--rows loss/chars loss/bigV loss/long loss/libri --shrink 16 --limit 10 --peers"
    text, rows = benchmark(flags, results, "torchaudio", "warp-rnnt-0.7.0", path=tmp_path)

    failures = [row["results"]["torchaudio"].get("failure") for row in rows.values()]
    assert failures == ["crashed", "hung", "wrong", None]
    assert all(row["figures"]["gradient error"] < 1e-5 for row in rows.values())
    assert ["best peer" in row["figures"] for row in rows.values()] == [False, False, False, True]
    assert "warp-rnnt-0.7.0: not present" in text

    pytest.importorskip("matplotlib")
    python(ROOT / "benchmarks/chart.py", results, tmp_path / "chart.svg")
    assert (tmp_path / "chart.svg").read_text().count("no result") == 3


def test_the_first_call_is_timed_on_the_back_end_in_use():
    report = python(ROOT / "benchmarks/first_call.py")
    times = r"first step [\d.]+ ms, second step [\d.]+ ms\n"
    verdict = r"-?[\d.]+ ms more \(< 50: (met|MISSED)\)\n"
    assert re.fullmatch(f"{warp_rnnt.backend('cpu')}: {times}{verdict}", report)


def test_every_row_is_right_and_judges_its_targets(tmp_path):
    flags = "--suites all --shrink 150 --batches 2 --peers flash-rnnt triton-kernel-fused"
    text, rows = benchmark(flags, tmp_path / "results.json")

    assert list(rows) == python(ROOT / "benchmarks/run.py", "--device", "cpu", "--list").split()
    assert all(row["figures"]["cost error"] < 1e-2 for row in rows.values())
    targets = [target for row in rows.values() for target in row["targets"]]
    unmeasured = {target["figure"] for target in targets if target["value"] is None}
    assert {name for name in unmeasured if "peer" not in name} == {"graph"}
    assert "flash-rnnt: not present" in text and "triton-kernel-fused: not present" in text


@pytest.mark.parametrize(("delay", "is_flagged"), [(0, True), (0.1, False)])
def test_a_row_that_is_slower_than_the_release_is_named(tmp_path, delay, is_flagged):
    for name, seconds in ("ours", 0.1 - delay), ("release", delay):
        (tmp_path / name / "warp_rnnt").mkdir(parents=True)
        source = DELAYED_LIBRARY.format(seconds=seconds)
        (tmp_path / name / "warp_rnnt" / "__init__.py").write_text(source)
    flags = "--rows changing/loss loss/chars --shrink 16 --batches 2 --kernels --peers --release"
    text, rows = benchmark(flags, tmp_path / "r.json", tmp_path / "release", path=tmp_path / "ours")

    named = "changing/loss, loss/chars" if is_flagged else "no row"
    assert f"Over 5% slower than the release: {named}." in text
    assert all(row["kernels"]["aten::sum"]["launches"] >= 1 for row in rows.values())


def test_changing_batches_never_repeat_a_shape_and_ask_for_equal_work():
    program = """
        import json, workloads
        made = workloads.Workloads()
        sets = [made.new_batches(made.bucket(4, 500), 100) for _ in range(14)]
        print(json.dumps([[batch.padded_cells for batch in batches] for batches in sets]))
    """
    sets = json.loads(in_benchmarks(textwrap.dedent(program)))
    assert len({cells for batches in sets for cells in batches}) == 1400
    assert max(map(sum, sets)) < 1.05 * min(map(sum, sets))


def test_the_trained_joint_needs_about_one_cell_of_fifty():
    program = """
        import torch, cases, lattices, workloads
        from suites import joint
        batch = workloads.Workloads().full(1, 200, 60, 129)
        for durations in (), joint.DURATIONS:
            case = joint.wide("", batch, (), trained=True, durations=durations)
            inputs = case.inputs(cases.Draw("cpu"))
            hidden = (inputs.encoder[0, :, None] + inputs.predictor[0]).relu().float()
            logits = torch.nn.functional.dropout(hidden, 0.1) @ inputs.weight.t() + inputs.bias
            options = {"from_logits": True, **case.options(inputs)}
            _, shares = lattices.Lattice(logits.double(), inputs.labels[0], **options).occupancies()
            print(float((sum(shares) > 2**-9 / 61).float().mean()))
    """
    shares = list(map(float, in_benchmarks(textwrap.dedent(program)).split()))
    assert len(shares) == 2 and all(0.015 < share < 0.03 for share in shares), shares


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
