"""Ways for a new process to first use a real GPU. Run as: python first_use.py NAME"""

import ctypes
import json
import math
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

import warp_rnnt
from warp_rnnt._install import loader

FRAMES, LABELS, VOCABULARY = 4, 2, 5
# With equal logits, each of the C(5, 2) paths has 6 arcs of probability 1/5.
COST = 6 * math.log(5) - math.log(10)


def batch(device="cuda:0"):
    logits = torch.zeros(1, FRAMES, LABELS + 1, VOCABULARY, device=device, requires_grad=True)
    rest = [torch.tensor([x], dtype=torch.int32, device=device) for x in ([1, 2], FRAMES, LABELS)]
    return (logits, *rest)


def loss(inputs):
    return warp_rnnt.rnnt_loss(*inputs, from_logits=True, check=False)


def step(inputs, incoming):
    """No torch kernel runs in it, so ours is the first GPU work on autograd's thread."""
    costs = loss(inputs)
    return costs, torch.autograd.grad(costs, inputs[0], incoming)[0]


def verify(costs, gradient):
    assert abs(costs.item() - COST) < 1e-5, costs
    expected = step(batch("cpu"), torch.ones(1))[1]
    assert (gradient.cpu() - expected).abs().max() < 1e-6, gradient


def ready(device="cuda:0"):
    arguments = batch(device), torch.ones(1, device=device)
    torch.cuda.synchronize(device)
    return arguments


def on_threads_with_no_context():
    arguments = ready()
    with ThreadPoolExecutor(2) as pool:
        first = list(pool.map(lambda _: step(*arguments), range(2)))
    # torch has memory at hand by now, so nothing that it does gives this thread a context.
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(step, *arguments).result()
    for result in (*first, later):
        verify(*result)


def with_cublas_next_on_autograd_s_thread():
    warnings.filterwarnings("error", ".*no current CUDA context")
    inputs, incoming = ready()
    weight = torch.zeros(VOCABULARY, VOCABULARY, device="cuda", requires_grad=True)
    torch.autograd.grad(loss((inputs[0] @ weight, *inputs[1:])), weight, incoming)


def on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        verify(*step(*ready()))


def on_a_device_that_is_not_current():
    verify(*step(*ready("cuda:1")))
    assert torch.cuda.current_device() == 0


def after_slow_work(inputs, incoming):
    """Its logits are NaN for any kernel that does not wait for torch's."""
    for _ in range(3):  # the first also loads the kernels, which may wait for the GPU
        inputs[0].detach().fill_(math.nan)
        torch.cuda._sleep(100_000_000)
        inputs[0].detach().zero_()
        verify(*step(inputs, incoming))


def in_a_green_context():
    arguments = ready()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    # torch does not carry the context to autograd's thread, and so races with itself there.
    with torch.autograd.set_multithreading_enabled(False):
        after_slow_work(*arguments)
    green.pop_context()
    torch.cuda.synchronize()
    del green
    after_slow_work(*arguments)


def on_a_green_context_s_stream():
    arguments = ready()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(green.Stream()):
        after_slow_work(*arguments)


def with_registered_pinned_memory():
    """Run with an allocator that pins by registering. Kernels read and write such memory here."""
    (logits, *integers), incoming = ready()
    for rest in integers, [x.cpu() for x in integers]:
        costs = warp_rnnt.rnnt_loss(logits, *rest, from_logits=True)
        verify(costs, torch.autograd.grad(costs, logits, incoming)[0])
    try:
        warp_rnnt.rnnt_loss(logits, integers[0] + VOCABULARY, *integers[1:], from_logits=True)
    except ValueError as error:
        return str(error)


def inside_a_graph_capture():
    graph = torch.cuda.CUDAGraph()
    arguments = ready()
    with torch.cuda.graph(graph):
        result = step(*arguments)
    graph.replay()
    verify(*result)


def in_a_forked_child():
    with torch.no_grad():  # autograd would start the driver
        assert abs(loss(batch("cpu")).item() - COST) < 1e-5
    child = os.fork()
    if child == 0:
        verify(*step(*ready()))
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def after_bad_images():
    arguments = ready()
    library = loader.library_for(torch.device("cuda", 0))
    header = b".version 6.4\n.target sm_50\n.address_size 64\n"
    images = {
        "bad PTX": header + b".visible .entry broken() { no_such_instruction; }\n\0",
        "PTX from the future": header.replace(b"6.4", b"99.9") + b"\0",
        "other kernels": header + b".visible .entry other() { ret; }\n\0",
    }
    answers = {}
    for name, image in images.items():
        message = ctypes.create_string_buffer(1024)
        status = library.wrnnt_gpu_load(0, image, message, len(message))
        answers[name] = status, message.value.decode()
    verify(*step(*arguments))
    return answers


def on_a_full_gpu():
    arguments = ready()
    held, size = [], 1 << 36
    while size >= 1 << 20:
        try:
            held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except RuntimeError:
            size //= 2
    while_full = warp_rnnt.backend("cuda:0")
    held.clear()
    torch.cuda.empty_cache()
    deadline = time.monotonic() + 30
    while warp_rnnt.backend("cuda:0") == "portable" and time.monotonic() < deadline:
        time.sleep(0.1)
    verify(*step(*arguments))
    return while_full


if __name__ == "__main__":
    warnings.simplefilter("error", warp_rnnt.SlowPathWarning)
    print(json.dumps(globals()[sys.argv[1]]()))
