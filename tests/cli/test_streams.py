"""The commands when their input, their output or the temporary folder fails."""

import os

import pytest
from machines.fake_machine import linux_only

pytestmark = pytest.mark.slow

# A read-only file system cannot be had without privileges, and root may write anywhere else.
WITHOUT_A_TEMPORARY_FOLDER = (
    "import sys, tempfile; tempfile._candidate_tempdir_list = lambda: ['no such folder']; "
    "from warp_rnnt._install.commands import main; sys.exit(main())"
)


@linux_only
def test_an_endless_machine_file(bare):
    with open("/dev/zero", "rb") as endless:
        for name in ("/dev/zero", "-"):
            done = bare.warp_rnnt("select", "--machine", name, stdin=endless)
            assert done.returncode == 2
            assert done.stderr == f"error: machine file {name}: it is over the limit of 1 MiB\n"


@pytest.mark.parametrize("command", ["select", "doctor", "--help"])
def test_a_closed_pipe(bare, command):
    reader, writer = os.pipe()
    os.close(reader)
    done = bare.warp_rnnt(command, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, "")


@linux_only
def test_a_full_disk(bare):
    with open("/dev/full", "wb") as full:
        done = bare.warp_rnnt("select", stdout=full)
    assert (done.returncode, done.stderr) == (2, "error: [Errno 28] No space left on device\n")


def test_no_writable_temporary_folder(bare):
    bare.nvidia(12040, 86)
    done = bare.run(bare.python, "-c", WITHOUT_A_TEMPORARY_FOLDER, "select")
    assert (done.returncode, done.stdout.split()[0]) == (0, "cu124")


@pytest.mark.parametrize(("code_page", "spelled"), [("cp437", "machiné"), ("cp866", r"machin\xe9")])
def test_a_legacy_code_page(bare, code_page, spelled):
    bare.env["PYTHONIOENCODING"] = code_page
    done = bare.warp_rnnt("doctor", encoding=code_page)
    assert (done.returncode, done.stderr) == (1, "")
    assert spelled in done.stdout
