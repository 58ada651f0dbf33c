"""The doctor: run for real on fake machines, and its diagnosis of GPUs that cannot be faked."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import torch
from machines.fake_machine import CRASH, WINDOWS

import warp_rnnt
from warp_rnnt._install import doctor, worker
from warp_rnnt._install.doctor import Check, Survey
from warp_rnnt._install.installed import find_installed
from warp_rnnt._install.selection.machine import Machine, Torch


def report(fake):
    done = fake.warp_rnnt("doctor", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == bool(result["fixes"])
    return result


@pytest.mark.slow
def test_a_healthy_machine_without_a_gpu(fake):
    fake.amd(100306)  # a display chip is no reason to want another torch
    fake.env["HIP_VISIBLE_DEVICES"] = "" if getattr(torch.version, "hip", None) else "0"
    fake.install("cu121")
    done = fake.warp_rnnt("doctor")
    lines = done.stdout.splitlines()
    assert (done.returncode, lines[-1]) == (0, "Nothing to fix."), done.stdout
    assert len(lines) <= 24
    for words in (
        str(torch.__version__),
        "cpu: correct, using the CPU library",
        "cu121: ",
    ):
        assert words in done.stdout


def test_an_unusable_variant_needs_a_fix_even_with_no_gpu(fake):
    fake.install("cu118")
    fake.install("cu121", version="0.9.0")
    fake.install("cu121", folder="site/warp_rnnt_old", version="0.8.0")
    next(x for x in fake.install("cu130").iterdir() if x.suffix != ".json").write_bytes(b"")
    found = Survey(Machine(), {}, "", [], [])
    installed = find_installed([fake.site])
    stale, damaged, unknown = doctor.find_fixes(found, installed, [Check("cpu")], None)
    assert "it is version 0.9.0" in stale and "warp-rnnt-cu121==" in stale
    assert "truncated" in damaged and "warp-rnnt-cu130==" in damaged
    assert "warp_rnnt_old" in unknown and unknown.endswith("Uninstall it.")
    # The loader's own fix for a GPU already names it.
    slow = Check("cuda:0", backend="portable", fix=f"cu121: {installed[1].fault}")
    assert doctor.find_fixes(found, installed[:2], [slow], None) == [slow.fix]


def test_imported_from_a_zip(bare):
    bare.warp_rnnt("--help")  # which puts the package in place
    archive = bare.root / "warp_rnnt.zip"
    with zipfile.ZipFile(archive, "w") as file:
        for folder, _, names in os.walk(bare.site, followlinks=True):
            for path in (Path(folder, name) for name in names if not name.endswith(".pyc")):
                file.write(path, path.relative_to(bare.site))
    bare.env["PYTHONPATH"] = str(archive)
    no_torch, fix = report(bare)["fixes"]
    assert no_torch.startswith("torch is not installed")
    assert fix.startswith(f"warp_rnnt is imported from the archive {archive}")


@pytest.mark.slow
def test_the_wrong_build_of_torch_and_replaying_the_report(fake):
    if getattr(torch.version, "hip", None):
        pytest.skip("this torch is the right build for an AMD card")
    fake.amd(120001)
    result = report(fake)
    assert "is the wrong build for gfx1201: install a ROCm build" in result["fixes"][0]
    assert result["devices"] == [{"device": "cpu", "name": "", "backend": "cpu", "error": None}]
    replay = fake.warp_rnnt("select", "--json", "--machine", "-", input=json.dumps(result))
    assert json.loads(replay.stdout)["variant"] == "rocm70"


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("raise ImportError('libcudnn.so.9: no such file')", "libcudnn.so.9: no such file"),
        ("import os; os.abort()", "Importing torch" if WINDOWS else "crashed with SIGABRT"),
        ("import os; os._exit(0)", "Importing torch"),
    ],
)
def test_a_torch_that_cannot_be_imported(bare, statement, words):
    bare.nvidia(12040, 86)
    bare.broken_torch(statement, cuda="12.1")
    bare.install("cu118")
    bare.install("cu130")
    result = report(bare)
    assert len(result["fixes"]) == 1
    assert words in result["fixes"][0]
    assert result["machine"]["gpus"] == ["sm_86"]
    assert result["machine"]["torch"]["cuda"] == "12.1"
    verdicts = {one["variant"]: one["verdict"] for one in result["variants"]}
    assert verdicts["cu118"].startswith("would be chosen")
    assert verdicts["cu130"] == "needs a driver for CUDA 13.0 or newer"


def test_a_torch_below_the_minimum(bare):
    bare.broken_torch("", version="1.4.0")
    assert report(bare)["fixes"] == [
        "torch 1.4.0 (CPU build) is too old: install torch 1.6 or newer."
    ]


def test_no_torch(bare):
    bare.nvidia(12040, 86)
    (fix,) = report(bare)["fixes"]
    assert fix.startswith("torch is not installed")


def test_a_crashing_driver_and_a_wrong_override(bare):
    bare.nvidia(12040, 86)
    bare.env.update(FAKE_INIT="crash", WARP_RNNT_VARIANT="cu12")
    fixes = report(bare)["fixes"]
    assert CRASH in fixes[0]
    assert "use one of: cu101" in fixes[-1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda cost: cost + 0.001,
        lambda cost: cost * float("nan"),
        lambda cost: 2 * cost - cost.detach(),  # the right cost, with twice the gradient
    ],
)
def test_a_wrong_loss_is_caught(monkeypatch, spoil):
    real = warp_rnnt.rnnt_loss
    assert worker._try_loss(torch.device("cpu")) == ""
    monkeypatch.setattr(
        warp_rnnt, "rnnt_loss", lambda *args, **kwargs: spoil(real(*args, **kwargs))
    )
    assert "not 7.354042 and -0.800000" in worker._try_loss(torch.device("cpu"))


def test_a_device_that_kills_the_worker_does_not_hide_the_rest(monkeypatch):
    def run_worker(task, *devices):
        findings = []
        for device in devices:
            findings.append({"device": device, "backend": "any"})
            if device == "cuda:0":
                return findings, "crashed with SIGABRT"
            findings.append({"device": device, "error": ""})
        return findings, ""

    monkeypatch.setattr(doctor, "run_worker", run_worker)
    checks = doctor._run_checks({"cpu": "", "cuda:0": "", "cuda:1": ""})
    assert [(check.backend, check.error) for check in checks] == [
        ("any", ""),
        ("any", "the process crashed with SIGABRT"),
        ("any", ""),
    ]


def fixes_on_an_a100(*checks, targets=("sm_80",), cuda=(11, 8), driver=(12, 2)):
    machine = Machine(gpus=("sm_80",), cuda_driver=driver, torch=Torch("2", cuda, None, targets))
    return doctor.find_fixes(Survey(machine, {}, "", [], []), [], checks, None)


def test_torch_has_no_code_for_the_card():
    failed = Check("cuda:0", backend="cu118", error="RuntimeError: no kernel image")
    (fix,) = fixes_on_an_a100(failed, targets=("sm_70", "sm_75"))
    assert "itself has no code for sm_80" in fix
    (fix,) = fixes_on_an_a100(failed)
    assert "The loss failed on cuda:0: RuntimeError: no kernel image" in fix


def test_torch_does_not_see_the_card():
    assert "too new for the driver" in fixes_on_an_a100(Check("cpu"), cuda=(13, 0))[0]
    assert "cannot use sm_80" in fixes_on_an_a100(Check("cpu"))[0]


def test_two_gpus_share_one_fix():
    slow = [Check(f"cuda:{index}", backend="portable", fix="Run this.") for index in (0, 1)]
    assert fixes_on_an_a100(*slow) == ["Run this."]


def test_an_extension_left_over_from_0_7_0(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "GENERATED", tmp_path / "_lib")
    (tmp_path / "_C.py").touch()
    (tmp_path / "_C.cpython-311-x86_64-linux-gnu.so").touch()
    (fix,) = fixes_on_an_a100(Check("cuda:0"))
    assert fix.startswith(f"Delete {tmp_path / '_C.cpython-311'}")
