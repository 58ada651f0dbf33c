"""`select --machine`: the files that it reads, and those that it refuses."""

import json

import pytest

from warp_rnnt._install.commands import main
from warp_rnnt._install.selection.machine import Machine, Torch, read_machine

L4 = {
    "os": "linux",
    "cpu": "x86_64",
    "gpus": ["sm_89"],
    "cuda_driver": "12.4",
    "torch": {"version": "2.1.0+cu121", "cuda": "12.1", "hip": None, "targets": ["sm_86"]},
}
TEXT = json.dumps(L4, indent=2)


@pytest.fixture
def select(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("WARP_RNNT_VARIANT", raising=False)

    def run(data):
        path = tmp_path / "machine.json"
        path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
        return (main(["select", "--json", "--machine", str(path)]), *capsys.readouterr())

    return run


def test_the_stored_form_is_read_and_written_unchanged():
    machine = read_machine(TEXT.encode())
    torch = Torch("2.1.0+cu121", (12, 1), None, ("sm_86",))
    assert machine == Machine("linux", "x86_64", ("sm_89",), (12, 4), torch)
    assert machine.to_json() == L4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends(select, encoding, newline):
    status, out, _ = select((TEXT + "\n").replace("\n", newline).encode(encoding))
    assert (status, json.loads(out)["variant"]) == (0, "cu121")
    assert out == select(L4)[1]


def test_spellings_that_mean_the_same(select):
    torch = {"version": "2.1.0+cu121", "cuda": "12.1.105", "targets": ["sm_86"]}
    loose = {**L4, "os": "Linux", "cpu": "AMD64", "gpus": [" SM_89"], "torch": torch}
    assert select(loose) == select(L4) == select({"machine": L4, "fixes": []})


@pytest.mark.parametrize(
    ("version", "build"),
    [
        ("2.1.0+cu118", "CUDA 11.8 build"),
        ("1.6.0+cu92", "CUDA 9.2 build"),
        ("2.8.0.dev20250401+cu128", "CUDA 12.8 build"),
        ("2.0.1+rocm5.4.2", "ROCm 5.4 build"),
        ("2.1.0+cpu", "CPU build"),
        ("2.1.0", "CPU build"),
        ("2.1.0a0+41361538.nv23.06", "GPU build, toolkit not known"),
        ("2.9.0+rocmsdk20251116", "GPU build, toolkit not known"),
    ],
)
def test_a_torch_that_is_known_only_by_its_version(select, version, build):
    explanation = json.loads(select({**L4, "torch": {"version": version}})[1])["explanation"]
    assert f"torch {version} ({build})" in explanation
    assert ("wrong build" in explanation) == build.startswith(("CPU", "ROCm"))


@pytest.mark.parametrize(
    "target", ["gfx11-generic", "gfx10-3-generic", "gfx9-4-generic:xnack-", "amdgcnspirv"]
)
def test_a_torch_with_a_target_that_serves_a_family(select, target):
    torch = {"version": "2.10.0", "hip": "7.1", "targets": ["gfx90a", target]}
    status, out, _ = select({"gpus": ["gfx1101"], "torch": torch})
    assert (status, json.loads(out)["variant"]) == (0, "rocm70")
    assert "itself has no code" not in out


def test_a_file_as_long_as_the_limit(select):
    data = json.dumps({**L4, "gpus": ["sm_89"] * 1000}).encode().ljust(2**20)
    assert select(data) == select(L4)


def test_no_variant_is_an_answer_too(select):
    status, out, _ = select({"os": "windows"})
    assert (status, json.loads(out)["variant"]) == (0, None)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"gpu": ["sm_89"]}, 'unknown key "gpu"; did you mean "gpus"?'),
        ({"gpus": "sm_89"}, '"gpus" must be a list'),
        ({"gpus": ["RTX 4090"]}, '"gpus" must be a list of targets'),
        ({"gpus": [89]}, '"gpus" must be'),
        ({"gpus": ["compute_89"]}, '"gpus" must be'),
        ({"cuda_driver": 12.1}, '"cuda_driver" must be'),
        ({"cuda_driver": "535.104.05"}, '"cuda_driver" must be the CUDA version'),
        ({"os": 1}, '"os" must be'),
        ({"os": "Ubuntu 22.04"}, '"os" must be one of linux, '),
        ({"cpu": "x86_64."}, '"cpu" must be what `uname -m` prints'),
        ({"cpu": "\x1b[2J"}, '"cpu" must be'),
        ({"torch": "2.1.0"}, '"torch" must be a JSON object'),
        ({"torch": {"cuda": "cu121"}}, '"torch.cuda" must be'),
        ({"torch": {"rocm": "6.2"}}, 'unknown key "torch.rocm"'),
        ({"torch": {"cuda": "12.1", "hip": "6.2"}}, '"torch.hip" must be absent'),
        ({"torch": {"targets": ["8.6"]}}, '"torch.targets" must be'),
        ({"machine": []}, '"machine" must be a JSON object'),
        ([L4], "must be a JSON object"),
        (b'{"os": "linux", "os": "windows"}', '"os" appears twice'),
        (b'{\n"os": "linux"\n"cpu": "x86_64"}', "line 3"),
        (b"", "not valid JSON at line 1, which is empty"),
        (b"```json\r\n{}\r\n```", 'line 1, which is "```json"'),
        (b"\x80\x81", "not valid JSON"),
        pytest.param(b"[" * 1_000_000, "limit of 32 levels", id="deeper than Python parses"),
        pytest.param(b"[" * 33 + b"]" * 33, "limit of 32 levels", id="deep"),
        pytest.param(b"[" * 32 + b"]" * 32, "must be a JSON object", id="not too deep"),
        pytest.param(b"{}".ljust(2**20 + 1), "limit of 1 MiB", id="long"),
    ],
)
def test_a_malformed_file_names_the_key(select, data, words):
    status, out, err = select(data)
    assert (status, out) == (2, "")
    assert "machine.json" in err
    assert words in err


def test_a_missing_file(tmp_path, capsys):
    assert main(["select", "--machine", str(tmp_path / "none.json")]) == 2
    assert "none.json: No such file" in capsys.readouterr().err
