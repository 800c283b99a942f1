import pytest

import tensorkeep as tk
from tensorkeep.core.tree.keys import Renamer


@pytest.mark.parametrize(
    ("renames", "old", "new"),
    [
        ({"enc": "body"}, "enc.0.weight", "body.0.weight"),
        ({"enc": "body"}, "encoder.weight", "encoder.weight"),
        ({"enc": "body"}, "dec.enc.weight", "dec.enc.weight"),
        ({"enc.": "body."}, "enc", "body"),
        ({"module": ""}, "module.weight", "weight"),
        ({"": "net"}, "weight", "net.weight"),
        ({"a": "b", "a.x": "c", "b": "a"}, "a.x.weight", "c.weight"),
    ],
)
def test_a_rename_ends_at_a_dot(renames, old, new):
    assert Renamer(renames)(old) == new


def test_a_rename_that_matched_nothing_suggests_the_whole_path():
    renamer = Renamer({"enc": "body"})
    renamer("model.enc.weight")
    with pytest.raises(tk.UsageError, match=r"named 'enc'.*'model\.enc'"):
        renamer.require_all_used(["model.enc.weight"])
