"""The loader, with a torch that pretends to have GPUs and real libraries that have no kernels."""

import contextlib
import ctypes
import json
import shlex
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from fake_machine import VERSION

import warp_rnnt
from warp_rnnt import _installed, _loader, _runtime
from warp_rnnt._cli import doctor, survey, worker
from warp_rnnt._selection.child import Outcome

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(fake, monkeypatch):
    """Returns a function that gives torch a build and GPUs. The host's variants are out of view."""
    fake.enter(monkeypatch)
    monkeypatch.setattr(_loader, "_resolved", {})
    monkeypatch.setattr(_loader, "_warned", set())
    monkeypatch.setattr(_installed, "GENERATED", fake.root / "site/package/_lib")
    monkeypatch.setattr(_installed, "sys", SimpleNamespace(path=[], executable=sys.executable))
    _installed.sys.path += [str(fake.site), str(fake.root / "later"), "no such folder"]

    def configure(*gpus, cuda=None, hip=None, driver=13000, runtime=True):
        def properties(index):
            if hip:
                return SimpleNamespace(**({"gcnArchName": gpus[index]} if gpus[index] else {}))
            return SimpleNamespace(major=gpus[index] // 10, minor=gpus[index] % 10)

        monkeypatch.setenv("FAKE_DRIVER", str(driver))
        stand_in = ctypes.CDLL(str(fake.root / "lib/libcuda.so.1"))
        monkeypatch.setattr(_runtime, "loaded", lambda soname: stand_in if runtime else None)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: None, raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: len(gpus) - 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())

    return configure


def slow_path(device=GPU):
    """The text of the one warning that two calls give."""
    with pytest.warns(warp_rnnt.SlowPathWarning) as caught:
        assert _loader.library_for(device) is None
        assert _loader.library_for(device) is None
    assert len(caught) == 1
    assert warp_rnnt.backend(device) == "portable"
    return str(caught[0].message)


def command_in(message):
    return shlex.split(message.split("To fix it, run: ")[1].splitlines()[0])


def test_the_choice_is_per_device(fake, pretend):
    pretend(61, 120, cuda="13.0")
    for name in ("cu118", "cu130", "rocm64"):
        fake.install(name)
    assert [warp_rnnt.backend(f"cuda:{index}") for index in (0, 1)] == ["cu118", "cu130"]
    assert warp_rnnt.backend("cuda") == "cu130"
    assert "warp_rnnt_cu118" in _loader.library_for(GPU)._name


def test_the_driver_is_asked(fake, pretend):
    pretend(80, cuda="12.1", driver=11080)
    fake.install("cu121")
    assert "cu121: needs a driver for CUDA 12.0" in slow_path()


def test_no_variant_gives_one_warning_with_the_command(fake, pretend):
    pretend(90, 90, cuda="12.6")
    record = {"gpu": None, "reason": "no nvcc was found"}
    fake.write("site/package/_lib/source_build.json", json.dumps(record))
    message = slow_path()
    assert "no variant that fits sm_90 is installed" in message
    assert "no nvcc was found" in message
    assert command_in(message)[-2:] == ["--no-deps", f"warp-rnnt-cu126=={VERSION}"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert _loader.library_for(torch.device("cuda", 1)) is None  # the same kind of GPU


def test_an_error_filter_stops_every_call_but_not_a_question(pretend):
    pretend(90, cuda="12.6")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert warp_rnnt.backend(GPU) == "portable"
        for _ in range(2):
            with pytest.raises(warp_rnnt.SlowPathWarning):
                _loader.library_for(GPU)


def _rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "it is version 0.9.0": lambda put: put(version="0.9.0"),
    "it has ABI 99": lambda put: put(abi=99),
    "truncated": lambda put: _rewrite(put(), lambda data: data[:5000]),
    "checksum": lambda put: _rewrite(put(), lambda data: data[:100] + bytes(len(data) - 100)),
    "libwarp_rnnt_gpu.so cannot be read": lambda put: put().unlink(),
    "manifest.json cannot be read": lambda put: put().with_name("manifest.json").unlink(),
    "not valid JSON": lambda put: put().with_name("manifest.json").write_text("{"),
    '"targets" must be': lambda put: put(targets=5),
    "its manifest is that of cu124": lambda put: put(variant="cu124"),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_variant_is_skipped_with_its_reason(fake, pretend, reason):
    pretend(90, cuda="13.0")
    DAMAGE[reason](lambda **changes: fake.install("cu121", **changes))
    message = slow_path()
    assert reason in message
    assert command_in(message)[-2:] == ["--force-reinstall", f"warp-rnnt-cu121=={VERSION}"]

    _loader._resolved.clear()
    fake.install("cu118")
    assert warp_rnnt.backend(GPU) == "cu118"


@pytest.mark.parametrize(
    ("flags", "abi", "reason"),
    [
        (["-DSTATUS=3"], 1, "kernels do not load on this GPU (no kernel image)"),
        ([], 99, "it has ABI 99"),
        (["-Dwrnnt_probe=other"], 1, "undefined symbol: wrnnt_probe"),
        (["-Dusleep=nowhere"], 1, "undefined symbol: nowhere"),
    ],
)
def test_a_library_that_fails_is_not_recommended_again(fake, pretend, flags, abi, reason):
    pretend(90, cuda="12.1")
    fake.install("cu121", *flags, abi_in_code=abi)
    message = slow_path()
    assert reason in message
    assert command_in(message)[-1] == f"warp-rnnt-cu124=={VERSION}"


def test_a_stale_copy_does_not_hide_a_sound_one(fake, pretend):
    pretend(90, cuda="12.1")
    fake.install("cu121", version="0.9.0")
    sound = fake.install("cu121", folder="later/warp_rnnt_cu121")
    assert _loader.library_for(GPU)._name == str(sound)


def test_a_source_build_is_found(fake, pretend):
    pretend(90, cuda="12.1")
    fake.install("cu121")
    fake.install("cu118", folder="site/package/_lib", variant="source", driver=None)
    assert warp_rnnt.backend(GPU) == "source"


def test_a_card_that_no_wheel_serves_gets_the_source_command(pretend):
    pretend(35, cuda="10.2", driver=10020)
    assert "WARP_RNNT_BUILD=cuda " in slow_path()


def test_rocm_follows_torchs_major(fake, pretend):
    pretend("gfx90a:sramecc+:xnack-", "gfx1031", hip="6.2.41133-dd7f95766")
    for name in ("rocm57", "rocm64", "rocm70", "cu121"):
        fake.install(name)
    assert warp_rnnt.backend(GPU) == "rocm64"
    assert "HSA_OVERRIDE_GFX_VERSION=10.3.0" in slow_path(torch.device("cuda", 1))


def test_an_old_rocm_torch_names_no_target_so_the_kernel_is_asked(fake, pretend):
    pretend(None, None, hip="5.4.22803")
    fake.amd(90006)
    fake.install("rocm57")
    assert warp_rnnt.backend(GPU) == "rocm57"
    assert "names this GPU's target" in slow_path(torch.device("cuda", 1))


def test_without_torchs_hip_runtime_the_library_is_not_opened(fake, pretend):
    library = fake.install("rocm64")
    really_loaded = _runtime.loaded
    pretend("gfx942", hip="6.2.0", runtime=False)
    assert "HIP runtime" in slow_path()
    assert really_loaded(str(library)) is None
    assert really_loaded("libc.so.6") is not None


def test_the_override(fake, pretend, monkeypatch):
    pretend(90, cuda="12.1")
    fake.install("cu121")
    fake.install("cu118")

    def under(value):
        _loader._resolved.clear()
        monkeypatch.setenv("WARP_RNNT_VARIANT", value)
        return warp_rnnt.backend(GPU)

    assert under("cu118") == "cu118"
    assert under("cpu") == "portable"
    assert command_in(slow_path()) == ["unset", "WARP_RNNT_VARIANT"]
    assert under("cu130") == "portable"
    assert command_in(slow_path())[-1] == f"warp-rnnt-cu130=={VERSION}"
    assert under("rocm64") == "portable"
    assert command_in(slow_path()) == ["unset", "WARP_RNNT_VARIANT"]
    with pytest.raises(ValueError, match="one of: cu101, "):
        under("cuda")


def test_threads_share_one_load_and_one_warning(fake, pretend):
    pretend(90, 37, cuda="12.1")
    fake.install("cu121")
    devices = [torch.device("cuda", index) for index in (0, 1) * 4]
    with pytest.warns(warp_rnnt.SlowPathWarning) as caught, ThreadPoolExecutor(8) as pool:
        libraries = list(pool.map(_loader.library_for, devices))
    assert len(caught) == 1
    assert libraries == [libraries[0], None] * 4
    assert ctypes.c_int.in_dll(libraries[0], "probes").value == 1


def test_capture_is_relaxed_while_loading_and_restored_even_on_failure(pretend):
    pretend(90, cuda="12.1")
    mode = ctypes.c_int.in_dll(_runtime.loaded("libcuda.so.1"), "capture_mode")
    with pytest.raises(KeyError, match="2"), _runtime.loading_on(0):
        raise KeyError(mode.value)
    assert mode.value == 0


def test_the_doctor_reports_what_the_loader_did(fake, pretend, monkeypatch, capsys):
    def run_worker(*arguments):
        worker.main(*arguments)
        lines = filter(None, capsys.readouterr().out.splitlines())
        return Outcome([json.loads(line) for line in lines], "")

    pretend(90, 37, cuda="12.1")
    fake.install("cu121")
    fake.install("cu126")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"card {index}")
    monkeypatch.setattr(worker, "_try_loss", lambda device: "")
    monkeypatch.setattr(survey, "run_worker", run_worker)
    monkeypatch.setattr(doctor, "run_worker", run_worker)
    assert doctor.run(as_json=False) == 1
    screen = capsys.readouterr().out
    for words in (
        "GPUs       sm_90, sm_37\n",
        "cu121: chosen, has machine code for sm_90 (cuda:0); has no code for sm_37 (cuda:1)",
        "cu126: fits, but cu121 is the better match",
        "cuda:0 (card 0, sm_90): right, by cu121",
        "cuda:1 (card 1, sm_37): right, by portable",
        f"warp-rnnt-cu118=={VERSION}",
    ):
        assert words in screen


def test_devices_that_torch_lacks(pretend):
    pretend(90, cuda="12.1")
    with pytest.raises(ValueError, match="cuda:3, but torch sees 1 GPU"):
        warp_rnnt.backend("cuda:3")
    pretend(cuda="12.1")
    with pytest.raises(ValueError, match="torch can use no GPU"):
        warp_rnnt.backend("cuda")


def test_other_kinds_of_device(pretend):
    device = torch.device("mps" if hasattr(torch.backends, "mps") else "xla")
    assert f"no native library for {device.type}" in slow_path(device)


def test_a_truncated_cpu_library(fake, pretend, monkeypatch):
    library = fake.install("cu121")
    _rewrite(library, lambda data: data[:5000])
    monkeypatch.setattr(_installed, "CPU_LIBRARY", library)
    message = slow_path(torch.device("cpu"))
    assert "truncated" in message
    assert command_in(message)[-2:] == ["--force-reinstall", f"warp-rnnt=={VERSION}"]


def test_importing_the_package_loads_no_torch_and_no_library(fake):
    code = "import sys, warp_rnnt; print(*sys.modules); print(open('/proc/self/maps').read())"
    done = fake.run(fake.python, "-c", code)
    modules, _, mapped = done.stdout.partition("\n")
    ours = {name for name in modules.split() if name.startswith(("torch", "warp_rnnt"))}
    assert ours == {"warp_rnnt", "warp_rnnt._version"}
    assert "libcuda" not in mapped
