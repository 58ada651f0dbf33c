"""The install command with the real pip and uv, and stand-in wheels, on made-up machines."""

import json
import shutil
from importlib.machinery import PathFinder

import pytest
from machines.fake_machine import (
    VERSION,
    linux_only,
    only_pip,
    only_uv,
    split_line,
    variant_files,
    write_wheel,
)

pytestmark = pytest.mark.slow
CODE = variant_files("cu121")["kernels.fatbin"]


def install(machine, folder, *options):
    done = machine.warp_rnnt("install", "--no-index", "--find-links", folder, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("Installed and checked: ")


@pytest.fixture
def few(bare, wheels):
    """A folder with cu121 alone, in the home of a machine that cu130 would suit better."""
    bare.nvidia(13000, 90)
    bare.env.update(HOME=str(bare.root), USERPROFILE=str(bare.root))
    (wheel,) = wheels.glob("*cu121*")
    bare.write("page.html", f'<a href="few/{wheel.name}">a wheel</a>')
    bare.write(f"index/warp-rnnt-cu121/{wheel.name}", wheel.read_bytes())
    return bare.write(f"few/{wheel.name}", wheel.read_bytes()).parent


def test_install_follows_torch_and_repairs_each_kind_of_damage(bare, installer, wheels):
    bare.nvidia(12050, 89)
    bare.broken_torch("raise SystemExit(1)", cuda="12.1")
    install(bare, wheels)
    assert bare.distributions() == ["cu121"]

    code = bare.packages / "warp_rnnt_cu121/kernels.fatbin"
    # Writing in place damages uv's cache too, as the file is a link to it.
    for damage in (lambda: code.write_bytes(bytes(len(CODE))), lambda: shutil.rmtree(code.parent)):
        damage()
        install(bare, wheels)
        assert code.read_bytes() == CODE


def test_install_repairs_under_a_target(bare, installer, few):
    code = bare.root / "target/warp_rnnt_cu121/kernels.fatbin"
    install(bare, few, "--target", "target")
    code.write_bytes(b"")
    install(bare, few, "--target=~/target")
    assert (code.read_bytes(), bare.distributions()) == (CODE, [])


@only_pip
@pytest.mark.parametrize("option", ["--prefix", "--root"])
def test_install_checks_where_the_installer_wrote(bare, installer, few, option):
    install(bare, few, option, bare.root / "elsewhere")
    assert bare.distributions() == []


def test_install_fails_if_what_it_installed_is_unusable(bare, installer):
    bare.nvidia(12010, 90)
    files = {**variant_files("cu121"), "kernels.fatbin": b"cut"}
    files = {f"warp_rnnt_cu121/{name}": data for name, data in files.items()}
    write_wheel(bare.root / "bad", "warp-rnnt-cu121", files)
    done = bare.warp_rnnt("install", "--no-index", "-f", "bad")
    assert done.returncode == 1
    assert "cu121: its kernels.fatbin is truncated" in done.stderr


@pytest.mark.parametrize("spelling", ["--find-links=~/few", "--find-links={uri}"])
def test_install_takes_the_best_that_a_folder_has(bare, installer, few, spelling):
    done = bare.warp_rnnt("install", "--no-index", spelling.format(uri=few.as_uri()))
    assert bare.distributions() == ["cu121"], done.stderr
    assert "cu130: fits, but its wheel is not available" in done.stdout


@only_pip
@pytest.mark.parametrize("way", ["variable", "pip.conf", "page", "index"])
def test_other_ways_to_say_where_the_wheels_are(bare, installer, few, way):
    options = {"page": ["-f", "page.html"], "index": ["-i", (bare.root / "index").as_uri()]}
    if way == "variable":
        bare.env["PIP_FIND_LINKS"] = "missing ~/few"
    if way == "pip.conf":
        settings = bare.write("pip.conf", f"[install]\nfind-links = {few.as_uri()}\n")
        bare.env["PIP_CONFIG_FILE"] = str(settings)
    done = bare.warp_rnnt("install", "--dry-run", *options.get(way, []))
    assert f"warp-rnnt-cu121=={VERSION}" in split_line(done.stdout.splitlines()[-1])


@only_uv
def test_uv_has_a_variable_of_its_own(bare, installer, few):
    bare.env["UV_FIND_LINKS"] = str(few)
    assert bare.warp_rnnt("install", "--no-index").returncode == 0
    assert bare.distributions() == ["cu121"]


def test_a_wheel_that_cannot_be_had_is_not_asked_for(bare, few):
    bare.nvidia(11040, 37)
    done = bare.warp_rnnt("install", "--no-index", "-f", few)
    assert (done.returncode, done.stdout) == (1, "")
    assert "nox -s build -- cu112" in done.stderr


@only_uv
def test_install_passes_on_the_installers_failure(bare, installer):
    bare.nvidia(12010, 90)
    done = bare.warp_rnnt("install", "--no-index")
    assert done.returncode != 0
    assert "add --find-links" in done.stderr
    assert "can name any that fits: cu121, cu118" in done.stderr


def test_a_dry_run_prints_the_command_and_installs_nothing(bare, installer, wheels):
    bare.amd(120001)
    done = bare.warp_rnnt("install", "--no-index", "--dry-run", "-f", wheels, "-q")
    wanted = [f"warp-rnnt-{name}=={VERSION}" for name in ("rocm70", "rocm64")]
    options = ["--no-index", "-f", str(wheels), "-q"]
    assert split_line(done.stdout.splitlines()[-1]) == [*installer, "--no-deps", *wanted, *options]
    assert (done.returncode, bare.distributions()) == (0, [])


def test_where_nothing_fits_install_fails_but_select_does_not(bare):
    done = bare.warp_rnnt("install", "--no-index")
    assert (done.returncode, done.stdout) == (1, "")
    assert "WARP_RNNT_VARIANT" in done.stderr
    done = bare.warp_rnnt("select", "--json")
    assert (done.returncode, json.loads(done.stdout)["variant"]) == (0, None)
    bare.env["WARP_RNNT_VARIANT"] = "cpu"
    assert bare.warp_rnnt("install", "--no-index").returncode == 0
    bare.env["WARP_RNNT_VARIANT"] = "gpu"
    assert bare.warp_rnnt("select").returncode == 2


@linux_only
def test_working_out_the_command_leaves_setuptools_importable(fake):
    if PathFinder.find_spec("setuptools") is None:
        pytest.skip("needs setuptools")
    fake.write("bin/uv", "").chmod(0o755)
    fake.env["PATH"] = str(fake.root / "bin")
    code = "from warp_rnnt._install.repair import installer; installer(); import setuptools"
    done = fake.run(fake.python, "-c", code)
    assert done.returncode == 0, done.stderr
