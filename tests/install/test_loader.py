"""The loader and the real host library, with an emulated driver and a torch that pretends."""

import ctypes
import json
import os
import shutil
import sys
import threading
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from emulator import emulated_driver
from machines.fake_machine import DRIVER, VERSION, WINDOWS, linux_only, split_line

import warp_rnnt
from warp_rnnt._install import advice, doctor, host, installed, loader, runtime, worker
from warp_rnnt._install.selection.machine import Torch

GPU, SECOND_GPU = torch.device("cuda", 0), torch.device("cuda", 1)
LOAD = b"cuModuleLoadDataEx"
OUT_OF_MEMORY, WRONG_TARGET, NO_PTX_COMPILER = 2, 209, 218
INSTALL = [sys.executable, "-m", "warp_rnnt", "install"]
FROM_FOLDER = ["--find-links", "FOLDER"]


@pytest.fixture(scope="session")
def idle_driver():
    if "WARP_RNNT_TEST_IDLE_DRIVER" in os.environ:
        return Path(os.environ["WARP_RNNT_TEST_IDLE_DRIVER"])
    if sys.platform != "linux" or sys.version_info < (3, 9) or not shutil.which("g++"):
        pytest.skip("needs Linux, Python 3.9 and g++, or WARP_RNNT_TEST_IDLE_DRIVER")
    pytest.importorskip("pipeline.support.cache")
    from emulator import build

    return build.idle_driver()


def private_copy(library, folder):
    """Copies of a library share no state."""
    return Path(shutil.copy(library, folder / f"{uuid.uuid4().hex}{library.suffix}"))


@pytest.fixture
def pretend(fake, idle_driver, tmp_path, monkeypatch):
    """Returns a function that gives torch a build and GPUs, and returns the emulated driver."""
    fake.enter(monkeypatch)
    monkeypatch.setattr(loader, "_resolved", {})
    monkeypatch.setattr(loader, "_warned", set())
    monkeypatch.setattr(installed, "LIBRARY", private_copy(installed.LIBRARY, fake.root))
    monkeypatch.setattr(installed, "GENERATED", fake.root / "site/warp_rnnt/_lib")
    monkeypatch.setattr(installed, "MATRIX", installed.GENERATED / "matrix.json")
    path = [str(fake.site), str(fake.root / "later"), "no such folder"]
    monkeypatch.setattr(installed, "sys", SimpleNamespace(path=path))
    driver_path = private_copy(idle_driver, tmp_path)
    monkeypatch.setattr(runtime, "driver_name", lambda build: str(driver_path))

    def configure(*gpus, cuda=None, hip=None, driver=(13, 0), loaded=True):
        def properties(index):
            if hip:
                return SimpleNamespace(**({"gcnArchName": gpus[index]} if gpus[index] else {}))
            return SimpleNamespace(major=gpus[index] // 10, minor=gpus[index] % 10)

        if driver:
            monkeypatch.setattr(runtime, "_cuda_driver", lambda build: driver)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: None, raising=False)
        pretended = {
            "is_available": lambda: bool(gpus),
            "device_count": lambda: len(gpus),
            "current_device": lambda: len(gpus) - 1,
            "get_device_properties": properties,
            "get_device_name": lambda index: f"card {index}",
            "is_current_stream_capturing": lambda: False,
            "empty_cache": lambda: None,
        }
        for name, function in pretended.items():
            monkeypatch.setattr(torch.cuda, name, function, raising=False)
        return emulated_driver.open_driver(driver_path) if loaded else None

    return configure


@pytest.fixture
def reads(monkeypatch):
    """The files of device code that get read, as "cu121/kernels.fatbin"."""
    names, read = [], installed.Installed.read

    def spy(self, name):
        names.append(f"{self.name}/{name}")
        return read(self, name)

    monkeypatch.setattr(installed.Installed, "read", spy)
    return names


def slow_path(device=GPU):
    """The text of the one warning that two calls give."""
    with pytest.warns(warp_rnnt.SlowPathWarning) as caught:
        assert loader.library_for(device) is None
        assert loader.library_for(device) is None
    assert len(caught) == 1
    assert warp_rnnt.backend(device) == "portable"
    return str(caught[0].message)


def falls_back_to(expected):
    """The text of the one warning that two calls give when a later variant serves."""
    with pytest.warns(RuntimeWarning) as caught:
        assert loader.library_for(GPU) is loader.library_for(GPU) is not None
    assert [warning.category for warning in caught] == [RuntimeWarning]
    assert warp_rnnt.backend(GPU) == expected
    return str(caught[0].message)


def command_in(message):
    return split_line(message.split(" it, run: ")[1].splitlines()[0])


def advises(message, name):
    """Whether it names that variant, and sends the user to the install command."""
    return f"warp-rnnt-{name} " in message and command_in(message) == [*INSTALL, *FROM_FOLDER]


def test_the_choice_is_per_device(fake, pretend, reads):
    driver = pretend(61, 120, 120, cuda="13.0")
    for name in ("cu118", "cu130", "rocm64"):
        fake.install(name)
    assert [warp_rnnt.backend(index) for index in ("cuda:0", "cuda:1")] == ["cu118", "cu130"]
    assert warp_rnnt.backend("cuda") == "cu130"
    assert driver.emulator_modules() == 3
    assert set(reads) == {"cu118/kernels.fatbin", "cu130/kernels.fatbin"}


def test_the_best_code_loads_without_importing_the_advice(fake, pretend, monkeypatch):
    pretend(90, cuda="12.1")
    fake.install_ptx()
    fake.install("cu121")
    monkeypatch.setitem(sys.modules, advice.__name__, None)  # which makes importing it an error
    assert warp_rnnt.backend(GPU) == "cu121"


def test_the_driver_is_asked(fake, pretend, monkeypatch):
    if WINDOWS:
        pytest.skip("a DLL does not see a variable that Python sets")
    monkeypatch.setenv("FAKE_DRIVER", "11080")
    monkeypatch.setattr(runtime, "driver_name", lambda build: str(fake.root / DRIVER))
    pretend(80, cuda="12.1", driver=None)
    fake.install("cu121")
    assert "cu121: needs a driver for CUDA 12.0" in slow_path()


@pytest.mark.parametrize(
    ("system", "hip", "name"),
    [
        ("linux", None, "libcuda.so.1"),
        ("linux", (6, 2), torch._C.__file__),
        ("win32", None, "nvcuda.dll"),
        ("win32", (7, 2), "amdhip64_7.dll"),
    ],
)
def test_the_name_of_the_driver(monkeypatch, system, hip, name):
    monkeypatch.setattr(runtime, "sys", SimpleNamespace(platform=system))
    assert runtime.driver_name(Torch("2.9.1", None if hip else (12, 1), hip)) == name


@linux_only  # the runs on other systems have no csrc/
def test_the_statuses_are_those_of_the_header():
    header = (Path(__file__).parents[2] / "csrc/abi/gpu.h").read_text()
    for name in [
        "NO_DRIVER",
        "MISSING_SYMBOL",
        "OTHER_DRIVER",
        "BAD_GPU",
        "JIT_FAILED",
        "TRY_AGAIN",
    ]:
        assert f"WRNNT_{name} = {getattr(host, name)}," in header


def test_no_variant_gives_one_warning_with_the_command(fake, pretend):
    pretend(90, 90, cuda="12.6")
    record = {"gpu": None, "reason": "no nvcc was found"}
    fake.write("site/warp_rnnt/_lib/source_build.json", json.dumps(record))
    message = slow_path()
    assert "no variant that fits sm_90 is installed" in message
    assert "no nvcc was found" in message
    assert advises(message, "cu126")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loader.library_for(SECOND_GPU) is None  # the same kind of GPU


def test_an_error_filter_stops_every_call_but_not_a_question(pretend):
    pretend(90, cuda="12.6")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert warp_rnnt.backend(GPU) == "portable"
        for _ in range(2):
            with pytest.raises(warp_rnnt.SlowPathWarning):
                loader.library_for(GPU)


@pytest.mark.parametrize(
    ("card", "cuda", "spared_by"),
    [(90, (12, 1), "cu121"), (120, (12, 8), "cu128"), (70, (10, 1), None), (130, (13, 0), None)],
)
def test_the_package_alone_serves_a_gpu_with_one_notice(fake, pretend, card, cuda, spared_by):
    pretend(card, card, cuda="{}.{}".format(*cuda), driver=cuda)
    fake.install_ptx()
    notice = falls_back_to("ptx")
    assert f"no machine code for sm_{card}. The driver must compile the PTX" in notice
    assert advises(notice, spared_by) if spared_by else "warp-rnnt-" not in notice
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loader.library_for(SECOND_GPU) is not None


def test_the_notice_comes_before_the_driver_compiles(fake, pretend):
    driver = pretend(90, cuda="12.1")
    fake.install_ptx()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(RuntimeWarning, match="must compile"):
            loader.library_for(GPU)
        assert driver.emulator_modules() == 0
        assert warp_rnnt.backend(GPU) == "ptx"
    assert driver.emulator_modules() == 1
    assert "must compile" in falls_back_to("ptx")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cu101", "cu110", "cu121"])
def test_any_variant_comes_before_the_packages_ptx(fake, pretend, reads, name):
    pretend(90, cuda="10.1")
    fake.install_ptx()
    fake.install(name)
    assert loader.library_for(GPU) is not None
    assert [read.partition("/")[0] for read in reads] == [name]


def test_the_packages_ptx_follows_a_variant_that_is_damaged_or_too_narrow(fake, pretend):
    pretend(90, cuda="12.1")
    fake.install_ptx()
    fake.install("cu118", targets=["sm_75"], ptx=[])
    fake.install("cu121", version="0.9.0")
    message = falls_back_to("ptx")
    assert "cu121: it is version 0.9.0" in message
    assert "must compile the PTX" in message
    assert message.count("run: ") == 1
    assert command_in(message) == [*INSTALL, *FROM_FOLDER]


def test_the_packages_ptx_can_fail_too(fake, pretend):
    pretend(90, cuda="12.1").emulator_fail(LOAD, NO_PTX_COMPILER, 0, -1)
    folder = fake.install_ptx()
    assert warp_rnnt.backend(GPU) == "portable"
    message = slow_path()
    assert "ptx: the driver cannot compile its PTX" in message
    assert advises(message, "cu121")

    loader._resolved.clear()
    (folder / "manifest.json").unlink()
    assert "ptx: its manifest.json cannot be read" in slow_path()


def test_the_packages_ptx_is_no_use_to_amd(fake, pretend):
    pretend("gfx942", hip="6.2.0")
    fake.install_ptx()
    assert advises(slow_path(), "rocm64")


@pytest.mark.filterwarnings("error")
def test_naming_the_packages_ptx_silences_the_notice(fake, pretend, monkeypatch):
    pretend(90, cuda="12.1")
    fake.install_ptx()
    fake.install("cu121")
    monkeypatch.setenv("WARP_RNNT_VARIANT", "ptx")
    assert loader.library_for(GPU) is not None
    assert warp_rnnt.backend(GPU) == "ptx"


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def leave_only_the_record(folder):
    folder.rename(folder.with_name(f"{folder.name}-{VERSION}.dist-info"))


DAMAGE = {
    "it is version 0.9.0": lambda put: put(version="0.9.0"),
    "it has ABI 1,": lambda put: put(abi=1, files=None),
    "truncated": lambda put: rewrite(put() / "kernels.fatbin", lambda data: data[:20]),
    "checksum": lambda put: rewrite(put() / "kernels.fatbin", lambda data: data[:-1] + b"x"),
    "kernels.fatbin cannot be read": lambda put: (put() / "kernels.fatbin").unlink(),
    "manifest.json cannot be read": lambda put: (put() / "manifest.json").unlink(),
    "not valid JSON": lambda put: (put() / "manifest.json").write_text("{"),
    '"targets" must be': lambda put: put(targets=5),
    '"files" must be file names': lambda put: put(files={"../x": {"size": 1, "crc32": 1}}),
    '"files" must be a JSON object': lambda put: put(files=None),
    "its manifest is that of cu124": lambda put: put(variant="cu124"),
    "is missing": lambda put: leave_only_the_record(put()),
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_damaged_variant_is_skipped_with_its_reason(fake, pretend, reason):
    driver = pretend(90, cuda="13.0")
    DAMAGE[reason](lambda **changes: fake.install("cu121", **changes))
    message = slow_path()
    # A driver takes no size, and would read past the end of a truncated file.
    assert driver.emulator_last_image() is None
    assert reason in message
    assert advises(message, "cu130")

    loader._resolved.clear()
    fake.install("cu118")
    assert reason in falls_back_to("cu118")


def test_code_that_the_driver_refuses_is_not_recommended_again(fake, pretend):
    pretend(90, cuda="12.1").emulator_fail(LOAD, WRONG_TARGET, 0, -1)
    fake.install("cu121")
    message = slow_path()
    assert "cu121: its kernels do not load on this GPU (" in message
    assert "CUDA_ERROR_NO_BINARY_FOR_GPU" in message
    assert command_in(message)[-4:] == ["--no-index", *FROM_FOLDER, f"warp-rnnt-cu124=={VERSION}"]


def test_ptx_is_nul_terminated(fake, pretend):
    pretend(53, cuda="10.2", driver=(10, 2))
    fake.install("cu102")
    assert warp_rnnt.backend(GPU) == "cu102"


def test_after_a_failed_compilation_of_ptx_comes_the_next_variant(fake, pretend):
    pretend(70, cuda="10.2").emulator_fail(LOAD, NO_PTX_COMPILER, 0, 1)
    fake.install("cu101")
    fake.install("cu102")
    message = falls_back_to("cu101")
    assert "cu102: the driver cannot compile its PTX" in message
    assert message.endswith("uninstall warp-rnnt-cu102.")


@pytest.mark.parametrize(
    ("card", "driver", "words"),
    [(70, (11, 4), "warp-rnnt-cu112=="), (70, (10, 2), "PTX compiler")],
)
def test_without_a_ptx_compiler_no_other_ptx_is_recommended(fake, pretend, card, driver, words):
    pretend(card, cuda="10.2", driver=driver).emulator_fail(LOAD, NO_PTX_COMPILER, 0, -1)
    fake.install("cu102")
    message = slow_path()
    assert words in message
    assert "warp-rnnt-cu101" not in message


def test_a_driver_that_lacks_a_function(fake, pretend, monkeypatch, tmp_path):
    pretend(90, cuda="12.1")
    lacking = private_copy(fake.root / DRIVER, tmp_path)
    ctypes.CDLL(str(lacking))
    monkeypatch.setattr(runtime, "driver_name", lambda build: str(lacking))
    fake.install("cu121")
    fake.install("cu124")
    message = slow_path()
    assert message.count("has no function cu") == 2
    assert "pip install" not in message
    assert "NVIDIA" in message.splitlines()[-1]


def test_a_full_gpu_is_tried_again_with_the_same_variant(fake, pretend, reads):
    driver = pretend(90, cuda="12.1")
    driver.emulator_fail(LOAD, OUT_OF_MEMORY, 0, -1)
    fake.install("cu121")
    fake.install("cu118")
    assert "Each call tries again" in slow_path()
    driver.emulator_fail(LOAD, OUT_OF_MEMORY, 0, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loader.library_for(GPU) is not None
    assert (warp_rnnt.backend(GPU), set(reads)) == ("cu121", {"cu121/kernels.fatbin"})


@pytest.mark.parametrize(("capturing", "expected"), [(False, "cu121"), (True, "portable")])
def test_torch_frees_its_cache_for_us_unless_it_is_capturing(
    fake, pretend, monkeypatch, capturing, expected
):
    driver = pretend(90, cuda="12.1")
    driver.emulator_fail(LOAD, OUT_OF_MEMORY, 0, -1)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: driver.emulator_fail(LOAD, 0, 0, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
    fake.install("cu121")
    assert warp_rnnt.backend(GPU) == expected


@pytest.mark.parametrize("reason", ["it is version 0.9.0", "checksum", "is missing"])
def test_a_bad_copy_does_not_hide_a_sound_one(fake, pretend, reason):
    pretend(90, cuda="12.1")
    DAMAGE[reason](lambda **changes: fake.install("cu121", **changes))
    fake.install("cu121", folder="later/warp_rnnt_cu121")
    assert warp_rnnt.backend(GPU) == "cu121"


def test_a_loaded_variant_can_be_replaced(fake, pretend):
    pretend(90, cuda="12.1")
    folder = fake.install("cu121")
    assert warp_rnnt.backend(GPU) == "cu121"
    shutil.rmtree(folder)  # which Windows refuses for a file that is open or mapped
    assert loader.library_for(GPU) is not None


def test_a_source_build_is_found(fake, pretend):
    pretend(90, cuda="12.1")
    fake.install("cu121")
    fake.install("cu118", folder="site/warp_rnnt/_lib", variant="source")
    assert warp_rnnt.backend(GPU) == "source"


@linux_only
def test_a_card_that_no_wheel_serves_gets_the_source_command(pretend):
    pretend(30, cuda="10.2", driver=(10, 2))
    words = slow_path().rpartition("run: ")[2].split()
    assert (words[0], words[-1]) == ("WARP_RNNT_BUILD=cuda", f"./warp_rnnt-{VERSION}.tar.gz")


def test_the_source_command_names_a_target_that_only_rocm_reports(fake, pretend):
    pretend("gfx1250-strict", hip="7.16.0")
    fake.install("rocm70")
    message = slow_path()
    assert "has no code for gfx1250-strict" in message
    assert "WARP_RNNT_BUILD=rocm PYTORCH_ROCM_ARCH=gfx1250-strict " in message
    assert "official ROCm build" not in message


def test_only_the_gpus_own_code_object_is_read(fake, pretend, reads):
    pretend("gfx90a:sramecc+:xnack-", "gfx1103", "gfx90c", hip="6.2.41133-dd7f95766")
    for name in ("rocm57", "rocm70", "cu121"):
        fake.install(name)
    (fake.install("rocm64") / "gfx906.co").unlink()
    assert [warp_rnnt.backend(device) for device in (GPU, SECOND_GPU)] == ["rocm64"] * 2
    assert reads == ["rocm64/gfx90a.co", "rocm64/gfx1103.co"]
    message = slow_path(torch.device("cuda", 2))
    assert "rocm64: has no code for gfx90c" in message
    assert "HSA_OVERRIDE" not in message


def test_a_newer_rocm_gets_the_newest_variant_if_it_can_load_it(fake, pretend):
    driver = pretend("gfx942", "gfx942", "gfx942", hip="8.1.0")
    fake.install("rocm64")
    assert advises(slow_path(), "rocm70")
    fake.install("rocm70")
    assert warp_rnnt.backend(SECOND_GPU) == "rocm70"
    driver.emulator_fail(b"hipModuleLoadData", WRONG_TARGET, 0, -1)
    assert "rocm70: its kernels do not load" in slow_path(torch.device("cuda", 2))


@linux_only
def test_an_old_rocm_torch_names_no_target_so_sysfs_is_read(fake, pretend):
    pretend(None, None, hip="5.4.22803")
    fake.amd(90006)
    fake.install("rocm57")
    assert warp_rnnt.backend(GPU) == "rocm57"
    assert "target could not be detected" in slow_path(SECOND_GPU)


def test_a_hip_runtime_that_torch_has_not_loaded_is_left_alone(fake, pretend):
    pretend("gfx942", hip="6.2.0", loaded=False)
    fake.install("rocm64")
    message = slow_path()
    assert "is not loaded in this process" in message
    assert "official ROCm build of torch" in message


def test_the_override(fake, pretend, monkeypatch):
    pretend(90, cuda="12.1")
    for name in ("cu121", "cu118", "rocm70"):
        fake.install(name)

    def under(value):
        loader._resolved.clear()
        monkeypatch.setenv("WARP_RNNT_VARIANT", value)
        return warp_rnnt.backend(GPU)

    unset = "remove the variable WARP_RNNT_VARIANT" if WINDOWS else "run: unset WARP_RNNT_VARIANT"
    assert under("cu118") == "cu118"
    assert under("cu130") == "portable"
    assert advises(slow_path(), "cu130")
    for value in ("cpu", "rocm64", "rocm70"):
        assert under(value) == "portable"
        message = slow_path()
        assert message.endswith(unset)
    assert "rocm70: needs a ROCm build of torch" in message
    with pytest.raises(ValueError, match="one of: cu101, "):
        under("cuda")


def test_threads_share_one_load_and_one_warning(fake, pretend):
    driver = pretend(90, 37, cuda="12.1")
    fake.install("cu121")
    start = threading.Barrier(8)

    def first_call(device):
        start.wait()
        return loader.library_for(device)

    with pytest.warns(warp_rnnt.SlowPathWarning) as caught, ThreadPoolExecutor(8) as pool:
        libraries = list(pool.map(first_call, [GPU, SECOND_GPU] * 4))
    assert len(caught) == 1
    assert libraries[0] is not None
    assert libraries == [libraries[0], None] * 4
    assert driver.emulator_modules() == 1


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_holds_the_lock(fake, pretend):
    import multiprocessing

    pretend(90, cuda="12.1")
    fake.install("cu121")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(warp_rnnt.backend(GPU) != "cu121")
    )
    with ThreadPoolExecutor(1) as other:
        lock = loader._lock
        other.submit(lock.acquire).result()
        child.start()
        other.submit(lock.release).result()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.fixture
def run_doctor(monkeypatch, capsys):
    """The doctor, with its worker in this process and a loss that is taken to be correct."""

    def run_worker(*arguments):
        with warnings.catch_warnings():
            worker.main(*arguments)
        lines = filter(None, capsys.readouterr().out.splitlines())
        return [json.loads(line) for line in lines], ""

    monkeypatch.setattr(worker, "_try_loss", lambda device: "")
    monkeypatch.setattr(doctor, "run_worker", run_worker)
    return lambda as_json=False: (doctor.run(as_json), capsys.readouterr().out)


def test_the_doctor_reports_what_the_loader_did(fake, pretend, run_doctor):
    pretend(90, 37, cuda="12.1")
    fake.install("cu121")
    fake.install("cu126")
    status, screen = run_doctor()
    assert status == 1
    for words in (
        "GPUs       sm_90, sm_37\n",
        "cu121: chosen, has machine code for sm_90 (cuda:0); has no code for sm_37 (cuda:1)",
        "cu126: fits, but cu121 is the better match",
        "cuda:0 (card 0, sm_90): correct, using cu121",
        "cuda:1 (card 1, sm_37): correct, using the slow path",
        "warp-rnnt-cu118 fits. To fix it, run: ",
    ):
        assert words in screen
    assert "PTX" not in screen


def test_the_doctor_says_when_ptx_is_compiled(fake, pretend, run_doctor):
    pretend(120, cuda="12.8")
    folder = fake.install("cu121")
    status, out = run_doctor(as_json=True)
    report = json.loads(out)
    assert (status, report["variants"][0]["location"]) == (0, str(folder / "kernels.fatbin"))
    assert "for sm_120. The driver must compile the PTX" in report["notes"][-1]
    assert advises(report["notes"][-1], "cu128")


def test_the_doctor_wants_no_fix_for_the_packages_ptx(fake, pretend, run_doctor):
    pretend(90, cuda="12.1")
    fake.install_ptx()
    status, screen = run_doctor()
    assert status == 0
    assert "cuda:0 (card 0, sm_90): correct, using ptx" in screen
    assert advises(screen, "cu121")


def test_the_doctor_reports_an_unusable_library_once(pretend, run_doctor):
    pretend(90, cuda="12.1")
    installed.LIBRARY.unlink()
    status, out = run_doctor(as_json=True)
    (fix,) = json.loads(out)["fixes"]
    assert (status, command_in(fix)[-1]) == (1, f"warp-rnnt=={VERSION}")
    assert "it is missing" in fix


@pytest.mark.skipif(not hasattr(torch.backends, "mps"), reason="needs a torch that knows MPS")
@pytest.mark.parametrize(
    ("torch_works", "loss_error", "status", "words"),
    [
        (False, "", 0, "torch lists mps, but cannot itself use it (RuntimeError: MPS backend out"),
        (True, "", 0, "mps: correct, using the slow path"),
        (True, "got cost nan", 1, "The loss failed on mps: got cost nan"),
    ],
)
def test_the_doctor_on_a_mac(
    pretend, run_doctor, monkeypatch, torch_works, loss_error, status, words
):
    def ones(size, device):
        if not torch_works:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes)")
        return torch.zeros(size)

    pretend()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(worker, "_try_loss", lambda on: loss_error if on.type == "mps" else "")
    found, screen = run_doctor()
    assert (found, words in screen) == (status, True), screen


def test_the_doctor_wants_no_fix_for_a_display_chip_beside_a_radeon(fake, pretend, run_doctor):
    pretend("gfx1100", "gfx90c", hip="6.4.0")
    fake.install("rocm64")
    status, screen = run_doctor()
    assert status == 0
    assert "cuda:1 is the processor's display chip" in screen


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


def library_error(device):
    for ask in (warp_rnnt.backend, loader.library_for):
        with pytest.raises(RuntimeError, match="library is unusable") as caught:
            ask(torch.device(device))
    return str(caught.value)


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "xla"])
def test_a_truncated_host_library(pretend, device):
    pretend(90, cuda="12.1")
    rewrite(installed.LIBRARY, lambda data: data[:5000])
    message = library_error(device)
    assert ("does not load" if WINDOWS else "is truncated") in message
    assert "--force-reinstall" in command_in(message)
    assert command_in(message)[-4:] == ["--no-index", *FROM_FOLDER, f"warp-rnnt=={VERSION}"]


def test_a_host_library_of_another_abi(pretend, monkeypatch):
    monkeypatch.setattr(host, "ABI_VERSION", 99)
    assert "but warp-rnnt needs ABI 99" in library_error("cpu")


def test_advice_uses_the_index_that_the_release_recorded(fake, pretend):
    driver = pretend(90, 90, cuda="12.1")
    fake.record_index("https://wheels.example/simple")
    assert command_in(slow_path()) == INSTALL
    fake.install("cu121")
    driver.emulator_fail(LOAD, WRONG_TARGET, 0, -1)
    page = "https://wheels.example/simple/warp-rnnt-cu124/"
    assert command_in(slow_path(SECOND_GPU))[-4:-1] == ["--no-index", "--find-links", page]
    page = "https://wheels.example/simple/warp-rnnt/"
    assert command_in(advice.repair_package())[-4:-1] == ["--no-index", "--find-links", page]


def test_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(advice, "WINDOWS", True)
    words = [r"C:\Program Files\python.exe", "x==1", "C:\\my wheels\\"]
    assert advice.shell_line(words) == r'"C:\Program Files\python.exe" x==1 "C:\my wheels\\"'
