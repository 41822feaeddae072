"""The same as `vla-rl sft`."""

import sys

from vla_rl.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
