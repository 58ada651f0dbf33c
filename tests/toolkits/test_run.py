"""python -m warp_rnnt run, with no toolkit. Each toolkit's own tests run it too."""

import contextlib
import os
import shutil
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


ROOT = Path(warp_rnnt.__file__).parents[1]
RUN = [sys.executable, "-m", "warp_rnnt", "run"]
# It needs no torch, and succeeds only in a Python that is switched.
IS_SWITCHED = "import sys; sys.exit('warp_rnnt._run.switches' not in sys.modules)"


def environment_of(*folders):
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, [ROOT, *folders])))}


def run(*command, folder=None, **variables):
    environment = {**environment_of(folder), **variables}
    options = {"env": environment, "cwd": folder, "capture_output": True, "text": True}
    return subprocess.run([*RUN, *map(str, command)], **options)


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_the_arguments_and_the_status_pass_through(dashes):
    words = ["--help", "--", "a b", "$HOME;*", ""]
    done = run(
        *dashes, sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(3)", *words
    )
    assert (done.returncode, done.stdout.strip()) == (3, str(words))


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
    assert "a toolkit was switched, but it used no loss of ours" in done.stderr


def test_losses_that_are_not_installed_are_supplied_and_their_use_is_announced():
    program = (
        "import torch, optimized_transducer, warprnnt_pytorch\n"
        "print(optimized_transducer.__name__, warprnnt_pytorch.__name__)\n"
        "one = torch.ones(1, dtype=torch.long)\n"
        "warprnnt_pytorch.RNNTLoss()(torch.zeros(1, 1, 2, 2), one[None], one, one)"
    )
    done = run(*RUN, sys.executable, "-c", program)
    assert done.stdout.split() == [
        "warp_rnnt.compat.optimized_transducer",
        "warp_rnnt.compat.warprnnt_pytorch",
    ]
    said = [line for line in done.stderr.splitlines() if line.startswith("warp-rnnt:")]
    assert said == ["warp-rnnt: our loss is in use"]


@pytest.mark.parametrize(("options", "culprit"), [("-I", "-I"), ("-uE", "-E"), ("-u -S", "-S")])
def test_an_isolated_python_is_reported_before_and_after(options, culprit):
    program = "import sys; print('training', file=sys.stderr)"
    before, after = run(sys.executable, *options.split(), "-c", program).stderr.split("training")
    assert before.startswith(f"warp-rnnt: {culprit} stops this Python from loading")
    assert "no Python loaded our sitecustomize" in after


def test_a_scripts_own_options_are_not_taken_for_pythons():
    assert "stops this Python" not in run(sys.executable, "-Wignore", "-c", "-I", "-I").stderr


@posix
@pytest.mark.parametrize("change", ["unset PYTHONPATH", "PYTHONPATH=$PWD/site:$PYTHONPATH"])
@pytest.mark.parametrize("first", ["", '"$0" -c "";'], ids=["alone", "after a Python that is"])
def test_a_python_that_is_not_reached_is_reported(change, first, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").touch()
    script = f'{first} {change}; "$0" -c "$1"'
    done = run("sh", "-c", script, sys.executable, IS_SWITCHED, folder=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith("warp-rnnt: nothing was switched")
    assert "PYTHONPATH was dropped" in done.stderr and "another sitecustomize" in done.stderr


def test_two_installs(tmp_path):
    other = tmp_path / "other"
    shutil.copytree(ROOT / "warp_rnnt", other / "warp_rnnt", ignore=shutil.ignore_patterns("_lib"))
    (tmp_path / "sitecustomize.py").write_text("print('the user')")
    folders = [root / "warp_rnnt/_run/startup" for root in (ROOT, other)]
    done = run(sys.executable, "-c", IS_SWITCHED, **environment_of(*folders, tmp_path))
    assert (done.returncode, done.stdout.splitlines()) == (0, ["the user"] * 2)  # run's too
    assert done.stderr.startswith("warp-rnnt: nothing was switched")


@posix
def test_a_python_with_another_warp_rnnt_gets_the_one_that_ran_it(tmp_path):
    (tmp_path / "warp_rnnt.py").write_text("raise ImportError")
    script = 'PYTHONPATH=$0:$PYTHONPATH "$1" -c "$2"'
    assert run("sh", "-c", script, tmp_path, sys.executable, IS_SWITCHED).returncode == 0


# As the schedulers do, it gives the job only the variables that are listed.
SCHEDULER = """#!/bin/sh
listed=${1#--export=}; [ "$listed" = "$1" ] && shift && listed=$1
shift
IFS=,
for item in $listed; do
    case $item in *=*) ;; *) item=$item=$(printenv "$item") ;; esac
    set -- "$item" "$@"
done
exec env -i "$@"
"""


@posix
@pytest.mark.parametrize(
    "submit", ["sbatch --export=PATH", "sbatch --export A=1,PATH", "qsub -v PATH"]
)
def test_a_job_that_is_given_only_path_is_switched(submit, tmp_path):
    folder = tmp_path / "the cluster's $bin"
    folder.mkdir()
    program = folder / submit.split()[0]
    program.write_text(SCHEDULER)
    program.chmod(0o700)
    job = [*submit.split(), sys.executable, "-c", IS_SWITCHED]
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    assert subprocess.run(job, env={**environment_of(), "PATH": path}).returncode == 1
    done = run("sh", "-c", '"$@"', "sh", *job, PATH=path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.startswith("warp-rnnt: the command submitted jobs")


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
    assert done.stdout.split() == ["7", "user"]
    assert done.stderr.startswith("warp-rnnt: nothing was switched")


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


@contextlib.contextmanager
def running(program):
    """A command that has printed its first line, in a session of its own, with no terminal."""
    command = [*RUN, sys.executable, "-u", "-c", f"import signal, sys; {program}; print(); input()"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, env=environment_of(), text=True, **options) as process:
        process.stdout.readline()
        yield process


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_reaches_the_command(name):
    with running(f"signal.signal(signal.{name}, lambda *_: sys.exit(7))") as process:
        process.send_signal(getattr(signal, name))
        assert process.wait(60) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tie a child to its parent")
def test_the_command_does_not_outlive_a_killed_run():
    with running("import atexit; atexit.register(print, 'alive')") as process:
        process.kill()
        process.wait()
        assert process.communicate()[0] == ""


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
