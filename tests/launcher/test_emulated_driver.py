"""The launcher against the emulated CUDA driver and HIP runtime. No GPU takes part."""

import ctypes
import gc
import mmap
import os
import re
import shutil
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from emulator import build, emulated_driver
from emulator.emulated_driver import IMAGES, PTX

from warp_rnnt._install import host

from . import launcher
from .launcher import Status

pytestmark = pytest.mark.skipif(not build.POSSIBLE, reason=build.NEEDS)
LOAD = {"cuda": "cuModuleLoadDataEx", "hip": "hipModuleLoadData"}
GET = {"cuda": "cuModuleGetFunction", "hip": "hipModuleGetFunction"}
LAUNCH = {"cuda": "cuLaunchKernel", "hip": "hipModuleLaunchKernel"}
ADDRESS = {"cuda": "cuMemHostGetDevicePointer_v2", "hip": "hipHostGetDevicePointer"}
OK = (0, "")


class Process:
    """A launcher and a driver that nothing has used yet. Copies of a library share no globals."""

    def __init__(self, kind, libraries, folder):
        self.kind = kind
        self.launcher = launcher.open_launcher(shutil.copy(libraries[0], folder))
        self.path = shutil.copy(libraries[1], folder)
        self.driver = emulated_driver.open_driver(self.path)

    def bind(self, path=None):
        return emulated_driver.bind(self.launcher, self.kind, path or self.path)

    def load(self, gpu=0, image=None):
        return emulated_driver.load(
            self.launcher, gpu, IMAGES[self.kind] if image is None else image
        )

    def launch(self, gpu=0, stream=None, kernel=0, blocks=1, threads=32):
        return self.launcher.test_launch(gpu, stream, kernel, blocks, threads)

    def fail(self, call, error, after=0, times=1):
        self.driver.emulator_fail(call.encode(), error, after, times)

    def make_current(self, gpu):
        if self.kind == "hip":
            assert self.driver.hipSetDevice(gpu) == 0
            return
        context = ctypes.c_void_p()
        assert self.driver.cuInit(0) == 0
        assert self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu) == 0
        assert self.driver.cuCtxPushCurrent_v2(context) == 0

    def push_new_context(self, gpu, green):
        context = self.driver.emulator_new_context(gpu, green)
        assert self.driver.cuInit(0) == 0
        assert self.driver.cuCtxPushCurrent_v2(ctypes.c_void_p(context)) == 0
        return context

    def current_context(self):
        context = ctypes.c_void_p()
        assert self.driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def device_address(self, pinned, gpu=0):
        address = ctypes.c_void_p(1)
        return self.launcher.test_device_address(gpu, pinned, ctypes.byref(address)), address.value

    def thread_settings(self):
        """What torch would find: its device in each API, its capture mode, and any error left."""
        device = ctypes.c_int()
        self.driver.hipGetDevice(ctypes.byref(device))
        mode, error = self.driver.emulator_capture_mode(), self.driver.hipGetLastError()
        return max(self.driver.emulator_cuda_gpu(), 0), device.value, mode, error


@pytest.fixture(scope="module")
def libraries():
    return launcher.compiled(), build.idle_driver()


@pytest.fixture(scope="module")
def kernels():
    return launcher.kernel_names()


@pytest.fixture(params=["cuda", "hip"])
def kind(request):
    return request.param


@pytest.fixture
def unbound(kind, libraries, tmp_path):
    return Process(kind, libraries, tmp_path)


@pytest.fixture
def process(unbound):
    assert unbound.bind() == OK
    return unbound


def only(kind):
    return pytest.mark.parametrize("kind", [kind])


def test_statuses_are_the_header_s_and_each_has_its_own_text(unbound):
    header = (launcher.CSRC / "abi/gpu.h").read_text()
    declared = {name: int(value) for name, value in re.findall(r"WRNNT_(\w+) = (-\d+)", header)}
    assert declared == {status.name: status.value for status in Status}
    texts = {unbound.launcher.test_status_text(status) for status in [*Status, -99]}
    assert len(texts) == len(Status) + 1


def test_a_driver_that_is_not_in_the_process_is_not_loaded(unbound, tmp_path):
    path = str(shutil.copy(unbound.path, tmp_path / "second.so"))
    assert unbound.bind(path) == (Status.NO_DRIVER, f"{path} is not loaded in this process")
    with pytest.raises(OSError):
        ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    assert unbound.load()[0] == Status.NO_DRIVER
    assert unbound.launch() == Status.NOT_LOADED


def test_each_missing_function_is_named(unbound, tmp_path):
    calls = launcher.driver_calls(unbound.kind)
    assert len(calls) > 10
    with open(unbound.path, "rb") as file:
        whole = file.read()
    for call in calls:
        path = tmp_path / f"without-{call}.so"
        path.write_bytes(whole.replace(f"{call}\0".encode(), f"{call[:-1]}_\0".encode()))
        ctypes.CDLL(str(path))
        assert unbound.bind(path) == (Status.MISSING_SYMBOL, f"{path} has no function {call}")
    assert unbound.bind() == OK


def test_one_driver_serves_a_process(process, tmp_path):
    assert process.bind() == OK
    other = str(shutil.copy(process.path, tmp_path / "second.so"))
    ctypes.CDLL(other)
    assert process.bind(other)[0] == Status.OTHER_DRIVER
    assert process.load() == OK
    assert process.driver.emulator_modules() == 1


def test_each_kernel_is_launched_by_its_own_name(process, kernels):
    assert process.load() == OK
    launched = []
    for index in range(len(kernels)):
        assert process.launch(kernel=index) == 0
        launched.append(process.driver.emulator_last_kernel().decode())
    assert launched == kernels != []


@pytest.mark.parametrize("current", [None, 0, 1, 2])
def test_any_context_may_be_current_and_stays_so(process, current):
    if current is not None:
        process.make_current(current)
    before = process.thread_settings()
    assert process.load(gpu=1) == OK
    assert process.thread_settings() == before
    assert process.launch(gpu=1) == 0
    assert process.driver.emulator_last_gpu() == 1
    assert process.thread_settings() == before
    assert process.launch(gpu=0) == Status.NOT_LOADED


@only("cuda")
@pytest.mark.parametrize(("gpu", "kept"), [(0, 0), (1, -1)])
def test_a_thread_with_no_context_keeps_only_that_of_torch_s_current_device(process, gpu, kept):
    def on_a_new_thread():
        return process.launch(gpu), process.driver.emulator_cuda_gpu()

    assert process.load(gpu) == OK
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(on_a_new_thread).result() == (0, kept)


@only("cuda")
@pytest.mark.parametrize("loaded_first", [True, False])
def test_a_green_context_gets_the_launches_of_its_own_gpu(process, loaded_first):
    if loaded_first:
        assert process.load(gpu=1) == OK
    green = process.push_new_context(gpu=1, green=True)
    if not loaded_first:
        assert process.load(gpu=1) == OK
    assert process.launch(gpu=1) == 0
    assert process.driver.emulator_last_context() == green

    assert (process.load(gpu=2), process.launch(gpu=2)) == (OK, 0)
    assert process.driver.emulator_last_gpu() == 2
    assert process.current_context() == green


@only("cuda")
def test_autograd_s_thread_uses_the_primary_context_as_torch_does_there(process):
    process.make_current(0)
    primary = process.current_context()
    process.push_new_context(gpu=0, green=True)
    assert process.load() == OK
    with ThreadPoolExecutor(1) as pool:
        backward = pool.submit(lambda: (process.launch(), process.driver.emulator_last_context()))
    assert backward.result() == (0, primary)


@only("cuda")
def test_another_library_s_context_is_an_error_and_not_a_race(process):
    assert process.load() == OK
    theirs = process.push_new_context(gpu=0, green=False)
    assert process.launch() == Status.OTHER_CONTEXT
    assert b"primary context" in process.launcher.test_status_text(Status.OTHER_CONTEXT)
    assert (process.driver.emulator_launches(), process.current_context()) == (0, theirs)


def test_pinned_memory_has_the_address_that_the_driver_gives(process):
    memory = ctypes.create_string_buffer(64)
    pinned, before = ctypes.addressof(memory), process.thread_settings()
    assert process.device_address(pinned, gpu=1) == (Status.NOT_LOADED, None)
    assert process.load(gpu=1) == OK
    assert process.device_address(None, gpu=1) == (0, None)
    assert process.device_address(pinned, gpu=1) == (0, pinned)

    process.driver.emulator_register(pinned, len(memory))
    status, moved = process.device_address(pinned, gpu=1)
    assert status == 0 and moved not in (None, pinned)
    assert process.device_address(pinned + 8, gpu=1) == (0, moved + 8)
    process.fail(ADDRESS[process.kind], 1)
    assert process.device_address(pinned, gpu=1)[0] == 1
    assert process.thread_settings() == before


@only("hip")
def test_the_runtime_is_torch_s_though_another_has_hip_s_name(unbound, monkeypatch):
    import torch

    from warp_rnnt._install import runtime
    from warp_rnnt._install.selection.machine import Torch

    # A copy in torch's wheel need not have the usual name, which the system's copy then answers to.
    other = emulated_driver.open_driver(build.idle_driver("libamdhip64.so.6"))
    own = build.idle_driver("libamdhip64-of-torch.so")
    linking = ["-Wl,--no-as-needed", str(own), f"-Wl,-rpath,{own.parent}"]
    extension = build.shared_library("_C.so", [("tests/emulator/idle.cpp", [])], linking)
    ctypes.CDLL(str(extension))
    monkeypatch.setattr(torch._C, "__file__", str(extension))

    host.bind_driver(unbound.launcher, "rocm", runtime.driver_name(Torch("2.6.0", None, (6, 2))))
    assert (unbound.load(), unbound.launch()) == (OK, 0)
    assert (emulated_driver.open_driver(own).emulator_launches(), other.emulator_launches()) == (
        1,
        0,
    )


@only("hip")
def test_an_image_that_spans_two_mappings_is_loaded_from_a_lasting_copy(process):
    size = 8 * mmap.PAGESIZE
    image = struct.pack("<4s36xQ10xHH2x", b"\x7fELF", size - 64, 64, 1).ljust(size, b"x")
    # Advice about one page splits its mapping, as another library's can split the heap.
    start = ctypes.cast(image, ctypes.c_void_p).value
    page = ctypes.c_void_p(start // mmap.PAGESIZE * mmap.PAGESIZE + 4 * mmap.PAGESIZE)
    assert ctypes.CDLL(None).madvise(page, ctypes.c_size_t(1), mmap.MADV_DONTDUMP) == 0
    assert process.load(image=image)[0] == Status.DAMAGED_IMAGE

    host.load_image(process.launcher, 0, image)
    gc.collect()
    kept = process.driver.emulator_last_image()
    assert kept != start and ctypes.string_at(kept, size) == image
    assert process.launch() == 0


def test_new_threads_bind_load_and_launch_at_once(unbound):
    start = threading.Barrier(6)

    def work(gpu):
        start.wait()
        before = unbound.thread_settings()
        assert (unbound.bind(), unbound.load(gpu)) == (OK, OK)
        stream = unbound.driver.emulator_new_stream(gpu)
        for _ in range(100):
            assert unbound.launch(gpu, stream) == 0
        assert unbound.thread_settings() == before
        return unbound.driver.emulator_last_gpu()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, [0, 1, 2] * 2)) == [0, 1, 2] * 2
    assert unbound.driver.emulator_launches() == 600


def test_the_caller_s_stream_is_used(process):
    assert process.load(gpu=2) == OK
    for stream in (process.driver.emulator_new_stream(2), None):
        assert process.launch(2, stream) == 0
        assert process.driver.emulator_last_stream() == stream


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "parent_used_gpu", "expected"),
    [("cuda", False, 0), ("hip", False, 0), ("cuda", True, Status.BAD_GPU)],
)
def test_a_forked_child(process, parent_used_gpu, expected):
    if parent_used_gpu:
        assert process.load() == OK
    child = os.fork()
    if child == 0:
        try:
            os._exit(abs(process.load()[0] or process.launch()))
        finally:
            os._exit(99)
    assert os.waitpid(child, 0)[1] == -expected << 8


def test_a_first_call_inside_a_graph_capture(process):
    before = process.thread_settings()
    process.driver.emulator_begin_capture()
    assert (process.load(), process.launch()) == (OK, 0)
    assert process.driver.emulator_end_capture()
    assert process.thread_settings() == before


@only("cuda")
def test_a_failed_jit_gives_its_log_and_the_next_image_loads(process):
    process.fail(LOAD["cuda"], 218)
    status, message = process.load(image=PTX)
    assert status == Status.JIT_FAILED
    assert message.endswith("(CUDA_ERROR_INVALID_PTX); ptxas: line 1 is wrong")
    assert (process.load(image=PTX), process.launch()) == (OK, 0)


@pytest.mark.parametrize(
    ("kind", "call", "error", "status", "words"),
    [
        ("cuda", "cuInit", 100, Status.BAD_GPU, "use this GPU: no device"),
        ("cuda", "cuDevicePrimaryCtxRetain", 2, Status.TRY_AGAIN, "out of memory"),
        ("cuda", "cuDevicePrimaryCtxRetain", 46, Status.TRY_AGAIN, "device busy"),
        ("cuda", "cuCtxPushCurrent_v2", 700, Status.REFUSED_IMAGE, "illegal address"),
        ("cuda", LOAD["cuda"], 200, Status.DAMAGED_IMAGE, "invalid image"),
        ("cuda", LOAD["cuda"], 209, Status.REFUSED_IMAGE, "CUDA_ERROR_NO_BINARY_FOR_GPU"),
        ("cuda", LOAD["cuda"], 221, Status.JIT_FAILED, "no JIT compiler"),
        ("cuda", LOAD["cuda"], 222, Status.JIT_FAILED, "unsupported PTX"),
        ("cuda", LOAD["cuda"], 12345, Status.REFUSED_IMAGE, "the driver does not know"),
        ("cuda", GET["cuda"], 2, Status.TRY_AGAIN, "load the kernel wrnnt_"),
        ("cuda", "cuFuncGetAttribute", 209, Status.REFUSED_IMAGE, "load the kernel wrnnt_"),
        ("hip", "hipGetDevice", 100, Status.BAD_GPU, "use this GPU: no device"),
        ("hip", LOAD["hip"], 2, Status.TRY_AGAIN, "out of memory"),
        ("hip", LOAD["hip"], 200, Status.DAMAGED_IMAGE, "invalid image"),
        ("hip", LOAD["hip"], 209, Status.REFUSED_IMAGE, "hipErrorNoBinaryForGpu"),
        ("hip", LOAD["hip"], 218, Status.REFUSED_IMAGE, "invalid kernel file"),
        ("hip", GET["hip"], 12345, Status.REFUSED_IMAGE, "unknown error"),
    ],
)
def test_a_failed_load_is_explained_and_changes_nothing(process, call, error, status, words):
    before = process.thread_settings()
    process.fail(call, error)
    result = process.load(gpu=1)
    assert result[0] == status and words in result[1], result
    assert process.thread_settings() == before
    assert process.driver.emulator_modules() == 0
    assert process.launch(gpu=1) == Status.NOT_LOADED
    assert (process.load(gpu=1), process.launch(gpu=1)) == (OK, 0)


def test_the_last_kernel_is_missed_at_once_and_the_earlier_image_stays(process, kernels):
    assert process.load() == OK
    process.fail(GET[process.kind], 500, after=len(kernels) - 1)
    status, message = process.load()
    assert status == Status.DAMAGED_IMAGE and f"kernel {kernels[-1]}:" in message
    assert process.launch(kernel=len(kernels) - 1) == 0


def test_a_full_gpu_is_worth_another_try(process):
    process.driver.emulator_set_free_mebibytes(0)
    status, message = process.load()
    assert status == Status.TRY_AGAIN and "memory" in message
    process.driver.emulator_set_free_mebibytes(1)
    assert (process.load(), process.launch()) == (OK, 0)


@pytest.mark.parametrize("gpu", [-1, 3, 128])
def test_a_gpu_that_is_not_there(process, gpu):
    before = process.thread_settings()
    assert process.load(gpu)[0] == Status.BAD_GPU
    assert process.launch(gpu) == Status.NOT_LOADED
    assert process.thread_settings() == before


def test_a_long_message_is_cut_to_fit(unbound):
    buffer = ctypes.create_string_buffer(b"#" * 16)
    assert unbound.launcher.wrnnt_gpu_bind(0, b"libabsent.so", buffer, 8) == Status.NO_DRIVER
    assert buffer.raw == b"libabse\0########\0"


def test_a_failed_launch_gives_the_driver_s_error_and_leaves_none_for_torch(process):
    assert process.load(gpu=1) == OK
    before = process.thread_settings()
    process.fail(LAUNCH[process.kind], 700)
    assert process.launch(gpu=1) == 700
    assert process.launcher.test_status_text(700) == b"illegal address"
    assert process.thread_settings() == before


@only("hip")
def test_torch_s_earlier_error_is_not_taken_for_ours(process):
    assert process.driver.hipSetDevice(7) != 0
    assert (process.load(), process.launch()) == (OK, 0)


@pytest.mark.parametrize(("kind", "most"), [("cuda", 2**31 - 1), ("hip", 2**24 - 1)])
def test_the_limits_of_a_grid(process, most):
    assert process.load() == OK
    assert process.launch(blocks=0) == 0
    assert process.launch(blocks=most + 1, threads=256) == Status.TOO_MANY_BLOCKS
    assert process.launch(blocks=2**32 + 1, threads=256) == Status.TOO_MANY_BLOCKS
    assert process.driver.emulator_launches() == 0
    assert process.launch(blocks=most, threads=256) == 0


def test_each_gpu_has_its_own_limit_on_threads(process):
    assert process.load(gpu=0) == OK
    process.driver.emulator_limit_threads(256)
    assert process.load(gpu=1) == OK
    assert [process.launcher.test_max_threads(gpu, 0) for gpu in (0, 1)] == [1024, 256]
