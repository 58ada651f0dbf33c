"""A source checkout that has not been built, and so hides an installed wheel."""

import json
import shutil

import pytest
from machines.fake_machine import PACKAGE

pytestmark = pytest.mark.slow


@pytest.fixture
def checkout(fake):
    folder = fake.root / "checkout"
    unbuilt = shutil.ignore_patterns("_lib")
    shutil.copytree(PACKAGE, folder / "warp_rnnt", ignore=unbuilt)
    (folder / "csrc").mkdir()
    (folder / "noxfile.py").touch()
    return folder


def test_the_warning_and_the_doctor_name_the_hidden_wheel(fake, checkout):
    done = fake.warp_rnnt("doctor", "--json", cwd=checkout)
    (fix,) = json.loads(done.stdout)["fixes"]
    code = "import torch; from warp_rnnt._install import loader as l; "
    warned = fake.run(fake.python, "-c", code + "l.library_for(torch.device('cpu'))", cwd=checkout)
    for message in (fix, warned.stderr):
        assert f"{checkout}, which is not built and hides the wheel" in message
        assert str(fake.site / "warp_rnnt") in message
        assert "reinstall" not in message


@pytest.mark.parametrize("command", ["select", "install"])
def test_with_no_wheel_the_advice_is_to_build(bare, checkout, command):
    del bare.env["PYTHONPATH"]
    done = bare.warp_rnnt(command, cwd=checkout)
    assert done.returncode == 2
    assert "which is not built.\nTo fix it, run there: python -m nox -s build" in done.stderr
