"""The same as `vla-rl classifier`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["classifier", *sys.argv[1:]]))
