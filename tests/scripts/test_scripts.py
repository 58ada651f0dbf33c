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
import torch
from harness import needs_torch

import warp_rnnt

ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.large, needs_torch(2, 1, "these scripts' interface to torch")]

# A fake torchaudio, which misbehaves in a different way on each workload.
UNRULY_PEER = """
import os, signal, warp_rnnt

def rnnt_loss(logits, *targets, **options):
    workload = (logits.shape[1], logits.shape[3], logits.shape[0])
    if workload == (10, 28, 2):
        os._exit(3)
    if workload == (10, 5000, 2):
        signal.pause()  # until the benchmark ends this process
    return warp_rnnt.rnnt_loss(logits, *targets, from_logits=workload != (94, 50, 1))
"""
# A fake warp_rnnt: the tests' reference, in a process whose clock moves only when it is
# read, and by a set time for each loss.
DELAYED_LIBRARY = """
import time, reference

__version__, backend, now = "delayed", str, 0.0

def advance(seconds=0.01):
    global now
    now += seconds
    return now

time.perf_counter = advance

def rnnt_loss(scores, *integers, **options):
    advance({seconds})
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


def check_rows(rows):
    assert all(row["figures"]["cost error"] < 1e-2 for row in rows.values())
    targets = [target for row in rows.values() for target in row["targets"]]
    unmeasured = {target["figure"] for target in targets if target["value"] is None}
    assert {name for name in unmeasured if "peer" not in name} <= {"graph"}


def test_every_row_is_right_and_judges_its_targets(tmp_path):
    flags = "--shrink 150 --batches 2 --peers flash-rnnt triton-kernel-fused --trained"
    text, rows = benchmark(f"--suites all {flags}", tmp_path / "results.json", tmp_path)

    check_rows(rows)
    assert "flash-rnnt: not present" in text and "triton-kernel-fused: not present" in text
    left_out = ", ".join(re.findall(r"Left out for lack of .*: (.*)\.", text)).split(", ")
    listed = python(ROOT / "benchmarks/run.py", "--device", "cpu", "--list").split()
    assert sorted([*rows, *left_out]) == sorted(listed)

    pytest.importorskip("tokenizers")
    make_models(tmp_path)
    _, rows = benchmark(flags, tmp_path / "results.json", tmp_path, "--rows", *left_out)
    assert sorted(rows) == sorted(left_out)
    check_rows(rows)


def make_models(folder):
    """The small model after one step, and random numbers in the shapes of Parakeet's."""
    python(ROOT / "benchmarks/train_small_model.py", "--steps", 1, "--shrink", 64, "--out", folder)
    for step in 100, 300:
        shutil.copy(folder / "small-end.pt", folder / f"small-{step}.pt")
    torch.manual_seed(0)
    recorded = {"layer": torch.nn.Linear(640, 8198).half().state_dict()}
    for name, takes, frames, labels in ("15 s", 4, 193, 72), ("25 s", 1, 310, 117):
        recorded[name] = {
            "encoder": torch.randn(takes, frames, 640).half(),
            "predictor": torch.randn(labels + 1, 640).half(),
            "labels": torch.randint(8192, (labels,)).int(),
        }
    torch.save(recorded, folder / "parakeet.pt")


@pytest.mark.parametrize(("seconds", "named"), [(1.1, "changing/loss, loss/chars"), (1, "no row")])
def test_a_row_that_is_slower_than_the_release_is_named(tmp_path, seconds, named):
    for name, delay in ("ours", seconds), ("release", 1):
        (tmp_path / name / "warp_rnnt").mkdir(parents=True)
        source = DELAYED_LIBRARY.format(seconds=delay)
        (tmp_path / name / "warp_rnnt" / "__init__.py").write_text(source)
    flags = "--rows changing/loss loss/chars --shrink 16 --batches 2 --kernels --peers --release"
    text, rows = benchmark(flags, tmp_path / "r.json", tmp_path / "release", path=tmp_path / "ours")

    assert f"Too slow beside the release: {named}." in text
    assert all(row["kernels"]["aten::sum"]["launches"] >= 1 for row in rows.values())


def test_a_parakeet_step_is_timed_beside_a_kernel_with_the_same_loss(tmp_path):
    pytest.importorskip("transformers.loss.loss_tdt")
    (tmp_path / "tdt_loss.py").write_text("from transformers.loss.loss_tdt import tdt_loss")
    text = python(ROOT / "benchmarks/parakeet.py", "--tiny", path=tmp_path)
    assert "| `tdt-loss` |" in text and "Over the row `tdt-loss`, `fuse` takes" in text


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


def test_synthetic_speech_without_noise_spells_its_labels():
    pytest.importorskip("tokenizers")
    program = """
        import json, torch, small_model
        text, generator = small_model.make_text().to("cpu"), torch.Generator().manual_seed(0)
        starts, lengths = torch.tensor([5, 900]), (torch.tensor([60, 40]), torch.tensor([12, 7]))
        speech = text.speak(starts, lengths, (60, 12), 0.0, generator)
        assert not speech[1, 40:].any()
        for n, (start, frames, labels) in enumerate(zip(starts, *lengths)):
            heard = torch.cdist(speech[n, :frames].view(-1, small_model.FEATURES), text.sounds)
            spelt = text.letters[text.offsets[start] : text.offsets[start + labels]]
            print(json.dumps([x.unique_consecutive().tolist() for x in (heard.argmin(1), spelt)]))
    """
    pairs = list(map(json.loads, in_benchmarks(textwrap.dedent(program)).splitlines()))
    assert len(pairs) == 2 and all(heard == spelt and len(spelt) > 7 for heard, spelt in pairs)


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
