#!/bin/sh
# Makes sure that the tests can find a Prometheus server: on PATH, or in .tools/prometheus/bin.
set -eu
cd "$(dirname "$0")/.."
PATH="$PATH:$PWD/.tools/prometheus/bin"

found() {
    command -v prometheus >/dev/null
}

from_conda_forge() {
    command -v micromamba >/dev/null || return 1
    rm -rf .tools/prometheus
    micromamba create -q -y -p "$PWD/.tools/prometheus" --override-channels -c conda-forge prometheus
}

# Unpacked and not installed, which would also start a system service.
from_debian() {
    command -v apt-get >/dev/null || return 1
    mkdir -p .tools/prometheus
    (
        cd .tools/prometheus &&
            apt-get download -qq prometheus &&
            dpkg-deb --extract prometheus_*.deb . &&
            ln -sfn usr/bin bin
    )
}

found || { from_conda_forge && found; } || { from_debian && found; } || {
    echo "Could not install Prometheus. Put prometheus on PATH." >&2
    exit 1
}
