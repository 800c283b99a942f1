"""A torch that is too old gets one clear error. `make test-versions` has a real one."""

import json
import re

import pytest
import torch

from tests.support import ROOT, run_python, stock_dumps

IS_TOO_OLD = torch.__version__ < "2.6.0a0"
EVERY_USE = """
    import json, sys, torch
    path, version = sys.argv[1:]
    torch.__version__ = type(torch.__version__)(version)
    import tensorkeep as tk
    model = torch.nn.Linear(2, 2)
    uses = {
        "save": lambda: tk.dumps(model.state_dict()),
        "load": lambda: tk.load(path),
        "open": lambda: tk.open(path).tree.torch(),
        "split": lambda: tk.split(model.weight),
        "patch": lambda: tk.patch().undo(),
        "load_into": lambda: tk.load_into,
        "meta_parameters": lambda: tk.meta_parameters,
        "restore_optimizer": lambda: tk.restore_optimizer,
        "Checkpointer": lambda: tk.Checkpointer,
        "distributed": lambda: tk.distributed.send_object,
        "numpy": lambda: tk.load(path, framework="numpy"),
        "shrink": lambda: tk.shrink(path, path),
    }
    errors = {}
    for name, use in uses.items():
        try:
            use()
            errors[name] = ""
        except tk.UsageError as error:
            errors[name] = error.cause
    print(json.dumps(errors))
"""


def errors_under(version, folder):
    (path := folder / "model.pt").write_bytes(stock_dumps(torch.ones(2)))
    return json.loads(run_python(EVERY_USE, path, version))


def test_a_torch_that_is_too_old(tmp_path):
    version = torch.__version__ if IS_TOO_OLD else "2.5.1+cu121"
    errors = errors_under(version, tmp_path)
    assert (errors.pop("numpy"), errors.pop("shrink")) == ("", "")
    oldest = re.search(r'"torch>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    cause = f"tensorkeep needs torch {oldest} or later, and this is torch {version}"
    assert errors == dict.fromkeys(errors, cause)


@pytest.mark.skipif(IS_TOO_OLD, reason="this torch is too old")
def test_a_prerelease_of_the_oldest_torch(tmp_path):
    assert not any(errors_under("2.6.0a0+ecf3bae40a.nv25.01", tmp_path).values())
