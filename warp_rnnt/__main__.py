import sys

from . import _run
from ._install import commands

if __name__ == "__main__":
    # What follows `run` is another program's command line.
    sys.exit(_run.main(sys.argv[2:]) if sys.argv[1:2] == ["run"] else commands.main())
