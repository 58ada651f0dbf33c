"""python -m warp_rnnt run, with no toolkit. Each toolkit's own tests run it too."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import warp_rnnt

HAS_FUSE = hasattr(torch, "compiler")
pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and a shell")


def run(*command, folder=None):
    folders = [str(Path(warp_rnnt.__file__).parents[1]), *([str(folder)] if folder else [])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    command = [sys.executable, "-m", "warp_rnnt", "run", *command]
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_the_arguments_and_the_status_pass_through(dashes):
    words = ["--help", "--", "a b", "$HOME;*", ""]
    done = run(
        *dashes, sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(3)", *words
    )
    assert (done.returncode, done.stdout.strip(), done.stderr) == (3, str(words), "")


def test_a_python_that_imports_no_toolkit_loads_no_torch():
    done = run(sys.executable, "-c", "import sys; print('torch' in sys.modules)")
    assert done.stdout.split() == ["False"]


def test_a_spawned_worker_is_switched(tmp_path):
    (tmp_path / "k2.py").write_text("rnnt_loss = RaggedTensor = len")
    (tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "def work():\n"
        "    from k2 import RaggedTensor, rnnt_loss\n"
        "    print(rnnt_loss.__module__, RaggedTensor.__module__)\n"
        "if __name__ == '__main__':\n"
        "    worker = multiprocessing.get_context('spawn').Process(target=work)\n"
        "    worker.start(), worker.join()\n"
    )
    done = run(sys.executable, "train.py", folder=tmp_path)
    assert done.stdout.split() == ["warp_rnnt.compat.k2", "builtins"]
    assert "warp-rnnt: replaced k2's" in done.stderr


def test_speechbrain_1_0_keeps_its_default(tmp_path):
    (tmp_path / "speechbrain/nnet").mkdir(parents=True)
    (tmp_path / "speechbrain/__init__.py").touch()
    (tmp_path / "speechbrain/nnet/losses.py").write_text(
        "def transducer_loss(reduction='mean', use_torchaudio=True): ..."
    )
    program = "from speechbrain.nnet.losses import transducer_loss as f\n"
    program += "print(f.__module__, *f.__defaults__)"
    done = run(sys.executable, "-c", program, folder=tmp_path)
    assert done.stdout.split() == ["warp_rnnt.compat.speechbrain", "mean", "True"]


def test_the_users_own_modules_load_as_before(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'user'")
    (tmp_path / "model.py").write_text("Transducer = 7")
    program = "import model, sitecustomize; print(model.Transducer, sitecustomize.owner)"
    done = run(sys.executable, "-c", program, folder=tmp_path)
    assert (done.stdout.split(), done.stderr) == (["7", "user"], "")


def test_a_transducer_that_cannot_be_fused_is_reported(tmp_path):
    (tmp_path / "model.py").write_text("import torch\nclass Transducer(torch.nn.Module): ...")
    done = run(sys.executable, "-c", "import model; model.Transducer()", folder=tmp_path)
    assert done.returncode == 0
    assert ("is not fused" if HAS_FUSE else "needs torch 2.1") in done.stderr


def test_an_absent_toolkit_is_still_absent():
    done = run(sys.executable, "-c", "import model")
    assert "ModuleNotFoundError: No module named 'model'" in done.stderr


def test_a_transformers_model_is_fused_as_it_is_built():
    pytest.importorskip("transformers")
    program = (
        "from fuse.helpers import NEMOTRON, never_built, tiny_batch, tiny_model\n"
        "for kind in ('ParakeetForTDT', *NEMOTRON):\n"
        "    model = tiny_model(kind)\n"
        "    with never_built():\n"
        "        model(**tiny_batch(model)).loss.backward()\n"
    )
    done = run(sys.executable, "-c", program, folder=Path(__file__).parents[1])
    assert done.returncode == 0, done.stderr


@posix
def test_a_closed_pipe_still_ends_a_shell():
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ([], 2, "name the command"),
        (["--"], 2, "name the command"),
        (["absent-train.py"], 127, "name Python first"),
    ],
)
def test_a_bad_command_is_explained(command, status, words):
    done = run(*command)
    assert done.returncode == status
    assert words in done.stderr
    assert "Traceback" not in done.stderr
