"""Pin a release: write data/<version>/ from the installed package. Never edit an older folder.

Install the release's base wheel, one variant, Transformers and PEFT on a machine without a GPU, add
the new features to cases.py, and run this from tests/, where the checkout does not hide the wheel:

    python -m release.record ../dist/warp_rnnt-<version>.tar.gz
"""

import argparse
import functools
import json
import pickle
import re
import sys
import tarfile
from pathlib import Path

import torch
from fuse.helpers import fused_twin, gradients, tiny_batch, tiny_model

import warp_rnnt
from warp_rnnt._fuse import _TOOLKITS

from . import cases, surface
from .calls import encode, find, run


def _call(function, arguments, keywords):
    arguments = encode(arguments)
    return {"arguments": arguments, "keywords": keywords, **run(function, arguments, keywords)}


def _modules(folder):
    for index, (name, arguments, keywords, call) in enumerate(cases.modules()):
        torch.manual_seed(index)
        module, file = find(name)(*arguments, **keywords).eval(), f"module{index}.pt"
        torch.save({"module": module, "state_dict": module.state_dict()}, folder / file)
        attributes = sorted(name for name in vars(module) if not name.startswith("_"))
        yield {
            "name": name,
            "file": file,
            "init": [arguments, keywords],
            "attributes": {name: getattr(module, name) for name in attributes},
            **_call(module, call, {}),
        }


def _fused_models(folder):
    """Whole pickles of fused models, each with a batch and the step that it gave."""
    import peft

    for index, (name, options, has_lora) in enumerate(cases.FUSED_MODELS):
        model, file = fused_twin(tiny_model(name).eval()), f"fused{index}.pt"
        batch = tiny_batch(model)
        if options:
            model.loss_function = functools.partial(model.loss_function, **options)
        if has_lora:
            lora = peft.LoraConfig(r=2, target_modules=["head"], init_lora_weights=False)
            model = peft.get_peft_model(model, lora)
        step = gradients(model, model(**batch).loss)
        model.zero_grad()
        torch.save({"model": model, "batch": batch, "step": step}, folder / file)
        yield {"name": name, "file": file, "needs": ["transformers", *["peft"] * has_lora]}


def _names():
    for name in surface.public_names():
        value, by_name = find(name), surface.is_pickled_by_name(name)
        pickled = pickle.dumps(value, protocol=0).decode() if by_name else None
        yield {"name": name, **surface.describe(value), "pickle": pickled}


def _doctor(variables):
    """A report without the paths of the machine that made it."""
    text = json.dumps(surface.doctor(variables)).replace(sys.executable, "/venv/bin/python")
    report = json.loads(text.replace(str(Path(warp_rnnt.__file__).parents[1]), "/site-packages"))
    return {"variables": variables, "report": report, "select": surface.select(report)}


def _variables(sdist):
    with tarfile.open(sdist) as archive:
        names = [n for n in archive.getnames() if n.endswith(".py") and "/tests/" not in n]
        text = "".join(archive.extractfile(name).read().decode() for name in names)
    return sorted(set(re.findall(r"\bWARP_RNNT_[A-Z_]+", text)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sdist", help="the release's source archive, which names its variables")
    variables = _variables(parser.parse_args().sdist)
    folder = Path(__file__).parent / "data" / warp_rnnt.__version__
    folder.mkdir(parents=True)
    tables = {
        "names": _names(),
        "modules": _modules(folder),
        "fused": _fused_models(folder),
        # A fused model's pickle names its toolkit's file.
        "toolkits": ({"name": name} for name in _TOOLKITS),
        "calls": ({"name": name, **_call(find(name), *rest)} for name, *rest in cases.calls()),
        "flags": ({"name": name, "flags": flags} for name, flags in surface.flags().items()),
        "variables": ({"name": name} for name in variables),
        "select": (
            {
                "machine": machine,
                "variables": variables,
                "report": surface.select(machine, variables),
            }
            for machine, variables in cases.MACHINES
        ),
        "doctor": map(_doctor, [{}, {"WARP_RNNT_VARIANT": "cu118"}]),
    }
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
