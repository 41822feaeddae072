"""The same as `vla-rl train`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
