"""The same as `vla-rl conform`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["conform", *sys.argv[1:]]))
