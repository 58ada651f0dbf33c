"""Builds a variant with cibuildwheel, in an image that holds its toolchain."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from . import BuildError
from .matrix import Variant
from .project import VERSION, metadata, read_sources, requirements
from .system import run, say, write_tree


class Builder:
    def __init__(self, engine: str | None, base_image: str | None) -> None:
        found = next(filter(shutil.which, [engine] if engine else ["podman", "docker"]), None)
        if not found:
            raise BuildError(
                f"{engine or 'podman or docker'} is not installed. Install it, or drop --container."
            )
        self.engine = found
        self.base_image = base_image

    def __call__(self, variant: Variant, folder: Path) -> Path:
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            project = Path(scratch)
            write_tree(project, staged_project(variant))
            image = self._build_image(variant, project)
            say(f"{variant.label}: running cibuildwheel in {image}")
            engine = f"{self.engine}; disable_host_mount: true; create_args: --pull=never"
            # The user's own CIBW_ settings would change the wheel.
            env = {key: value for key, value in os.environ.items() if not key.startswith("CIBW_")}
            env.update(CIBW_CONTAINER_ENGINE=engine, CIBW_MANYLINUX_X86_64_IMAGE=image)
            command = ["--only", "cp311-manylinux_x86_64", "--output-dir", folder]
            run([sys.executable, "-m", "cibuildwheel", *command], cwd=project, env=env, live=True)
        (wheel,) = folder.glob("*.whl")
        return wheel

    def _build_image(self, variant: Variant, project: Path) -> str:
        """Returns the image's id, which another build cannot move as it can a tag."""
        say(f"{variant.label}: building the image")
        arguments = {
            "VARIANT": variant.label,
            "REQUIREMENTS": " ".join(requirements("toolchain")),
            "BASE_IMAGE": self.base_image,
            "WARP_RNNT_DEBIAN_MIRROR": os.environ.get("WARP_RNNT_DEBIAN_MIRROR"),
        }
        options = [f"--build-arg={key}={value}" for key, value in arguments.items() if value]
        if bundle := os.environ.get("SSL_CERT_FILE"):
            options.append(f"--secret=id=certificates,src={bundle}")
        tag = f"localhost/warp-rnnt-{variant.label}:{VERSION}"
        id_file = project / "image-id"
        options += ["--file=docker/Dockerfile", f"--tag={tag}", f"--iidfile={id_file}"]
        run([self.engine, "build", *options, "."], cwd=project, live=True)
        return id_file.read_text().strip()


def staged_project(variant: Variant) -> dict[str, bytes]:
    """A project whose one product is this variant's wheel, since a name cannot be dynamic."""
    files = read_sources("csrc", "docker", "pipeline", "variants.toml", "LICENSE")
    files.update(read_sources("warp_rnnt/_version.py"))
    settings = {"variant": variant.label, "targets": str(variant.targets)}
    pyproject = f"""\
[build-system]
requires = []
build-backend = "pipeline.backend"
backend-path = ["."]

[project]
name = "warp-rnnt-{variant.name}"
version = "{VERSION}"
license = "{metadata()["license"]}"
requires-python = "{metadata()["requires-python"]}"

[tool.cibuildwheel]
build-frontend = {{ name = "build", args = ["--no-isolation"] }}
config-settings = {{ {", ".join(f"{key} = {json.dumps(text)}" for key, text in settings.items())} }}
repair-wheel-command = ""  # it needs no repair, and the audit checks that
"""
    return {**files, "pyproject.toml": pyproject.encode()}
