import sys

from ._install import commands
from ._run import command

if __name__ == "__main__":
    # What follows `run` is another program's command line.
    sys.exit(command.main(sys.argv[2:]) if sys.argv[1:2] == ["run"] else commands.main())
