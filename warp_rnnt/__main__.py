import sys

from ._install.commands import main

if __name__ == "__main__":
    sys.exit(main())
