#!/bin/sh
# Installs the OpenGL libraries that the LIBERO tests need, where that takes no password.
# The argument `ros` adds Debian's ROS 1 and the tools that build ROS 2 messages, and `browser` adds Chromium.
# It never fails: without them, pytest names the skipped group and the command that enables it.
packages="libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri libglib2.0-0 libosmesa6"
for group in "$@"; do
    [ "$group" != browser ] || packages="$packages chromium"
    [ "$group" != ros ] || packages="$packages python3-rosmaster python3-rospy python3-actionlib python3-actionlib-msgs
        python3-sensor-msgs python3-geometry-msgs python3-std-msgs python3-dynamic-reconfigure python3-numpy cmake g++"
done

command -v apt-get >/dev/null || exit 0
missing=""
for package in $packages; do
    # Newer releases add the suffix t64 to some names.
    dpkg-query -W -f '${Status}\n' "$package" "${package}t64" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
[ -n "$missing" ] || exit 0

sudo=""
[ "$(id -u)" = 0 ] || sudo="sudo -n"
# shellcheck disable=SC2086
{ $sudo apt-get update -qq &&
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing; } >/dev/null 2>&1 ||
    echo "Some tests need system packages. To enable them: sudo apt-get install$missing"
