"""The description of a machine, and its JSON form, which every later release must still read."""

from __future__ import annotations

import platform
import re
import sys
import sysconfig
from dataclasses import dataclass

from .fields import Fields, parse_json
from .targets import (
    Level,
    chip,
    has_desktop_code,
    has_machine_code,
    has_ptx,
    parse_level,
    platform_of,
    show_level,
)

_SYSTEMS = ("linux", "windows", "macos", "other")
_OS_NAMES = {"win32": "windows", "darwin": "macos", "wsl": "linux"}
_CPU_NAMES = {"amd64": "x86_64", "x64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}
_TORCH_TARGET = re.compile(r"(sm_|compute_|lto_|gfx|amdgcn)[a-z0-9_:+-]+")


@dataclass(frozen=True)
class Torch:
    """A build of torch. `targets` is empty when they are not known."""

    version: str
    cuda: Level | None = None
    hip: Level | None = None
    targets: tuple[str, ...] = ()

    @property
    def platform(self) -> str | None:
        return "rocm" if self.hip else "cuda" if self.cuda else None

    @property
    def toolkit(self) -> Level | None:
        return self.hip or self.cuda

    @property
    def release(self) -> Level | None:
        match = re.match(r"v?([0-9]{1,3})\.([0-9]{1,3})", self.version)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def is_unknown_gpu_build(self) -> bool:
        """True for a version such as NVIDIA's 2.1.0a0+41361538.nv23.06, with no toolkit given."""
        return not self.toolkit and bool(self.targets or re.search(r"\+.*(rocm|nv)", self.version))

    def __str__(self) -> str:
        if self.is_unknown_gpu_build:
            return f"torch {self.version} (GPU build, toolkit not known)"
        if self.toolkit is None:
            return f"torch {self.version} (CPU build)"
        platform = "ROCm" if self.hip else "CUDA"
        return f"torch {self.version} ({platform} {show_level(self.toolkit)} build)"


@dataclass(frozen=True)
class Machine:
    """What selection needs to know. None and () mean "not found"."""

    os: str = "linux"
    cpu: str = "x86_64"
    gpus: tuple[str, ...] = ()
    cuda_driver: Level | None = None
    torch: Torch | None = None

    def gpus_of(self, platform: str | None) -> tuple[str, ...]:
        return tuple(gpu for gpu in self.gpus if platform_of(gpu) == platform)

    def torch_lacks(self, gpu: str) -> bool:
        """Whether torch is known to have no code of its own for this GPU."""
        targets = self.torch.targets if self.torch else ()
        # A target such as gfx11-generic or amdgcnspirv serves GPUs that its name does not list.
        if not targets or not all(map(platform_of, targets)):
            return False
        # From CUDA 13.2, an Orin uses the same software as Arm servers, and runs their sm_80 code.
        as_server = gpu == "sm_87" and (self.cuda_driver or (0, 0)) >= (13, 2)
        if as_server and has_desktop_code(targets, gpu):
            return False
        return not (has_machine_code(targets, gpu) or has_ptx(targets, gpu))

    def to_json(self) -> dict[str, object]:
        torch = self.torch and {
            "version": self.torch.version,
            "cuda": self.torch.cuda and show_level(self.torch.cuda),
            "hip": self.torch.hip and show_level(self.torch.hip),
            "targets": list(self.torch.targets),
        }
        return {
            "os": self.os,
            "cpu": self.cpu,
            "gpus": list(self.gpus),
            "cuda_driver": self.cuda_driver and show_level(self.cuda_driver),
            "torch": torch,
        }

    def __str__(self) -> str:
        parts = [f"{self.os} {self.cpu}", list_gpus(self.gpus) or "no GPU visible"]
        if self.cuda_driver:
            parts.append(f"driver for CUDA {show_level(self.cuda_driver)}")
        return "; ".join([*parts, str(self.torch or "torch not found")])


def list_gpus(gpus: tuple[str, ...] | list[str]) -> str:
    """Name each kind of GPU once."""
    return ", ".join(dict.fromkeys(map(chip, gpus)))


def this_host() -> Machine:
    """This machine's system and processor."""
    system = _os_name(sys.platform)
    # Windows on Arm runs an x86_64 Python too, and that one takes x86_64 wheels.
    cpu = sysconfig.get_platform().split("-")[-1] if system == "windows" else platform.machine()
    return Machine(system if system in _SYSTEMS else "other", _cpu_name(cpu))


def _cpu_name(name: str) -> str:
    return _CPU_NAMES.get(name.lower(), name.lower())


def _os_name(name: str) -> str:
    return _OS_NAMES.get(name.lower(), name.lower())


def read_machine(data: bytes) -> Machine:
    """Read a machine object, or a document (such as the doctor's) with one under "machine"."""
    fields = Fields(parse_json(data))
    if "machine" in fields.values:
        fields = Fields(fields.values["machine"], "machine")
    fields.allow(("os", "cpu", "gpus", "cuda_driver", "torch"))
    gpus = fields.targets("gpus")
    if any(gpu.startswith("compute_") for gpu in gpus):
        raise fields.wrong("gpus", 'a list of GPUs such as ["sm_86"], not of PTX targets')
    system = _os_name(fields.text("os", Machine.os))
    if system not in _SYSTEMS:
        raise fields.wrong("os", f"one of {', '.join(_SYSTEMS)}")
    cpu = _cpu_name(fields.text("cpu", Machine.cpu))
    if not re.fullmatch(r"[a-z0-9_]+", cpu):
        raise fields.wrong("cpu", 'what `uname -m` prints, such as "x86_64" or "aarch64"')
    torch = fields.values.get("torch")
    return Machine(
        os=system,
        cpu=cpu,
        gpus=gpus,
        cuda_driver=fields.level(
            "cuda_driver", 'the CUDA version that the driver supports, in quotes, such as "12.2"'
        ),
        torch=None if torch is None else read_torch(torch),
    )


def read_torch(value: object) -> Torch:
    fields = Fields(value, "torch")
    fields.allow(("version", "cuda", "hip", "targets"))
    cuda, hip = fields.level("cuda"), fields.level("hip")
    if cuda and hip:
        raise fields.wrong("hip", 'absent when "torch.cuda" is given')
    version = fields.text("version", "unknown")
    if not cuda and not hip:
        # The official builds name their toolkit: 2.1.0+cu118, 2.0.1+rocm5.4.2.
        match = re.search(r"\+(?:cu([0-9]{1,2})([0-9])\b|rocm([0-9]+)\.([0-9]+))", version.lower())
        cuda = parse_level(f"{match[1]}.{match[2]}") if match else None
        hip = parse_level(f"{match[3]}.{match[4]}") if match else None
    return Torch(version, cuda, hip, fields.targets("targets", _TORCH_TARGET.fullmatch))
