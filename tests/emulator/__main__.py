"""Builds one configuration of the native code, and runs tests of the losses on it.

    python -m tests.emulator [--fast] CONFIGURATION [pytest's arguments]

cuda, hip:          the kernels on the emulator, behind the real launcher, under ASan and UBSan
cpu, cpu-baseline:  the CPU code, with and without AVX2, under ASan and UBSan
threads:            the CPU code under ThreadSanitizer

With no test named, it runs every suite. --fast leaves the sanitizers out.
"""

import argparse
import os
import subprocess
import sys

from . import build

CONFIGURATIONS = ["cuda", "hip", "cpu", "cpu-baseline", "threads"]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("configuration", choices=CONFIGURATIONS)
    parser.add_argument("tests", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    name = options.configuration

    sanitizer = [] if options.fast else build.THREAD if name == "threads" else build.ADDRESS
    pytest = [sys.executable, "-m", "pytest", "--route=cpu", "-m", "not large"]
    # Sanitizers report on the real stderr as they abort, so pytest must not hold it back.
    pytest += ["--capture=sys", "-o", f"testpaths={build.SUITES}"]
    pytest.append(f"--library={build.host_library(sanitizer, avx2=name != 'cpu-baseline')}")
    if name in build.MAKERS:
        pytest.append(f"--{name}-emulator={build.driver(name, sanitizer)}")
    # ThreadSanitizer cannot see how torch's own threads synchronise, so there must be none.
    env = {**os.environ, **build.variables(sanitizer), "OMP_NUM_THREADS": "1"}
    return subprocess.call([*pytest, *options.tests], env=env, cwd=build.ROOT)


if __name__ == "__main__":
    sys.exit(main())
