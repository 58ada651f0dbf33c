"""Finding GPUs through fake drivers and sysfs trees."""

import sys

import pytest
from machines.fake_machine import CRASH, DRIVER, WINDOWS, linux_only

from warp_rnnt._install.selection.machine import Torch
from warp_rnnt._install.selection.probe import probe, torch_on_disk

NODES = "sys/class/kfd/kfd/topology/nodes"


@pytest.fixture
def look(fake, monkeypatch):
    def run(seconds=60, **environ):
        fake.env.update(environ)
        fake.enter(monkeypatch)
        return probe(None, seconds)

    return run


@pytest.mark.parametrize("action", ["0", "chatter"])
def test_nvidia_gpus_and_driver(fake, look, action):
    fake.nvidia(12080, 61, 120)
    found = look(FAKE_INIT=action)
    assert (found.machine.gpus, found.machine.cuda_driver) == (("sm_61", "sm_120"), (12, 8))
    assert found.notes == found.faults == []


@linux_only
@pytest.mark.parametrize(
    "folder", ["usr/lib/wsl/lib", "usr/lib/aarch64-linux-gnu/tegra", "usr/local/nvidia/lib64"]
)
def test_a_driver_off_the_library_path_is_found_behind_a_stub(fake, look, folder):
    fake.nvidia(12030, 75)
    fake.driver_in("lib", "-DSTUB")
    assert look().machine.cuda_driver is None
    fake.driver_in(folder)
    found = look()
    assert (found.machine.gpus, found.machine.cuda_driver) == (("sm_75",), (12, 3))
    assert "stub" in found.notes[0]


def test_an_empty_file_in_place_of_the_driver(fake, look):
    fake.write(DRIVER, b"")  # as a container leaves it when the GPU is not passed in
    found = look()
    assert found.machine.gpus == ()
    assert ("does not load" if WINDOWS else "file too short") in found.notes[0]


@pytest.mark.skipif(not WINDOWS, reason="on Linux the host's own driver would be found")
def test_no_driver_is_not_worth_a_note(fake, look):
    (fake.root / DRIVER).unlink()
    found = look()
    assert (found.machine.gpus, found.notes, found.faults) == ((), [], [])


@linux_only  # Windows has no empty variables
def test_hidden_nvidia_gpus_are_no_fault(fake, look):
    fake.nvidia(12020, 86)
    found = look(CUDA_VISIBLE_DEVICES="")
    assert (found.machine.gpus, found.machine.cuda_driver, found.faults) == ((), (12, 2), [])
    assert "CUDA_VISIBLE_DEVICES=''" in found.notes[0]


@pytest.mark.parametrize(
    ("action", "seconds", "words"),
    [
        pytest.param("hang", 1, "did not answer within 1 s", marks=pytest.mark.slow),
        ("crash", 60, CRASH),
        ("exit", 60, "exited with status 7"),
        ("803", 60, "error 803: its library and its kernel module differ"),
        ("999", 60, "error 999"),
    ],
)
def test_a_failing_driver_is_reported(fake, look, action, seconds, words):
    fake.nvidia(12020, 86)
    fake.amd(110000)
    found = look(seconds, FAKE_INIT=action)
    assert found.machine.gpus == ("gfx1100",)
    assert words in found.faults[0]


def test_jetson(fake, look):
    fake.nvidia(10020, 53)
    fake.write("etc/nv_tegra_release", "# R32 (release), REVISION: 7.1\n")
    found = look()
    assert found.machine.gpus == ("sm_53",)
    assert "Jetson" in found.notes[0]
    assert look(FAKE_INIT="crash").faults[0].endswith(": reboot.")


def test_amd_targets_in_numeric_order(fake, look):
    fake.amd(90010, *[90402] * 8, 110001, 90012)
    assert look().machine.gpus == ("gfx90a", *["gfx942"] * 8, "gfx1101", "gfx90c")


@pytest.mark.parametrize(
    ("environ", "gpus"),
    [
        ({"HIP_VISIBLE_DEVICES": "2,0"}, "gfx906 gfx1100"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "gfx1036"),
        ({"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}, "gfx1100"),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "HIP_VISIBLE_DEVICES": "1"}, "gfx906"),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0000000000000002"}, "gfx1036"),
        ({"HIP_VISIBLE_DEVICES": "0,-1,1"}, "gfx1100"),
        ({"HIP_VISIBLE_DEVICES": ""}, ""),
        ({"HIP_VISIBLE_DEVICES": "1", "HSA_OVERRIDE_GFX_VERSION": "10.3.0"}, "gfx1030"),
        ({"HSA_OVERRIDE_GFX_VERSION": "9.0.10"}, "gfx90a gfx90a gfx90a"),
        ({"HSA_OVERRIDE_GFX_VERSION": "gfx1030"}, "gfx1100 gfx1036 gfx906"),
    ],
)
@linux_only
def test_amd_settings(fake, look, environ, gpus):
    fake.amd(110000, 100306, 90006)
    assert look(**environ).machine.gpus == tuple(gpus.split())


def test_an_unreadable_amd_node_is_skipped(fake, look):
    fake.amd(90402, 90010)
    properties = fake.root / NODES / "1/properties"
    properties.unlink()
    properties.mkdir()  # root may read any file, whatever its mode
    found = look()
    assert found.machine.gpus == ("gfx90a",)
    assert any("Skipped AMD device 1" in note for note in found.notes)


def test_a_container_sees_the_hosts_topology_but_not_its_gpu(fake, look):
    fake.amd(110000)
    (fake.root / "dev/kfd").unlink()
    found = look()
    assert found.machine.gpus == ()
    assert any("/dev/kfd" in note for note in found.notes)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ({"cuda": "12.4"}, Torch("2.5.1", cuda=(12, 4))),
        ({"hip": "6.2.41133-dd7f95766"}, Torch("2.5.1", hip=(6, 2))),
        ({}, Torch("2.5.1")),
    ],
)
def test_torch_is_read_without_running_it(fake, monkeypatch, build, expected):
    fake.broken_torch("raise SystemExit", **build)
    monkeypatch.setattr(sys, "path", [str(fake.site), *sys.path])
    assert torch_on_disk() == expected
