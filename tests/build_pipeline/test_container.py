"""What is asked of a container engine, here a made-up one. `nox -s images` runs a real one."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile

import pytest

from pipeline import ROOT, BuildError
from pipeline.commands import images
from pipeline.matrix.orders import Order
from pipeline.matrix.variants import wheel_name
from pipeline.package import container
from pipeline.support.project import read_sources
from pipeline.support.system import run, write_tree
from pipeline.toolchain.fetch import LOCKS

from .helpers import MATRIX, pipeline, script

VARIANT = MATRIX.variants["cu121"]
CONTAINER_ID = "0123456789ab"
# It logs each call. Its `run` ends at once, or under HANG=1 waits for a signal.
ENGINE = f"""
import json, os, pathlib, subprocess, sys, time
verb, *words = sys.argv[1:]
call = dict(verb=verb, words=words, buildkit=os.environ.get("DOCKER_BUILDKIT"))
for word in words:
    option, _, path = word.rpartition("=")
    if option == "--iidfile":
        pathlib.Path(path).write_text("sha256:image")
    if option == "--secret=id=mirrors,src":
        source = ["/bin/sh", "-c", '. "$0" && env', path]
        shell = subprocess.check_output(source, env={{}}, text=True)
        call["mirrors"] = dict(line.split("=", 1) for line in shell.splitlines())
with open(os.environ["CALLS"], "a") as log:
    print(json.dumps(call), file=log)
if verb == "ps":
    print("WARN[0000] not an id", "{CONTAINER_ID}", sep="\\n")
if verb == "run" and os.environ.get("HANG"):
    print("running", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Puts the engine on PATH as docker. Returns a function that gives its last call of a verb."""
    (tmp_path / "engine.py").write_text(ENGINE)
    script(tmp_path / "bin/docker", f'exec "{sys.executable}" -IS "{tmp_path}/engine.py" "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))

    def last(verb):
        logged = map(json.loads, (tmp_path / "calls").read_text().splitlines())
        return [call for call in logged if call["verb"] == verb][-1]

    return last


@pytest.mark.slow
def test_settings_reach_the_engine_and_passwords_stay_off_its_command(calls, tmp_path, monkeypatch):
    mirrors = {
        "PIP_INDEX_URL": "https://me:it's $(secret)@mirror.test/simple",
        "CONDA_CHANNEL_ALIAS": "https://me:secret@mirror.test/conda",
    }
    for name, value in {**mirrors, "MAX_JOBS": "3"}.items():
        monkeypatch.setenv(name, value)
    container.Builder("docker", None, ["--network=host"], ["--memory=8g"])(VARIANT, tmp_path)

    build, start = calls("build"), calls("run")
    assert build["buildkit"] == "1"
    assert "--network=host" in build["words"]
    assert mirrors.items() <= build["mirrors"].items()
    assert "mirror.test" not in str(build["words"] + start["words"])
    assert {"--network=none", "--env=MAX_JOBS=3", "--memory=8g"} <= set(start["words"])
    assert "--network=host" not in start["words"]
    assert start["words"][-1] == "sha256:image"  # with no command: the image knows its wheel


@pytest.mark.slow
def test_an_interrupted_build_removes_its_container(calls, tmp_path):
    arguments = ["build", "--container", "--engine=docker", "--out", str(tmp_path / "dist")]
    # Only the variant: the base wheel's container is started by cibuildwheel.
    program = (
        "import sys; from pipeline.commands import cli; plan = cli.plan;"
        "cli.plan = lambda *given: plan(*given, with_base=False); cli.main(sys.argv[1:])"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, *arguments, "cu121"],
        cwd=ROOT,
        env={**os.environ, "HANG": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as build:
        assert "running\n" in iter(build.stdout.readline, "")
        build.send_signal(signal.SIGTERM)  # unlike Ctrl-C, this does not reach the engine by itself
        assert "Interrupted" in build.communicate(timeout=60)[0]
    (label,) = (word for word in calls("run")["words"] if word.startswith("--label="))
    assert f"--filter={label[2:]}" in calls("ps")["words"]
    assert calls("rm")["words"] == ["--force", CONTAINER_ID]


@pytest.mark.slow
def test_an_image_has_all_that_fetching_its_toolchain_imports(tmp_path):
    """That step comes before the rest of the source is copied, and has only the locked packages."""
    before_fetching = (ROOT / "docker/Dockerfile").read_text().partition("pipeline fetch")[0]
    write_tree(tmp_path, read_sources(*re.findall(r"(?m)^COPY source/(\S+)", before_fetching)))
    program = (
        "import sys; before = set(sys.modules);"
        "import pipeline.commands.cli, pipeline.package.container;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    imported = run([sys.executable, "-c", program], cwd=tmp_path, env={}).split()
    locked = re.findall(r"(?m)^(\S+)==", (LOCKS / "toolchain.txt").read_text())
    others = set(imported) - {"pipeline", "__mp_main__", *sys.stdlib_module_names}
    assert others <= set(locked)
    assert "filelock" in others


def test_an_engine_that_does_not_work_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match="need podman or docker, which is not installed"):
        container.find_engine(None)
    script(tmp_path / "docker", "echo Is the daemon running?; exit 1")
    with pytest.raises(BuildError, match=r"(?s)docker is installed, but.*daemon running"):
        container.find_engine(None)


def test_a_max_jobs_that_is_no_number_is_refused():
    done = pipeline("build", MAX_JOBS="many")
    assert (done.returncode, done.stdout[:19]) == (1, "MAX_JOBS is 'many'.")


def write_zip(path, text, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"manifest.json": "{}", "kernels.fatbin": text}.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return path


def test_each_wheels_verdict_is_saved_and_each_image_removed(tmp_path, monkeypatch):
    same, changed, repacked, interrupted = names = ["cu118", "cu121", "cu124", "cu126"]
    removed = set()

    def locally(product, folder):
        return write_zip(folder / wheel_name(product), "code")

    class Builder:
        def __call__(self, product, folder):
            if product.name == interrupted:
                raise KeyboardInterrupt
            text = "other code" if product.name == changed else "code"
            compression = zipfile.ZIP_DEFLATED if product.name == repacked else zipfile.ZIP_STORED
            return write_zip(folder / wheel_name(product), text, compression)

        def remove_image(self, product):
            removed.add(product.name)

    monkeypatch.setattr(images, "FOLDER", tmp_path)
    monkeypatch.setattr(images, "audit", lambda wheel, product: None)
    monkeypatch.setattr(images.wheels, "build_wheel", locally)
    orders = [Order(MATRIX.variants[name]) for name in names]
    with pytest.raises(KeyboardInterrupt):
        images.compare(orders, Builder())
    report = (tmp_path / "report.txt").read_text()
    verdicts = {line.partition(" ")[0]: line for line in report.splitlines()}
    assert "The same bytes" in verdicts[same]
    assert verdicts[changed].endswith("differs from the local one in kernels.fatbin.")
    assert "packed differently" in verdicts[repacked]
    assert removed == set(names)
    with pytest.raises(BuildError, match=f"Not reproduced in an image: {changed}, {repacked}\\."):
        images.compare(orders[:-1], Builder())
