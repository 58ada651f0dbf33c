"""Builds a wheel in an image that holds its toolchain and its source."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .. import BuildError
from ..matrix.platforms import PLATFORMS, Platform
from ..matrix.targets import Targets
from ..matrix.variants import INDEX_VARIABLE, Variant, index_url, load, wheel_name
from ..support.project import RELEASE
from ..support.system import max_jobs, run, say, write_tree
from . import wheels

_PYPROJECT = b"""\
[build-system]
requires = []
build-backend = "pipeline.package.container"
backend-path = ["source"]

[tool.cibuildwheel]
build-frontend = { name = "build", args = ["--no-isolation"] }
repair-wheel-command = ""  # it needs no repair, and the audit checks that with auditwheel
"""
_MIRROR_VARIABLES = ("PIP_INDEX_URL", "PIP_TRUSTED_HOST", "CONDA_CHANNEL_ALIAS")


def find_engine(named: str | None) -> str:
    """The engine asked for, or else the first that is installed. It must be working."""
    engine = next(filter(shutil.which, [named] if named else ["podman", "docker"]), None)
    if not engine:
        raise BuildError(f"Images need {named or 'podman or docker'}, which is not installed.")
    try:
        run([engine, "version"])
    except BuildError as error:
        raise BuildError(f"{engine} is installed, but does not work.\n{error}") from None
    return engine


def image_name(product: Platform | Variant) -> str:
    return f"localhost/warp-rnnt-{product.label}:{RELEASE}"


@dataclass(frozen=True)
class Builder:
    engine: str
    base_image: str | None = None
    build_options: Sequence[str] = ()  # for the engine's `build`
    run_options: Sequence[str] = ()  # for its `run` and `create`

    def __call__(self, product: Platform | Variant, folder: Path) -> Path:
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            project = Path(scratch, "project")
            write_tree(project, staged_project(product))
            image = self._build_image(product, project)
            with self._container_options() as options:
                if isinstance(product, Variant):  # cibuildwheel refuses a wheel with no host code
                    # A signal must end the client. The container's first process would ignore it.
                    start = [self.engine, "run", "--sig-proxy=false", *options]
                    run([*start, f"--volume={folder}:/output:Z", image], live=True)
                else:
                    self._cibuildwheel(image, options, project, folder)
        return folder / wheel_name(product)

    def remove_image(self, product: Platform | Variant) -> None:
        if self._ids("images", image_name(product)):
            run([self.engine, "rmi", image_name(product)])

    def _build_image(self, product: Platform | Variant, project: Path) -> str:
        """Returns the image's id, which another build cannot move as it can a tag."""
        say(f"{product.label}: building the image {image_name(product)}")
        arguments = {"TOOLCHAIN": product.name, "BASE_IMAGE": self.base_image}
        id_file = project.with_name("image-id")
        options = [
            *(f"--build-arg={key}={value}" for key, value in arguments.items() if value),
            *_secrets(project.with_name("mirrors")),
            *("--file=source/docker/Dockerfile", f"--tag={image_name(product)}"),
            *(f"--iidfile={id_file}", *self.build_options),
        ]
        env = {**os.environ, "DOCKER_BUILDKIT": "1"}  # secrets need it, and before 23 it is off
        run([self.engine, "build", *options, "."], cwd=project, env=env, live=True)
        return id_file.read_text().strip()

    @contextmanager
    def _container_options(self) -> Iterator[list[str]]:
        """Yields the options for a container, and removes that container on the way out.

        A container outlives its client, so an interrupted build would otherwise go on compiling.
        It is found by a label, because cibuildwheel chooses its name.
        """
        label = f"warp-rnnt.build={uuid.uuid4().hex}"
        options = [f"--label={label}", "--stop-signal=SIGKILL", "--network=none", "--pull=never"]
        try:
            yield [*options, f"--env=MAX_JOBS={max_jobs()}", *self.run_options]
        finally:
            if left := self._ids("ps", "--all", f"--filter=label={label}"):
                run([self.engine, "rm", "--force", *left])

    def _ids(self, listing: str, *arguments: str) -> list[str]:
        """The ids that the engine lists, without any warnings that it prints beside them."""
        return re.findall(
            r"(?m)^[0-9a-f]{12,}$", run([self.engine, listing, "--quiet", *arguments])
        )

    def _cibuildwheel(self, image: str, options: list[str], project: Path, folder: Path) -> None:
        engine = f"{self.engine}; disable_host_mount: true; create_args: {shlex.join(options)}"
        # The user's own CIBW_ settings would change the wheel.
        env = {key: value for key, value in os.environ.items() if not key.startswith("CIBW_")}
        env.update(CIBW_CONTAINER_ENGINE=engine, CIBW_MANYLINUX_X86_64_IMAGE=image)
        command = ["--only", "cp311-manylinux_x86_64", "--output-dir", folder]
        run([sys.executable, "-m", "cibuildwheel", *command], cwd=project, env=env, live=True)


def _secrets(script: Path) -> list[str]:
    """Writes the script that the Dockerfile sources before it downloads. Returns the options."""
    variables = {name: os.environ[name] for name in _MIRROR_VARIABLES if os.environ.get(name)}
    options = [f"--secret=id=mirrors,src={script}"]
    if bundle := os.environ.get("SSL_CERT_FILE"):
        variables.update(dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], "/run/secrets/certificates"))
        options.append(f"--secret=id=certificates,src={Path(bundle).resolve()}")
    exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    script.write_text("\n".join(exports) + "\n")
    return options


def staged_project(product: Platform | Variant) -> dict[str, bytes]:
    """A project whose one product is this wheel. The sdist lies in its source/ folder."""
    targets = str(product.listed).split() if isinstance(product, Variant) else []
    return {
        **{f"source/{name}": data for name, data in wheels.sdist_files().items()},
        "order.json": json.dumps([product.name, index_url() or "", *targets]).encode(),
        "pyproject.toml": _PYPROJECT,
    }


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """The build backend of a staged project, which runs inside the image."""
    name, os.environ[INDEX_VARIABLE], *targets = json.loads(Path("order.json").read_bytes())
    product = PLATFORMS.get(name) or replace(load().variants[name], listed=Targets.of(targets))
    return wheels.build_wheel(product, Path(wheel_directory)).name
