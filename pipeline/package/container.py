"""Builds a wheel in an image that holds its toolchain."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from .. import BuildError
from ..matrix.platforms import PLATFORMS, Platform
from ..matrix.targets import Targets
from ..matrix.variants import INDEX_VARIABLE, Variant, index_url, load, wheel_name
from ..support.project import RELEASE
from ..support.system import run, say, write_tree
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


class Builder:
    def __init__(self, engine: str | None, base_image: str | None) -> None:
        found = next(filter(shutil.which, [engine] if engine else ["podman", "docker"]), None)
        if not found:
            raise BuildError(
                f"{engine or 'podman or docker'} is not installed. Install it, or drop --container."
            )
        self.engine = found
        self.base_image = base_image

    def __call__(self, product: Platform | Variant, folder: Path) -> Path:
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            project = Path(scratch)
            write_tree(project, staged_project(product))
            image = self._build_image(product.name, project / "source")
            if isinstance(product, Variant):  # cibuildwheel refuses a wheel with no host code
                mounts = [f"--volume={project}:/project:ro,Z", f"--volume={folder}:/output:Z"]
                build = ["-m", "build", "--wheel", "--no-isolation", "--outdir=/output", "/project"]
                start = [self.engine, "run", "--rm", "--network=none", *mounts, image]
                run([*start, "/opt/python/cp311-cp311/bin/python", *build], live=True)
            else:
                self._cibuildwheel(image, project, folder)
        return folder / wheel_name(product)

    def _cibuildwheel(self, image: str, project: Path, folder: Path) -> None:
        engine = f"{self.engine}; disable_host_mount: true; create_args: --pull=never"
        # The user's own CIBW_ settings would change the wheel.
        env = {key: value for key, value in os.environ.items() if not key.startswith("CIBW_")}
        env.update(CIBW_CONTAINER_ENGINE=engine, CIBW_MANYLINUX_X86_64_IMAGE=image)
        command = ["--only", "cp311-manylinux_x86_64", "--output-dir", folder]
        run([sys.executable, "-m", "cibuildwheel", *command], cwd=project, env=env, live=True)

    def _build_image(self, toolchain: str, source: Path) -> str:
        """Returns the image's id, which another build cannot move as it can a tag."""
        say(f"{toolchain}: building the image")
        arguments = {"TOOLCHAIN": toolchain, "BASE_IMAGE": self.base_image}
        options = [f"--build-arg={key}={value}" for key, value in arguments.items() if value]
        if bundle := os.environ.get("SSL_CERT_FILE"):
            options.append(f"--secret=id=certificates,src={bundle}")
        tag = f"localhost/warp-rnnt-{toolchain}:{RELEASE}"
        id_file = source.parent / "image-id"
        options += ["--file=docker/Dockerfile", f"--tag={tag}", f"--iidfile={id_file}"]
        run([self.engine, "build", *options, "."], cwd=source, live=True)
        return id_file.read_text().strip()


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
