#!/usr/bin/env bash
# Runs tests on an emulated 64-bit Arm processor; by default, those of the CPU kernels.
# It needs Debian 12 with the package qemu-user, and pip. The first run downloads Debian's Python
# for Arm and the wheels into $TILEWISE_TEST_ARM, by default .venv/arm; nothing is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$(realpath -m "${TILEWISE_TEST_ARM:-.venv/arm}")

if [ ! -x "$arm/python" ]; then
    mkdir -p "$arm"/{lists,archives}/partial
    : >"$arm/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o "Dir::State=$arm" -o "Dir::State::status=$arm/status" -o "Dir::Cache=$arm")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3.11 libstdc++6
    for package in "$arm"/archives/*.deb; do dpkg -x "$package" "$arm/root"; done
    python3 -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
        python3 -m pip install -q --no-compile --target "$arm/wheels" --only-binary :all: \
            --python-version 3.11 --platform manylinux_2_28_aarch64 \
            --platform manylinux2014_aarch64 -r /dev/stdin pytest hypothesis
    # With -0, this script is sys.executable, so that tests can start further processes.
    cat >"$arm/python" <<END
#!/bin/sh
export PYTHONHOME="$arm/root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$arm/wheels"
exec qemu-aarch64 -L "$arm/root" -cpu neoverse-n1 -0 "\$0" "$arm/root/usr/bin/python3.11" "\$@"
END
    chmod +x "$arm/python"
fi

# test_machines.py only imitates other processors. QEMU 7 fails if a forked child starts threads,
# and does not pass on the advice that pages are idle.
[ $# -gt 0 ] || set -- tests/compute/cpu tests/compute/test_conformance.py \
    -k "not (reference or test_machines or forked or idle_pages)"
PYTHONPATH=$PWD/src exec "$arm/python" -m pytest -q "$@"
