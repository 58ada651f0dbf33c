"""The CPU library works with OpenMP's thread binding, and stops at Ctrl-C."""

import os
import subprocess
import sys

import pytest
from harness import needs_torch

pytestmark = [pytest.mark.large, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

# Prints the cores that the threads which work during a loss may run on.
BOUND_THREADS = """
import os, pathlib, threading, torch, warp_rnnt

batch = torch.zeros(8, 100, 41, 400), torch.ones(8, 40).int(), *torch.tensor([[100] * 8, [40] * 8])
cores, done = set(), threading.Event()

def watch():
    own = os.readlink("/proc/thread-self").split("/")[-1]
    while not done.wait(0.001):
        for task in set(os.listdir("/proc/self/task")) - {own} - openmp:
            try:
                if ") R " in pathlib.Path("/proc/self/task", task, "stat").read_text():
                    cores.update(os.sched_getaffinity(int(task)))
            except OSError:  # The thread has ended.
                pass

openmp = set(os.listdir("/proc/self/task")) - {str(os.getpid())}
watcher = threading.Thread(target=watch)
watcher.start()
for _ in range(200):
    warp_rnnt.rnnt_loss(*batch, from_logits=True)
    if len(cores) > 1:
        break
done.set()
watcher.join()
print(len(cores))
"""

# Prints the processor time from Ctrl-C to KeyboardInterrupt. Other programs' load does not count.
INTERRUPTED = """
import os, signal, sys, threading, time, torch
from warp_rnnt.compat.fast_rnnt import rnnt_loss_simple

signal.signal(signal.SIGINT, signal.default_int_handler)
am, lm = torch.zeros(1, 2000, 5000), torch.zeros(1, 1001, 5000)
am[..., 1] = lm[..., 2] = float(sys.argv[1])
symbols = torch.ones(1, 1000).long()
rnnt_loss_simple(lm[:, :2], am[:, :2], symbols[:, :1], 0)
due = time.process_time() + 0.4

def press_ctrl_c():
    while time.process_time() < due:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

threading.Thread(target=press_ctrl_c).start()
try:
    while True:
        rnnt_loss_simple(lm, am, symbols, 0)
except KeyboardInterrupt:
    print(time.process_time() - due)
"""


def output_of(script, *arguments, **variables):
    command = [sys.executable, "-c", script, *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **variables}
    return float(subprocess.check_output(command, env=environment, timeout=600))


def test_binding_openmps_threads_does_not_confine_ours_to_one_core():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    assert output_of(BOUND_THREADS, OMP_PROC_BIND="true", OMP_NUM_THREADS="2") > 1


@needs_torch(2, 0, "a fast matrix product")
@pytest.mark.parametrize("peak", ["0", "200"], ids=["flat", "products_underflow"])
def test_ctrl_c_ends_a_long_simple_loss(peak):
    assert output_of(INTERRUPTED, peak, OMP_NUM_THREADS="1") < 1
