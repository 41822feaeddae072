"""The same as `vla-rl serve`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
