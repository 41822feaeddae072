#!/bin/sh
# Builds the wheel, installs it with no extra outside the checkout, and runs the main job briefly.
set -eu
uv=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$uv" build --quiet --wheel --out-dir "$work"
"$uv" venv --quiet "$work/env"
"$uv" pip install --quiet --python "$work/env" --constraints requirements/pins.txt "$work"/*.whl
cd "$work"
env/bin/vla-rl train algo.iterations=4 algo.episodes=24 eval.episodes=4 val.episodes=2 run.dir=run
test -s run/report.html
env/bin/vla-rl eval policy.path=run/policy eval.episodes=2

status=0
XDG_CACHE_HOME=$work env/bin/vla-rl train sim=libero policy=pi0_tiny 2>refusal || status=$?
cat refusal
test "$status" = 2
grep -q "vla-rl setup sim=libero" refusal
echo "The wheel works outside the checkout."
