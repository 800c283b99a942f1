"""Every truncation and many bit flips, of every format: our error, or a result. If the format has
checksums, only the right result."""

import random

import pytest

import tensorkeep as tk
from tensorkeep.formats.opening import open_document
from tests.formats.fixtures import FIXTURES

pytestmark = pytest.mark.filterwarnings("ignore::tensorkeep.TensorkeepWarning")


def load(path):
    return tk.dumps(tk.load(path, "cpu"))


def load_arrays(path):
    return tk.load(path, framework="numpy")


def use_tools(path):
    str(tk.verify(path, finite=True))
    tk.recover(path, path.with_name("recovered"), force=True)
    str(tk.inspect(path))
    str(tk.explain(path))


def damaged(data, cuts, flips):
    chance = random.Random(len(data))
    for size in range(len(data)) if cuts is None else chance.choices(range(len(data)), k=cuts):
        yield f"cut to {size}", data[:size]
    # A tar file is mostly padding, where a flip teaches nothing.
    places = [at for at in range(len(data)) if any(data[max(at - 8, 0) : at + 8])]
    for at in chance.choices(places, k=flips):
        bit = chance.randrange(8)
        yield f"bit {bit} of byte {at}", data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("cuts", "flips"), [(100, 200), pytest.param(None, 3000, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", FIXTURES)
def test_damage(name, cuts, flips, tmp_path, record_property):
    path = FIXTURES[name](tmp_path)
    files = sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]
    right = load(path)
    with open_document(path) as document:
        is_guarded = document.codec or (document.checksummed and not path.is_dir())
    count = 0
    for file in files:
        sound = file.read_bytes()
        for how, data in damaged(sound, cuts and cuts // len(files), flips // len(files)):
            file.write_bytes(data)
            count += 1
            for use in (load, *{0: [load_arrays], 5: [use_tools]}.get(count % 10, [])):
                try:
                    result = use(path)
                except tk.TensorkeepError:
                    continue
                except Exception as error:
                    raise AssertionError(f"{file.name}, {how}: {error!r}") from error
                assert use is not load or not is_guarded or result == right, f"{file.name}, {how}"
        file.write_bytes(sound)
    record_property("damaged files", count)
