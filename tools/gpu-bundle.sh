#!/bin/sh
# Gathers the wheels of requirements/gpu-bundle.txt, for Python 3.12 on x86-64 Linux. Usage: gpu-bundle.sh UV FOLDER
set -eu
uv=$1 bundle=$2 most_mib=45
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pip() { "$uv" tool run --quiet --python 3.12 pip "$@" --quiet --no-deps --constraint requirements/pins.txt; }

# These two are pure Python, and are published only as source.
sources='antlr4-python3-runtime docopt'
pip wheel --wheel-dir "$work/wheels" $sources
platforms=$(for tag in 1 2014 _2_17 _2_24 _2_27 _2_28; do echo "--platform manylinux${tag}_x86_64"; done)
pip download --dest "$work/wheels" --find-links "$work/wheels" --only-binary :all: --python-version 3.12 $platforms \
    --requirement requirements/gpu-bundle.txt

mib=$(($(cat "$work"/wheels/*.whl | wc -c) / 1048576 + 1))
if [ "$mib" -gt "$most_mib" ]; then
    echo "The wheels take $mib MiB, and may take $most_mib. Shorten requirements/gpu-bundle.txt." >&2
    exit 1
fi
mkdir -p "$bundle"
rm -f "$bundle"/*.whl
mv "$work"/wheels/*.whl "$bundle"
echo "$bundle holds under $mib MiB. Copy the checkout with it to the GPU machine, and run: python3 tools/gpu_check.py FOLDER"
