"""What importing the package, and the first loss, cost."""

import json
import os
import subprocess
import sys

import pytest
from machines.fake_machine import linux_only

pytestmark = pytest.mark.slow

# torch's own first uses, such as starting autograd's thread, are paid before the clock starts.
# Importing the function is timed apart; whatever the call itself imports counts.
TIMED = """
import json, sys, time, torch
logits = torch.zeros(1, 4, 3, 5, device="cuda", requires_grad=True)
rest = [torch.tensor([x], dtype=torch.int32, device="cuda") for x in ([1, 2], 4, 2)]
(logits * 2).sum().backward()
(logits * 2).sum().backward()
start = time.perf_counter()
from warp_rnnt import rnnt_loss
importing = 1000 * (time.perf_counter() - start)
times = []
for _ in range(3):
    torch.cuda.synchronize()
    start = time.perf_counter()
    rnnt_loss(logits, *rest, from_logits=True).sum().backward()
    torch.cuda.synchronize()
    times.append(1000 * (time.perf_counter() - start))
from warp_rnnt._install import loader
search = loader.resolve(logits.device).search
print(json.dumps([search.loaded.variant.name, bool(search.loaded.by_ptx), importing, times]))
"""


@linux_only
def test_importing_the_package_loads_no_torch_and_no_library(fake):
    code = "import sys, warp_rnnt; print(*sys.modules); print(open('/proc/self/maps').read())"
    done = fake.run(fake.python, "-c", code)
    modules, _, mapped = done.stdout.partition("\n")
    ours = {name for name in modules.split() if name.startswith(("torch", "warp_rnnt"))}
    assert ours == {"warp_rnnt", "warp_rnnt._version"}
    assert "libcuda" not in mapped
    assert "libwarp_rnnt" not in mapped


def test_loading_imports_none_of_the_code_that_only_explains(fake):
    done = fake.run(fake.python, "-c", "import sys, warp_rnnt._install.gpu; print(*sys.modules)")
    ours = {name.split(".")[-1] for name in done.stdout.split() if name.startswith("warp_rnnt.")}
    assert "rules" in ours, done.stderr
    assert ours.isdisjoint({"advice", "choice", "explain", "probe", "repair"})


@pytest.mark.gpu
@pytest.mark.large
def test_a_first_call_through_machine_code_costs_under_50_ms_more(tmp_path):
    if "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("a timing needs the GPU to itself, so run it without xdist")
    extra = []
    for _ in range(3):
        printed = subprocess.check_output([sys.executable, "-c", TIMED], cwd=tmp_path)
        variant, by_ptx, importing, times = json.loads(printed.splitlines()[-1])
        print(f"{variant}: the import took {importing:.0f} ms, and calls {times} ms")
        if by_ptx:
            pytest.skip(f"{variant} has only PTX for this GPU")
        extra.append(times[0] - times[-1])
    assert min(extra) < 50
