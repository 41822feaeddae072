"""The same as `vla-rl setup`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["setup", *sys.argv[1:]]))
