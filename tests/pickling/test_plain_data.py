"""The fast paths for plain data, each against the plain path and against stock."""

import copyreg
import io
import os
import pickle
import re
from collections import OrderedDict
from itertools import product
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.core.tree.nodes import PlainData
from tensorkeep.pickling import reader, runs, writer
from tests.pickling.runs import compare_paths, outline, read, runs_everywhere
from tests.support import assert_same, stock_dumps

TEXT = st.sampled_from(["id", "é", "e(", "", "x" * 255, "y" * 256]) | st.text(max_size=4)
INTEGERS = st.sampled_from([0, 255, 256, 65536, -1, 2**31 - 1, -(2**31), 2**31, 2**70])
ATOMS = st.one_of(st.none(), st.booleans(), INTEGERS, st.floats(), TEXT)
KEYS = st.one_of(TEXT, INTEGERS, st.tuples(INTEGERS, TEXT))
RECORDS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=5),
        st.lists(inner, max_size=5).map(tuple),
        st.dictionaries(KEYS, inner, max_size=4),
    ),
    max_leaves=8,
)


@st.composite
def tables(draw):
    """Long lists and dicts of a few kinds of rows, with sharing, and at times a stranger."""
    kinds = draw(st.lists(RECORDS, min_size=1, max_size=3))
    count = draw(st.sampled_from([3, 16, 40, 130]))
    rows = [pickle.loads(pickle.dumps(kinds[at % len(kinds)])) for at in range(count)]
    if draw(st.booleans()):
        rows = [{"name": f"row {at // 2}", "value": row} for at, row in enumerate(rows)]
    for extra in draw(
        st.lists(st.sampled_from(["again", "cycle", "tensor", "ordered"]), max_size=2)
    ):
        made = {"again": rows[1], "cycle": rows, "tensor": torch.ones(2), "ordered": OrderedDict()}
        rows.insert(draw(st.integers(0, count)), made[extra])
    table = draw(st.sampled_from([rows, dict(enumerate(rows))]))
    numbers = draw(st.lists(st.floats() | INTEGERS, max_size=2)) * draw(st.sampled_from([2, 1100]))
    return draw(st.permutations([rows[2], table, numbers, table]))


@settings(max_examples=30)
@given(tables())
def test_plain_data_is_written_as_the_plain_path_writes_it(saved):
    quickly = tk.dumps(saved)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PlainData, "includes", lambda *_: False)
        patch.setattr(writer, "spell_numbers", lambda _: None)
        patch.setattr(writer, "_FEW", 0)
        patch.setattr(writer._TreePickler, "_columns", lambda *_: False)
        assert tk.dumps(saved) == quickly
    assert outline(torch.load(io.BytesIO(quickly), weights_only=False)) == outline(saved)


@settings(max_examples=30)
@given(tables(), st.sampled_from([stock_dumps, tk.dumps]))
def test_plain_data_is_read_as_it_was_saved(saved, dumps):
    data = dumps(saved)
    for enabled, weights_only in [(True, None), (False, None), (True, False)]:
        with runs_everywhere(enabled):
            assert outline(tk.loads(data, weights_only=weights_only)) == outline(saved)


OPCODES = [
    *(b"}", b"]", b")", b"(", b"(", b"e", b"u", b"t", b"a", b"s", b"\x85", b"\x86", b"0", b"2"),
    *(b"N", b"K\1", b"G12345678", b"X\1\0\0\0a", b"X\1\0\0\0b", b"X\1\0\0\0\xff"),
    *(b"q\0", b"q\1", b"r\1\0\0\0", b"r\xff\xff\xff\x7f", b"h\0", b"h\1", b"j\xff\xff\xff\x7f"),
    *(b"}(", b"](", b"}q\0", b"]q\1", b"X\1\0\0\0cq\1", b"NNs", b"Na", b"\x94"),
    *(b"cos\nsystem\n", b"\x93", b")R", b"\x82\1", b"NQ", b"X\4\0\0\0c\nc\n"),
]


def test_runs_make_of_any_opcodes_what_the_plain_path_does():
    random = Random(0)
    pickles = (b"".join(random.choices(OPCODES, k=random.randrange(12))) for _ in range(3000))
    assert sum(map(compare_paths, pickles)) > 100


def test_runs_make_of_damaged_tables_what_the_plain_path_does():
    random = Random(0)
    rows = [{"id": at, "size": (at % 2, "px"), "box": [0.5, None]} for at in range(6)]
    readable = 0
    for _ in range(1000):
        data = bytearray(pickle.dumps(rows, 2)[2:-1])
        at = random.randrange(len(data))
        data[at : at + random.randrange(3)] = random.choice([*OPCODES, random.randbytes(1)])
        readable += compare_paths(bytes(data))
    assert readable > 50


@pytest.mark.parametrize("code", [None, 240])
def test_a_name_that_got_into_a_run_would_not_be_looked_up(code, monkeypatch):
    """As if the pattern that keeps names out had a hole."""
    pattern = runs._opcode_pattern().pattern.replace(b"(", rb"(c\w+\n\w+\n|\x82.|R|", 1)
    monkeypatch.setattr(runs, "_opcode_pattern", lambda: re.compile(pattern, re.DOTALL))
    name = b"cos\ngetpid\n"
    if code:
        name = b"\x82%c" % code
        monkeypatch.setitem(copyreg._inverted_registry, code, ("os", "getpid"))
        monkeypatch.setitem(copyreg._extension_cache, code, os.getpid)
    with runs_everywhere():
        assert read(b"\x80\x02(NNNN" + name + b")Rl.")[-1].name == "os.getpid"


@pytest.mark.parametrize("dumps", [stock_dumps, tk.dumps])
def test_most_of_a_table_is_read_in_runs(dumps, monkeypatch):
    saved = [{"id": at, "name": f"n{at}", "size": (at, 3), "box": [0.5, 1]} for at in range(2000)]
    slow, push_empty = [], reader._TreeUnpickler.do_push_empty
    monkeypatch.setattr(
        reader._TreeUnpickler, "do_push_empty", lambda *args: slow.append(push_empty(*args))
    )
    assert tk.loads(dumps(saved)) == saved
    assert len(slow) < 400


@pytest.mark.parametrize(
    "entries",
    [
        b")" + b"\x85" * 60_000 + b"N",
        b")q\0" + b"h\0\x86q\0" * 80 + b"N",
        b")r\0\1\0\0"
        + b"".join(
            writer.spell_get(at) + b"\x86" + writer.spell_put(at + 1) for at in range(256, 330)
        )
        + b"N",
        b"".join(pickle.dumps(key, 2)[2:-3] + b"N" for key in product((-1, -2), repeat=12)),
    ],
    ids=["deep", "doubling in one slot", "doubling", "colliding"],
)
def test_costly_keys_are_refused_amid_a_run(entries):
    padding = b"K\1" * 40_000
    with pytest.raises(tk.LimitError):
        read(b"\x80\x02](" + padding + b"}(" + entries + b"u" + padding + b"e.")


def test_a_trusted_load_hands_only_plain_pickles_to_the_unpickler(monkeypatch):
    saved = {"rows": [{"id": at} for at in range(50)], "other": 1}
    mixed = {**saved, "weight": torch.ones(2)}
    assert_same(tk.loads(tk.dumps(mixed), weights_only=False), mixed)
    assert tk.loads(tk.dumps(saved), weights_only=False, only="other") == {"other": 1}
    data = tk.dumps(saved)
    with pytest.raises(tk.CorruptError):
        tk.loads(data.replace(b"other", b"otter"), weights_only=False)
    monkeypatch.delattr(reader, "_TreeUnpickler")
    assert tk.loads(data, weights_only=False) == saved
    with pytest.raises(NameError):
        tk.loads(data)


def test_a_key_that_is_not_plain_is_found():
    keys = [type("Text", (str,), {})("key"), (1, frozenset())]
    for key in keys:
        assert not PlainData().includes([{"a": 1, key: 2} for _ in range(20)])
    plain = PlainData()
    assert plain.includes([{"a": 1, 3: (2,)} for _ in range(20)])
    assert len(plain.containers) == 22


def test_a_tuple_that_its_own_plain_list_holds_stays_one_tuple():
    saved = (list(range(20)),)
    saved[0].append(saved)
    for load in (tk.loads, lambda data: torch.load(io.BytesIO(data), weights_only=False)):
        loaded = load(tk.dumps(saved))
        assert loaded[0][-1] is loaded


class Logging:
    def __init__(self, log):
        self.log = log

    def __reduce__(self):
        self.log.append(torch.ones(1))
        return int, ()


@pytest.mark.parametrize("log_comes_first", [True, False])
def test_plain_data_that_an_object_changes_meanwhile_is_saved_as_stock_saves_it(log_comes_first):
    def saved_by(dumps):
        log = list(range(20))
        saved = [log, Logging(log)] if log_comes_first else [Logging(log), log]
        return torch.load(io.BytesIO(dumps(saved)), weights_only=False)

    assert_same(saved_by(tk.dumps), saved_by(stock_dumps))


def test_verify_names_a_tensor_that_lies_among_plain_data(tmp_path):
    rows = [[0.5] * 20 for _ in range(20)]
    tk.save({"rows": rows, "mixed": [*rows, torch.tensor([torch.nan])]}, tmp_path / "a.pt")
    assert [each.path for each in tk.verify(tmp_path / "a.pt", finite=True).problems] == [
        "mixed.20"
    ]


CELLS = [
    lambda at: at * 300,
    lambda at: f"text {at % 7}",
    lambda at: f"text {at}",
    lambda at: f"text {at + 1}" if at % 3 else None,
    lambda at: (at, f"text {at}"),
    lambda at: (at % 2, 224),
    lambda at: [at / 2, True],
    lambda at: {"key": at, at: []} if at == 260 else {"key": at},
]


@settings(max_examples=25)
@given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_columns_write_what_the_plain_path_does(cells, has_names, has_keys):
    rows = [[cell(at) for cell in cells] for at in range(600)]
    rows = [dict(zip("abcd", row, strict=False)) for row in rows] if has_names else rows
    table = {f"text {at}": row for at, row in enumerate(rows)} if has_keys else rows
    saved = [table, rows[300], cells[0](599), "text 400"]
    quickly = writer.write_pickle(saved).data
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer._TreePickler, "_columns", lambda *_: False)
        assert writer.write_pickle(saved).data == quickly
    assert outline(pickle.loads(quickly)) == outline(saved)
