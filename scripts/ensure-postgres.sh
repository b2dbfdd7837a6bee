#!/bin/sh
# Make sure that PostgreSQL's server programs are here, and print their directory.
# examples/postgres.py looks in the same places.
set -eu
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/postgres"

found() {
    for initdb in "$(command -v initdb || true)" /usr/lib/postgresql/*/bin/initdb "$prefix/bin/initdb"; do
        if [ -x "$initdb" ] && [ -x "$(dirname "$initdb")/postgres" ]; then
            dirname "$initdb"
            return 0
        fi
    done
    return 1
}

from_debian() {
    command -v apt-get >/dev/null || return 1
    as_root=""
    [ "$(id -u)" -eq 0 ] || as_root="sudo -n"
    $as_root apt-get update -qq &&
        $as_root env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq -y --no-install-recommends postgresql
}

from_conda_forge() {
    command -v micromamba >/dev/null &&
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge postgresql
}

found && exit
from_debian >&2 && found && exit
from_conda_forge >&2 && found && exit
echo "PostgreSQL is missing, and neither apt-get nor micromamba could install it." >&2
echo "Install it, and put its initdb and postgres on PATH." >&2
exit 1
