"""What must hold for every toolkit's fused model.

`loss_of(model)` runs the toolkit's own training step. A test file's `build()` and `loss_of` also
serve `assert_fused_by_command`, for which this file is the command.
"""

import copy
import importlib
import os
import pickle
import random
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from fuse.helpers import assert_same, gradients, never_built

import warp_rnnt

# The toolkits' own losses add logarithms in float32.
TOLERANCE = 1e-4


def step(model, loss_of):
    torch.manual_seed(1)
    random.seed(1)
    return gradients(model, loss_of(model).reshape(()))


def assert_trains_fused(model, loss_of, expected):
    with never_built(), warnings.catch_warnings():
        warnings.filterwarnings("error", "warp_rnnt")
        assert_same(step(model, loss_of), expected, TOLERANCE)


def assert_nothing_else_changes(model, loss_of, decode, expected=None, pickles=True):
    """`decode` returns lists of labels."""
    expected = expected or step(model, loss_of)
    state, decoded = copy.deepcopy(model.state_dict()), decode(model.eval())
    assert any(decoded), "a model that says nothing shows nothing"

    assert warp_rnnt.fuse(warp_rnnt.fuse(model)) is model
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "warp_rnnt")
        assert decode(model) == decoded
    unpickled = [pickle.loads(pickle.dumps(model))] if pickles else []
    for same in (copy.deepcopy(model), *unpickled, model):
        assert_trains_fused(same.train(), loss_of, expected)


def run_python(*arguments, switched=True):
    """What Python prints, under `python -m warp_rnnt run` if `switched`."""
    prefix = [sys.executable, "-m", "warp_rnnt", "run"] if switched else []
    folders = [str(Path(__file__).parents[1]), str(Path(warp_rnnt.__file__).parents[1])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}
    environment["PYTHONWARNINGS"] = "error:warp_rnnt"
    command = [*prefix, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def assert_fused_by_command(test_module, expected):
    """A spawned worker builds the model, and never calls `fuse`."""
    printed = run_python("-m", __name__, test_module)
    assert "warp-rnnt: called fuse on" in printed
    loss = float(printed.split("the worker's loss: ")[1].split()[0])
    assert abs(loss - expected["loss"]) <= TOLERANCE * expected["loss"]


def _work(rank, test_module):
    toolkit = importlib.import_module(test_module)
    with never_built():
        print("the worker's loss:", step(toolkit.build(), toolkit.loss_of)["loss"].item())


if __name__ == "__main__":
    torch.multiprocessing.spawn(_work, sys.argv[1:])
