"""What a program can depend on in the installed package: names, signatures, flags and reports."""

import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import torch

import warp_rnnt

from .calls import find


def public_names():
    adapters = [module.name for module in pkgutil.iter_modules(warp_rnnt.compat.__path__)]
    modules = ["warp_rnnt", "warp_rnnt._C"]
    modules += [f"warp_rnnt.compat.{name}" for name in adapters if not name.startswith("_")]
    names = []
    for module in modules:
        for name in find(module).__all__:
            names.append(f"{module}.{name}")
            value = find(names[-1])
            if inspect.isclass(value):
                names += [f"{module}.{name}.{method}" for method in _methods(value)]
    return names


def _methods(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("warp_rnnt")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return sorted(name for name in names if inspect.isfunction(getattr(cls, name)))


def is_pickled_by_name(name):
    """Functions and classes are. A module's method is pickled as an attribute of its instance."""
    owner = find(name.rpartition(".")[0])
    is_method = inspect.isclass(owner) and issubclass(owner, torch.nn.Module)
    return callable(find(name)) and not is_method


def describe(value):
    """A class's outside bases, and a callable's parameters as [name, kind, default's repr]."""
    if not callable(value):
        return {"type": type(value).__name__}
    description = {}
    if inspect.isclass(value):
        bases = (torch.nn.Module, torch.autograd.Function, RuntimeWarning, tuple)
        description["bases"] = [base.__name__ for base in bases if issubclass(value, base)]
        if not issubclass(value, torch.nn.Module):
            return description
    description["parameters"] = [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(value).parameters.values()
    ]
    return description


def command(*arguments, stdin="", variables=()):
    """What `python -m warp_rnnt` prints, for the very package that this process imported."""
    environment = {k: v for k, v in os.environ.items() if k != "WARP_RNNT_VARIANT"}
    environment.update(variables)
    done = subprocess.run(
        [sys.executable, "-m", "warp_rnnt", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        env=environment,
        cwd=Path(warp_rnnt.__file__).parents[1],
    )
    assert done.stdout, done.stderr
    return done.stdout


def flags():
    """Each command's flags, as its usage line gives them. "" stands for no command."""

    def usage(*name):
        return command(*name, "--help").split("\n\n")[0]

    names = re.search(r"\{(.*?)\}", usage()).group(1).split(",")
    return {name: re.findall(r"\[(-[^]]*)\]", usage(*name.split())) for name in ["", *names]}


def select(machine, variables=()):
    arguments = "select", "--json", "--machine", "-"
    return json.loads(command(*arguments, stdin=json.dumps(machine), variables=variables))


def doctor(variables=()):
    return json.loads(command("doctor", "--json", variables=variables))
