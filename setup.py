"""Source installs. pyproject.toml has the metadata, and pipeline/ does the compiling."""

import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

if sys.platform == "win32":
    sys.exit(
        "warp-rnnt cannot be compiled on Windows. Install its Windows wheel, from the release's "
        "index or from `nox -s build -- base-windows` on Linux: see docs/install.md."
    )

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT))


class NativeDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class BuildLibraries(build_ext):
    def run(self) -> None:
        from pipeline import BuildError
        from pipeline.commands import source
        from pipeline.compile.steps import run_afresh, run_cached

        # Only editable and in-place builds are repeated often enough to need the cache.
        in_place = self.editable_mode or self.inplace
        top, run = (ROOT, run_cached) if in_place else (Path(self.build_lib), run_afresh)
        try:
            source.build_into(top / "warp_rnnt" / "_lib", runner=run)
        except BuildError as error:
            sys.exit(f"warp-rnnt: {error}")


class AnyPythonWheel(bdist_wheel):
    """Tags the wheel py3-none, since the library links neither libpython nor libtorch."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=NativeDistribution,
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPythonWheel},
)
