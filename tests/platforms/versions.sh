#!/usr/bin/env bash
# Runs pytest under other versions of Python and torch: versions.sh FOLDER NAME ARGUMENTS...
# The environment FOLDER/NAME is made on first use. Run it from the checkout's root.
set -euo pipefail
home=$(realpath -m "$1/$2") name=$2
shift 2

mapfile -t dependencies < <(sed -n '/^dependencies = /,/^]/s/^ *"\(.*\)",$/\1/p' pyproject.toml)
case $name in
oldest)
    packages=(python=3.10 'pytorch=2.6.0=cpu*' numpy=1.24)
    dependencies=("${dependencies[@]/>=/==}")
    ;;
python3.13) packages=(python=3.13 'pytorch=2.14.*=cpu*') ;;
python3.14) packages=(python=3.14 'pytorch=*=cpu*') ;;
torch2.5) packages=(python=3.11 'pytorch=2.5.1=cpu*') ;;
*)
    echo "there is no environment named $name" >&2
    exit 2
    ;;
esac

if [[ ! -x $home/bin/python ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "skipped: micromamba, which fetches the other versions, is absent"
        exit 0
    fi
    micromamba create -y -q -p "$home" --override-channels -c conda-forge "${packages[@]}" pip
fi
"$home/bin/python" -m pip install --quiet --root-user-action=ignore "${dependencies[@]}" \
    dill hypothesis pytest pytest-xdist safetensors torchfile
"$home/bin/python" -c 'import sys, torch; print("Python", sys.version.split()[0], "torch", torch.__version__)'
PYTHONPATH=$PWD/src "$home/bin/python" -m pytest "$@"
