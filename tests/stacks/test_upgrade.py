"""Upgrading from the unrelated warp-rnnt 0.7.0, which owns files of the same names as ours."""

import platform
import sysconfig
import zipfile

import pytest

archives = pytest.importorskip("pipeline.package.archives")

OLD_LAYOUT = {
    "warp_rnnt/__init__.py": b"import warp_rnnt._C as core\n",
    "warp_rnnt/test.py": b"",
    f"warp_rnnt/_C{sysconfig.get_config_var('EXT_SUFFIX')}": b"would hide our _C.py if it stayed",
    "warp_rnnt-0.7.0.dist-info/METADATA": b"Metadata-Version: 2.1\n"
    b"Name: warp_rnnt\nVersion: 0.7.0\n",
    "warp_rnnt-0.7.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nTag: py3-none-any\n",
}
CHECK = "import warp_rnnt, warp_rnnt._C; print(warp_rnnt.backend('cpu'), warp_rnnt._C.__file__)"


@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_upgrading_leaves_a_whole_package(dist, environment, tmp_path, tool):
    if tool == "pip":
        install = [environment.python, "-m", "pip", "install", "--no-index"]
    else:
        uv = pytest.importorskip("uv").find_uv_bin()
        install = [uv, "pip", "install", "--no-index", "--python", environment.python]
    old = archives.write_wheel(tmp_path / "warp_rnnt-0.7.0-py3-none-any.whl", OLD_LAYOUT)
    environment.run(*install, old)
    assert (environment.packages / "warp_rnnt/test.py").exists()

    # The user names only the selector or a variant, so its pin has to force the upgrade.
    environment.env["WARP_RNNT_VARIANT"] = "cpu"
    environment.run(*install, "--no-cache-dir", "--find-links", dist, "warp-rnnt-auto")

    (wheel,) = dist.glob(f"warp_rnnt-*{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if name.startswith("warp_rnnt/")]
        expected = {name: archive.read(name) for name in names if not name.endswith("/")}
    found = {
        str(path.relative_to(environment.packages)): path.read_bytes()
        for path in (environment.packages / "warp_rnnt").rglob("*")
        if path.is_file() and path.suffix != ".pyc"
    }
    assert found.keys() == expected.keys()
    assert found == expected
    assert not any(environment.packages.glob("warp_rnnt-0.7.0*"))
    ours = environment.packages / "warp_rnnt/_C.py"
    assert environment.run(environment.python, "-c", CHECK).strip() == f"cpu {ours}"
