"""AMD device code: one code object for each target, by clang and with no header of AMD's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..matrix.targets import Targets
from ..matrix.variants import Variant
from ..support.system import in_parallel
from ..toolchain.fetch import environment, install, tool
from .steps import MODULE, Files, Runner, Step, run_cached, with_headers

# The pinned clang emits the same instructions for each of these chips as for its twin, so the
# twin's assembly is compiled once and assembled for each.
TWINS = {
    **{f"gfx101{last}": "gfx1010" for last in range(3)},
    **{f"gfx103{last}": "gfx1030" for last in range(7)},
    **dict.fromkeys(["gfx1150", "gfx1152", "gfx1153"], "gfx1150"),
    **dict.fromkeys(["gfx1200", "gfx1201"], "gfx1200"),
}
# Chips that the variants' clang does not know, and the tool of variants.toml that does.
NEWER = {"gfx1250": "clang23"}
# The pinned device libraries have no oclc_isa_version file for those chips. The functions that we
# call only check whether the chip is gfx10 or later, so gfx1201's file gives the right code.
_NEWER_LIBRARIES = (
    *("ocml", "ockl", "oclc_unsafe_math_off", "oclc_finite_only_off"),
    *("oclc_wavefrontsize64_off", "oclc_isa_version_1201", "oclc_abi_version_500"),
)
_FLAGS = (
    *("-std=c++14", "-O3", "-I.", "-Wall", "-Wextra", "-x", "hip", "-nogpuinc"),
    *("--cuda-device-only", "--no-gpu-bundle-output"),
    "-cuid=warp-rnnt",  # otherwise a hash of the source's absolute path
)


def pinned_clang(variant: Variant, target: str = "") -> tuple[tuple[str, ...], dict[str, str]]:
    """The command, and the environment to run it in."""
    prefix = tool(NEWER[target]) if target in NEWER else install(variant.recipe, variant.name)
    libraries = [f"--rocm-device-lib-path={prefix}/lib/amdgcn/bitcode"]
    if target in NEWER:
        libraries += [f"--hip-device-lib={name}.bc" for name in _NEWER_LIBRARIES]
    version = f"-mcode-object-version={variant.code_object}"
    command = (f"{prefix}/bin/clang++", "--no-default-config", version, *libraries)
    return command, environment(prefix)


def device_code(variant: Variant, sources: Files) -> dict[str, bytes]:
    def code_object(target: str) -> tuple[str, bytes]:
        clang, env = pinned_clang(variant, target)
        output = f"{target}.co"
        if not (twin := TWINS.get(target)):
            return output, run_cached(_compile(variant.name, clang, output, sources, env))
        assembly = run_cached(_compile(variant.name, clang, f"{twin}.s", sources, env))
        inputs = {"kernels.s": assembly.replace(twin.encode(), target.encode())}
        machine = ("--target=amdgcn-amd-amdhsa", f"-mcpu={target}", "-Qunused-arguments")
        command = (*clang, *machine, "kernels.s", "-o", output)
        return output, run_cached(Step(variant.name, command, inputs, output, env))

    return dict(in_parallel(code_object, variant.targets.machine))


def with_clang(
    clang: Sequence[str], targets: Targets, sources: Files, run: Runner
) -> dict[str, bytes]:
    """The device code of a source install, compiled for each target by the machine's own clang."""
    steps = [_compile("warp-rnnt", clang, f"{target}.co", sources) for target in targets.machine]
    return dict(in_parallel(lambda step: (step.output, run(step)), steps))


def _compile(
    label: str,
    clang: Sequence[str],
    output: str,
    sources: Files,
    env: Mapping[str, str] | None = None,
) -> Step:
    target, kind = output.split(".")
    flags = (*_FLAGS, "-S" if kind == "s" else "-c", f"--offload-arch={target}")
    command = (*clang, *flags, MODULE, "-o", output)
    return Step(label, command, with_headers(MODULE, sources), output, env)
