"""AMD device code: one code object for each target, by clang and with no header of AMD's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..matrix.targets import Targets
from ..matrix.variants import Variant
from ..support.system import in_parallel
from ..toolchain.fetch import environment, install
from .steps import MODULE, Files, Runner, Step, run_cached, with_headers

_FLAGS = (
    *("-std=c++14", "-O3", "-I.", "-Wall", "-Wextra", "-c", "-x", "hip", "-nogpuinc"),
    *("--cuda-device-only", "--no-gpu-bundle-output"),
    "-cuid=warp-rnnt",  # otherwise a hash of the source's absolute path
)


def device_code(variant: Variant, sources: Files) -> dict[str, bytes]:
    prefix = install(variant.recipe, variant.name)
    clang = (
        f"{prefix}/bin/clang++",
        "--no-default-config",
        f"--rocm-device-lib-path={prefix}/lib/amdgcn/bitcode",
        f"-mcode-object-version={variant.code_object}",
    )
    return with_clang(
        clang, variant.targets, sources, run_cached, variant.name, environment(prefix)
    )


def with_clang(
    clang: Sequence[str],
    targets: Targets,
    sources: Files,
    run: Runner,
    label: str = "warp-rnnt",
    env: Mapping[str, str] | None = None,
) -> dict[str, bytes]:
    def code_object(target: str) -> tuple[str, bytes]:
        output = f"{target}.co"
        command = (*clang, *_FLAGS, f"--offload-arch={target}", MODULE, "-o", output)
        return output, run(Step(label, command, with_headers(MODULE, sources), output, env))

    return dict(in_parallel(code_object, targets.machine))
