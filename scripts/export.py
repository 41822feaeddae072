"""The same as `vla-rl export`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
