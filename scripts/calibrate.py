"""The same as `vla-rl calibrate`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["calibrate", *sys.argv[1:]]))
