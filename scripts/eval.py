"""The same as `vla-rl eval`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
