#!/bin/sh
# Makes sure that the tests can find a Redis or Valkey server: on PATH, or in .tools/redis/bin.
set -eu
cd "$(dirname "$0")/.."
PATH="$PATH:$PWD/.tools/redis/bin"

found() {
    command -v redis-server >/dev/null || command -v valkey-server >/dev/null
}

# Installing redis-server would also start a system service. That package holds only a link to a
# program in redis-tools, so make the same link.
from_debian() {
    command -v apt-get >/dev/null || return 1
    sudo=
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    install="$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y redis-tools"
    $install || { $sudo apt-get update -qq && $install; } || return 1
    mkdir -p .tools/redis/bin
    ln -sf "$(command -v redis-check-rdb)" .tools/redis/bin/redis-server
}

from_conda_forge() {
    command -v micromamba >/dev/null || return 1
    rm -rf .tools/redis
    micromamba create -q -y -p "$PWD/.tools/redis" --override-channels -c conda-forge redis-server
}

found || { from_debian && found; } || { from_conda_forge && found; } || {
    echo "Could not install Redis. Put redis-server or valkey-server on PATH." >&2
    exit 1
}
