"""Only the gate unpickles, or looks up a name from a file. Import contracts cannot show that."""

import ast
import re
from pathlib import Path

import pytest

import tensorkeep

SOURCE = Path(tensorkeep.__file__).parent
GATE = "frameworks/gate.py"
RUNS_CODE = re.compile(
    r"_?pickle\._?(loads?|Unpickler)|marshal\.loads?|(dill|cloudpickle|joblib|runpy|shelve)(\..*)?"
    r"|(torch|numpy)(\.\w+)*\.(_?load|_legacy_load|_load_from_bytes|read_array|PackageImporter)"
    r"|eval|exec|(pkgutil\.resolve_name|pydoc\.locate)"
)
IMPORTS_BY_NAME = {"importlib.import_module", "__import__", "sys.modules.get"}
# Those that look a module up by a computed name, with where that name comes from.
COMPUTED_NAMES = {
    "frameworks/capture.py": "a live object that is being saved",
    "frameworks/constructors/torch.py": "its own list of torch's constants",
    "core/tree/scratch.py": "a file, but it only reads a list of names off an imported class",
    "integrations/lightning.py": "its own list of Lightning's packages",
    "integrations/staging.py": "its own list of the modules that write safetensors",
    "formats/catalog.py": "the table of formats",
}


def breaches(text):
    """Yields "runs" or "looks up", with the line's code, for each thing that is the gate's job."""
    tree, full_names = ast.parse(text), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                full_names[alias.asname or alias.name] = prefix + alias.name

    def full_name(node):
        if isinstance(node, ast.Attribute):
            return f"{full_name(node.value)}.{node.attr}"
        return full_names.get(node.id, node.id) if isinstance(node, ast.Name) else "?"

    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and node.args]
    copies = [c.func for c in calls if ast.unparse(c).startswith("pickle.loads(pickle.dumps(")]
    for node in ast.walk(tree):
        name, key = full_name(node), None
        if isinstance(node, ast.Call) and full_name(node.func) in IMPORTS_BY_NAME:
            key = node.args[0]
        elif isinstance(node, ast.Subscript) and full_name(node.value) == "sys.modules":
            key = node.slice
        elif isinstance(node, ast.keyword) and node.arg == "everything":
            name = "exec"  # permission for every name
        if RUNS_CODE.fullmatch(name) and node not in copies:
            yield "runs", ast.unparse(node)
        if key and not is_fixed(key):
            yield "looks up", ast.unparse(node)


def is_fixed(name):
    """A literal, or one of our own modules."""
    own = re.match(r"f['\"](tensorkeep|\{__name__\}|\{__package__\})\.", ast.unparse(name))
    return isinstance(name, ast.Constant) or bool(own)


def test_only_the_gate_runs_or_looks_up_names():
    found = [
        (name, kind, code)
        for path in SOURCE.rglob("*.py")
        if (name := path.relative_to(SOURCE).as_posix()) != GATE
        for kind, code in breaches(path.read_text(encoding="utf-8"))
        if kind == "runs" or name not in COMPUTED_NAMES
    ]
    assert not found


@pytest.mark.parametrize(
    "text",
    [
        "import pickle; pickle.loads(data)",
        "from pickle import Unpickler as U\nclass Mine(U): pass",
        "from torch import serialization; run = serialization.load",
        "import torch; torch.jit.load(f)",
        "import numpy as np; np.load(f)",
        "from importlib import import_module; import_module(name.module)",
        "import sys; sys.modules[name]",
        "eval(text)",
        "Permissions(everything=True)",
    ],
)
def test_a_breach_is_found(text):
    assert list(breaches(text))


def test_the_security_page_points_to_the_gate():
    page = Path(__file__).parents[1] / "docs" / "security.md"
    assert GATE in page.read_text(encoding="utf-8")
    assert {kind for kind, _ in breaches((SOURCE / GATE).read_text(encoding="utf-8"))} == {
        "runs",
        "looks up",
    }
