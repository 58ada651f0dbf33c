"""The cross-built wheels pass the audit, and their CPU library is right under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import pytest

from pipeline import toolchain, wheels
from pipeline.archives import read_wheel
from pipeline.project import CSRC
from pipeline.system import run, write_tree

from .helpers import MATRIX, ONE_TARGET, pipeline

pytestmark = pytest.mark.toolchain


def test_the_cross_built_library_matches_the_reference(tmp_path):
    import torch
    from reference import Reference, random_batch

    assert shutil.which("qemu-aarch64"), "install qemu-user"
    done = pipeline("build", "cu130-aarch64", "--out", tmp_path, **ONE_TARGET)
    assert done.returncode == 0, done.stdout
    write_tree(tmp_path, read_wheel(tmp_path / wheels.wheel_name(None, "aarch64")))

    gxx = toolchain.cpu_compiler(MATRIX.base["aarch64"], "aarch64")
    library = tmp_path / "warp_rnnt/_lib/libwarp_rnnt_cpu.so"
    driver = [Path(__file__).with_name("one_loss.cpp"), library, "-o", tmp_path / "one_loss"]
    run([*gxx.command, *gxx.link_flags, f"-I{CSRC}", "-pthread", *driver])
    sysroot = run([*gxx.command, "-print-sysroot"]).strip()

    batch = random_batch([(60, 20)], 501)
    output = subprocess.check_output(
        ["qemu-aarch64", "-L", sysroot, tmp_path / "one_loss", "60", "20", "501"],
        input=batch.scores.numpy().tobytes() + batch.labels.numpy().tobytes(),
    )
    result = torch.frombuffer(bytearray(output), dtype=torch.float32)
    Reference(batch, from_logits=True).assert_matches(result[:1], result[1:].view_as(batch.scores))
