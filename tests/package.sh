#!/usr/bin/env bash
# Installs the package as users do, outside the checkout: from a wheel and from a git URL.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

without_torch() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet "$2"
    "$1/bin/python" - "$checkout/tests/compatibility/0.1.0/saved.pt" <<'PYTHON'
import importlib.resources, importlib.util, sys
import tensorkeep

assert importlib.util.find_spec("torch") is None
assert importlib.resources.files("tensorkeep").joinpath("py.typed").is_file()
assert tensorkeep.load(sys.argv[1], framework="numpy")["bfloat16"].tolist() == [0, 1, 2]
with tensorkeep.open(sys.argv[1]) as checkpoint:
    assert checkpoint.tensors["column"][1:].numpy().tolist() == [11, 21, 31]
    tensorkeep.save({"w": checkpoint.tensors["column"]}, "a.pt")
PYTHON
    for words in "--version" "inspect a.pt" "explain a.pt --html a.html" "verify a.pt" \
        "shrink a.pt b.pt --force" "convert b.pt c.safetensors --force" "diff a.pt c.safetensors" \
        "recover a.pt d.pt --force"; do
        # shellcheck disable=SC2086
        "$1/bin/tensorkeep" $words >/dev/null
    done
    rm a.html
    manual=$("$1/bin/tensorkeep" --help | sed -n 's/^ *Manual: //p')
    test -f "$manual" -a -f "$(dirname "$manual")/docs/reference.md"
}

"${PYTHON:-python3}" -m venv from-wheel
from-wheel/bin/pip wheel --quiet --no-deps --wheel-dir . "$checkout"
wheel=$(echo ./tensorkeep-*.whl)
without_torch from-wheel "$wheel"
without_torch from-git "git+file://$checkout"

from-wheel/bin/pip install --quiet "${wheel}[torch]" "${TORCH:-torch}"
from-wheel/bin/python - <<'PYTHON'
import tensorkeep, tensorkeep.distributed, torch

assert torch.load("b.pt")["w"].tolist() == [1, 11, 21, 31]
for name in tensorkeep.__all__:
    getattr(tensorkeep, name)
model = torch.nn.Linear(2, 2)
with tensorkeep.Checkpointer("run") as checkpointer:
    checkpointer.save(1, model=model, optimizer=torch.optim.Adam(model.parameters()))
assert tensorkeep.Checkpointer("run").restore(model=model, optimizer=None).step == 1
PYTHON
echo "The wheel and the git URL install and work, with and without torch."
