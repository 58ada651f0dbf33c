import sys

from .commands.cli import main

main(sys.argv[1:])
