"""The launcher against a real driver. Each test needs a new process: see first_use.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import needs_torch

from .launcher import Status

pytestmark = pytest.mark.gpu
alone = pytest.mark.skipif(
    "PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself, so run it with -n 0"
)


def first_use(name, **variables):
    import warp_rnnt

    folders = [str(Path(warp_rnnt.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, str(Path(__file__).with_name("first_use.py")), name],
        env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(filter(None, folders))},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "name",
    [
        "on_threads_with_no_context",
        "with_cublas_next_on_autograd_s_thread",
        "on_a_side_stream",
        "on_a_device_that_is_not_current",
        "inside_a_graph_capture",
        "in_a_forked_child",
    ],
)
def test_the_first_call_gives_the_right_loss(name):
    import torch

    if "not_current" in name and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first_use(name)


@pytest.mark.parametrize(
    ("name", "method"),
    [("in_a_green_context", "set_context"), ("on_a_green_context_s_stream", "Stream")],
)
def test_a_loss_waits_for_torch_s_work_in_a_green_context(name, method):
    import torch

    green = pytest.importorskip("torch.cuda.green_contexts")
    if torch.version.hip or not green.SUPPORTED or not hasattr(green.GreenContext, method):
        pytest.skip(f"this torch has no GreenContext.{method}")
    first_use(name)


@needs_torch(2, 2, "pinning by registering")
def test_kernels_reach_memory_that_torch_pinned_by_registering():
    setting = "pinned_use_cuda_host_register:True"
    assert "labels" in first_use("with_registered_pinned_memory", PYTORCH_CUDA_ALLOC_CONF=setting)


def test_bad_images_are_explained_and_harm_nothing():
    import torch

    if torch.version.hip:
        pytest.skip("PTX is NVIDIA's")
    answers = first_use("after_bad_images")
    print(answers)
    assert {name: status for name, (status, _) in answers.items()} == {
        "bad PTX": Status.JIT_FAILED,
        "PTX from the future": Status.JIT_FAILED,
        "other kernels": Status.DAMAGED_IMAGE,
    }
    assert "no_such_instruction" in answers["bad PTX"][1]
    assert "the kernel wrnnt_" in answers["other kernels"][1]


@alone
def test_a_load_on_a_full_gpu_is_tried_again():
    if first_use("on_a_full_gpu") != "portable":
        pytest.skip("the driver found room for the kernels on a full GPU")
