"""What importing the package, and loading a variant, bring in."""

import subprocess
import sys

import pytest
from machines.fake_machine import linux_only

pytestmark = pytest.mark.slow


@linux_only
def test_importing_the_package_loads_no_torch_and_no_library(fake):
    # By each module's own name, since the package also answers to the names in old pickles.
    code = (
        "import sys, warp_rnnt; print(*(module.__name__ for module in sys.modules.values())); "
        "print(open('/proc/self/maps').read())"
    )
    done = fake.run(fake.python, "-c", code)
    modules, _, mapped = done.stdout.partition("\n")
    ours = {name for name in modules.split() if name.startswith(("torch", "warp_rnnt"))}
    assert ours == {"warp_rnnt", "warp_rnnt._version"}
    assert "libcuda" not in mapped
    assert "libwarp_rnnt" not in mapped


def test_after_torch_the_import_brings_the_loss_but_still_no_library():
    code = (
        "import sys, torch, warp_rnnt; from warp_rnnt._install import loader; "
        "print('rnnt_loss' in vars(warp_rnnt), len(loader._resolved))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["True", "0"]


def test_loading_imports_none_of_the_code_that_only_explains(fake):
    done = fake.run(fake.python, "-c", "import sys, warp_rnnt._install.gpu; print(*sys.modules)")
    ours = {name.split(".")[-1] for name in done.stdout.split() if name.startswith("warp_rnnt.")}
    assert "rules" in ours, done.stderr
    assert ours.isdisjoint({"advice", "choice", "probe"})
