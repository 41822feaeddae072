"""The same as `vla-rl collect`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["collect", *sys.argv[1:]]))
