#!/bin/sh
# Installs vla-rl with no extra outside the checkout, as a newcomer would, and runs the main job briefly.
# Usage: wheel-check.sh UV [wheel|git] [PYTHON_VERSION]. `git` installs the last commit from the checkout's URL.
set -eu
uv=$1 source=${2:-wheel} version=${3:-3.11}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [ "$source" = wheel ]; then
    "$uv" build --quiet --wheel --out-dir "$work"
    package=$(echo "$work"/*.whl)
else
    package="vla-rl @ git+file://$PWD"
fi
# The pins are resolved for 3.12, so another Python takes only torch's.
[ "$version" = 3.12 ] && pins=. || pins='^torch=='
grep "$pins" requirements/pins.txt >"$work/pins.txt"
cd "$work"
PYENV_VERSION=$version "$uv" venv --quiet --python "$version" env
"$uv" pip install --quiet --python env --constraints pins.txt "$package"
env/bin/vla-rl train algo.iterations=4 algo.episodes=24 eval.episodes=4 val.episodes=2 run.dir=run
test -s run/report.html
env/bin/vla-rl eval policy.path=run/policy eval.episodes=2

refuses() {
    fix=$1 status=0
    shift
    XDG_CACHE_HOME=$work env/bin/vla-rl train "$@" 2>refusal || status=$?
    cat refusal
    test "$status" = 2
    grep -q "$fix" refusal
}
refuses "vla-rl setup sim=libero" sim=libero policy=pi0_tiny
refuses "'ray' extra" runtime=ray
echo "The $source install works outside the checkout, on Python $version."
