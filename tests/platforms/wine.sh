#!/usr/bin/env bash
# Runs Python for Windows, with torch for Windows, under wine: wine.sh FOLDER ARGUMENTS...
# FOLDER holds that Python, and is filled on first use (1.6 GB). Run it from the checkout's root.
set -euo pipefail
mkdir -p "$1"
home=$(realpath "$1")
packages=$home/python/Lib/site-packages
shift

skip() {
    echo "skipped: $1"
    exit 0
}

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
# Wine's own C runtime lacks functions that numpy needs, so conda's comes first.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase=n,b;winedbg.exe=d"
export KMP_AFFINITY=disabled # or OpenMP stops with error 179

# Python cannot open its standard streams under wine unless they are pipes.
windows() {
    wine "$@" </dev/null 2>&1 | cat
}

install() {
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary=:all: \
        --target "$packages" --platform win_amd64 --python-version 3.12 "$@"
}

set_up() {
    command -v micromamba >/dev/null || skip "micromamba, which fetches Python for Windows, is absent"
    rm -rf "$home/python"
    micromamba create -y -q -p "$home/python" --platform win-64 -c conda-forge python=3.12
    rm -r "$home/python/lib"            # it would hide Lib
    rm "$home/python/DLLs/_wmi.pyd"     # importing torch would call a function that wine lacks
    install --no-deps torch==2.13.0     # pip would add the dependencies for Linux
    # Newer versions of safetensors and typer load bcryptprimitives.dll, which wine 8 lacks.
    install --no-deps safetensors==0.4.2
    install typer==0.20.0 click==8.1.8 colorama tzdata ml_dtypes numpy rich zlib-ng zstandard \
        filelock fsspec jinja2 networkx==3.6.1 setuptools sympy typing-extensions \
        dill hypothesis pytest pytest-xdist
    "${PYTHON:-python3}" -m pip install --quiet --target "$packages" torchfile # it has no wheel
    # shutil would call another function that wine lacks.
    echo 'import _winapi; del _winapi.CopyFile2' >"$packages/sitecustomize.py"
    windows winecfg -v win10
    touch "$home/ready"
}

command -v wine >/dev/null || skip "wine is not installed"
[[ $(uname -m) == x86_64 ]] || skip "torch for Windows needs an x86-64 machine"
windows cmd /c exit >/dev/null || skip "wine cannot start here"
[[ -e $home/ready ]] || set_up
PYTHONPATH="Z:$PWD/src" windows "$home/python/python.exe" -u "$@"
