"""Installing and first use on a real GPU. It needs a built variant for it, and no network."""

import json

import pytest

pytestmark = pytest.mark.gpu

PRELUDE = """
import json, warnings, torch, warp_rnnt
from concurrent.futures import ThreadPoolExecutor

logits = torch.zeros(1, 4, 3, 5, device="cuda")
rest = [torch.tensor([x], dtype=torch.int32, device="cuda") for x in ([1, 2], 4, 2)]
def loss(_=None):
    return warp_rnnt.rnnt_loss(logits, *rest, from_logits=True)
"""
FIRST_CALLS = {
    "from two threads": """
with ThreadPoolExecutor(2) as pool:
    costs = list(pool.map(loss, range(2)))
""",
    "inside a graph capture": """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    costs = [loss()]
graph.replay()
""",
}
REPORT = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    exec({calls!r})
ours = [str(w.message) for w in caught if str(w.message).startswith("warp_rnnt ")]
print(json.dumps([warp_rnnt.backend("cuda"), [cost.item() for cost in costs], ours]))
"""


def first_use(environment, how="from two threads"):
    """Check a new process's first losses, and return its back end and its warnings."""
    output = environment.run(
        environment.python, "-c", PRELUDE + REPORT.format(calls=FIRST_CALLS[how])
    )
    backend, costs, warned = json.loads(output.splitlines()[-1])
    assert costs == [pytest.approx(7.354042, rel=1e-6)] * len(costs)
    return backend, warned


def doctor(environment, status):
    report = json.loads(environment.warp_rnnt("doctor", "--json", status=status))
    assert [device["error"] for device in report["devices"]] == [None] * len(report["devices"])
    return report


def test_auto_installs_a_variant_that_runs(dist, environment):
    environment.pip("install", "--no-index", "--no-cache-dir", "-f", dist, "warp-rnnt-auto")
    report = doctor(environment, status=0)
    chosen = report["devices"][1]["backend"]
    assert (environment.packages / f"warp_rnnt_{chosen}").is_dir()
    for how in FIRST_CALLS:
        assert first_use(environment, how) == (chosen, [])

    stored = environment.folder / "report.json"
    stored.write_text(json.dumps(report))
    replayed = json.loads(environment.warp_rnnt("select", "--json", "--machine", stored))
    live = json.loads(environment.warp_rnnt("select", "--json"))
    assert replayed["variant"] == live["variant"] is not None
    print(environment.warp_rnnt("doctor"))


def test_the_base_wheel_alone_runs_on_the_gpu_and_install_adds_machine_code(dist, environment):
    environment.pip("install", "--no-index", "-f", dist, "warp-rnnt")
    assert not any(environment.packages.glob("warp_rnnt_*"))
    for how in FIRST_CALLS:
        backend, (notice,) = first_use(environment, how)
        assert backend == "ptx"
        assert "must compile the PTX" in notice
    assert doctor(environment, status=0)["devices"][1]["backend"] == "ptx"  # checks a gradient too
    print(notice)

    environment.warp_rnnt("install", "-f", dist)
    chosen, warned = first_use(environment)
    assert warned == []

    for code in (environment.packages / f"warp_rnnt_{chosen}").iterdir():
        if code.name != "manifest.json":
            code.write_bytes(code.read_bytes()[:50_000])
    backend, (warning,) = first_use(environment)
    assert backend == "ptx"
    assert "truncated" in warning

    environment.env["WARP_RNNT_VARIANT"] = "cpu"
    backend, (warning,) = first_use(environment)
    assert backend == "portable"
    assert "slow path" in warning
