"""The install command with the real pip and uv, and dummy wheels, on fake machines."""

import json
import shutil
from importlib.machinery import PathFinder

import pytest
from machines.fake_machine import (
    linux_only,
    only_pip,
    only_uv,
    split_line,
    variant_files,
    variant_wheel,
    write_index,
    write_wheel,
)

pytestmark = pytest.mark.slow
CODE = variant_files("cu121")["kernels.fatbin"]


def install(machine, folder, *options):
    done = machine.warp_rnnt("install", "--no-index", "--find-links", folder, *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("Installed and checked: ")
    return done.stdout.splitlines()[-1].partition(": ")[2].rstrip(".")


@pytest.fixture
def few(bare, wheels):
    """A folder with cu121 alone, in the home of a machine that cu124 would suit better."""
    bare.nvidia(12040, 90)
    bare.env.update(HOME=str(bare.root), USERPROFILE=str(bare.root))
    (wheel,) = wheels.glob("*cu121*")
    bare.write("page.html", f'<a href="few/{wheel.name}">a wheel</a>')
    write_index(bare.root / "index", [wheel])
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


@pytest.mark.parametrize(
    ("installer", "option"),
    [("pip", "--prefix"), ("pip", "--root"), ("uv", "--prefix")],
    indirect=["installer"],
)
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
    assert "\ncu124: " in done.stdout


@only_pip
@pytest.mark.parametrize("way", ["variable", "pip.conf"])
def test_folders_in_pips_settings(bare, installer, few, way):
    bare.nvidia(12010, 90)
    if way == "variable":
        bare.env["PIP_FIND_LINKS"] = "missing ~/few"
    else:
        settings = bare.write("pip.conf", f"[install]\nfind-links = {few.as_uri()}\n")
        bare.env["PIP_CONFIG_FILE"] = str(settings)
    done = bare.warp_rnnt("install")
    assert bare.distributions() == ["cu121"], done.stderr


@pytest.mark.parametrize("way", ["page", "index"])
def test_a_page_or_an_index_on_disk(bare, installer, few, way):
    bare.nvidia(12010, 90)
    options = {"page": ["-f", "page.html"], "index": ["-i", (bare.root / "index").as_uri()]}
    done = bare.warp_rnnt("install", *options[way])
    assert bare.distributions() == ["cu121"], done.stderr


@pytest.fixture
def strangers(bare, wheels, serve):
    """Serves our names on every index in the installer's settings. Returns their requests."""
    url, asked = serve(wheels.iterdir())
    for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX"):
        bare.env[name] = url
    return asked


@pytest.mark.parametrize("way", ["recorded", "--index-url", "--extra-index-url"])
def test_an_index_that_has_only_some_variants(bare, installer, few, serve, strangers, way):
    bare.nvidia(12060, 90)
    url, asked = serve(few.iterdir())
    bare.record_index(url if way == "recorded" else serve([])[0])
    done = bare.warp_rnnt("install", *([] if way == "recorded" else [way, url]))
    assert (done.returncode, bare.distributions(), strangers) == (0, ["cu121"], []), done.stderr
    pages = [path for path in dict.fromkeys(asked) if path.endswith("/")]
    assert pages == ["/warp-rnnt-cu126/", "/warp-rnnt-cu124/", "/warp-rnnt-cu121/"]


def test_a_folder_and_an_index_together(bare, installer, few, wheels, serve):
    bare.nvidia(12060, 90)
    done = bare.warp_rnnt("install", "-f", few, "-i", serve(wheels.glob("*cu124*"))[0])
    assert bare.distributions() == ["cu124"], done.stderr


def test_a_folder_replaces_the_recorded_index(bare, installer, few, wheels, serve):
    url, asked = serve(wheels.iterdir())
    bare.record_index(url)
    assert bare.warp_rnnt("install", "-f", few).returncode == 0
    assert (bare.distributions(), asked) == (["cu121"], [])


def test_with_no_source_no_index_is_asked(bare, installer, strangers):
    bare.nvidia(11020, 80)
    bare.install_ptx()
    done = bare.warp_rnnt("install")
    assert (done.returncode, bare.distributions(), strangers) == (1, [], [])
    assert "warp-rnnt-cu112" in done.stderr  # the installer's own words about the first choice
    assert "give --find-links FOLDER" in done.stderr
    assert "the PTX in warp-rnnt itself serves" in done.stderr


NARROW = {"no code": {"targets": ["sm_75"], "ptx": []}, "PTX": {"targets": ["sm_75"]}}


@pytest.mark.parametrize("holds", NARROW)
def test_a_narrow_build_is_passed_over_and_later_replaced(bare, installer, wheels, holds):
    bare.nvidia(12010, 90)
    variant_wheel(bare.root / "narrow", "cu121", **NARROW[holds])
    variant_wheel(bare.root / "narrow", "cu118")
    assert install(bare, bare.root / "narrow") == "cu118"
    assert install(bare, wheels) == "cu121"
    manifest = json.loads((bare.packages / "warp_rnnt_cu121/manifest.json").read_bytes())
    assert "sm_90" in manifest["targets"]


@only_uv
@pytest.mark.parametrize("named", ["", "cu121"])
def test_a_narrow_build_alone_is_a_failure(bare, installer, named):
    bare.nvidia(12010, 90)
    bare.env["WARP_RNNT_VARIANT"] = named
    variant_wheel(bare.root / "narrow", "cu121", **NARROW["no code"])
    done = bare.warp_rnnt("install", "-f", "narrow")
    assert done.returncode == 1
    assert "cu121: this build of it has no code for sm_90" in done.stderr


@only_uv
def test_a_sound_variant_needs_no_source(bare, installer):
    bare.nvidia(12010, 90)
    bare.install("cu121")
    assert install(bare, "no such folder") == "cu121"


@only_pip
def test_a_target_in_the_installers_settings_gets_one_variant(bare, installer, wheels):
    bare.nvidia(12010, 90)
    bare.env["PIP_TARGET"] = str(bare.root / "target")
    done = bare.warp_rnnt("install", "-f", wheels)
    assert (done.returncode, "not on this Python's path" in done.stdout) == (0, True)
    assert len(list(bare.root.glob("target/*.dist-info"))) == 1


@only_uv
def test_uv_has_a_variable_of_its_own(bare, installer, few):
    bare.env["UV_FIND_LINKS"] = str(few)
    assert bare.warp_rnnt("install", "--no-index").returncode == 0
    assert bare.distributions() == ["cu121"]


def test_a_dry_run_prints_the_commands_and_installs_nothing(bare, installer, wheels):
    bare.amd(120001)
    done = bare.warp_rnnt("install", "--dry-run", "-f", wheels, "--", "-q")
    assert (done.returncode, bare.distributions()) == (0, [])
    for line in done.stdout.splitlines()[-2:]:
        words = split_line(line)
        assert (words[: len(installer)], words[-1]) == (installer, "-q")
        bare.run(*words, check=True)
    assert bare.distributions() == ["rocm64", "rocm70"]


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
    code = "from warp_rnnt._install.advice import installer; installer(); import setuptools"
    done = fake.run(fake.python, "-c", code)
    assert done.returncode == 0, done.stderr
