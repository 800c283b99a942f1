import copy
import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.support import assert_same, run_python, storage_id


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(*checkpoints):
    for number, checkpoint in enumerate(checkpoints):
        torch.save(checkpoint, f"{number}.pt")
    return [f"{number}.pt" for number in range(len(checkpoints))]


def averaged(*checkpoints, **options):
    tk.average(saved(*checkpoints), "out.pt", force=True, **options)
    return torch.load("out.pt")


def trained(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := model(torch.rand(8, 4)).square().sum()).backward()
        optimizer.step()
        state = {"optimizer": optimizer.state_dict(), "epoch": step, "loss": loss.detach()}
        yield model, copy.deepcopy({"model": model.state_dict(), **state})


def test_it_is_the_mean_of_swa_and_the_rest_is_the_last():
    swa, checkpoints = None, []
    for model, checkpoint in trained(4):
        swa = swa or swa_utils.AveragedModel(model, use_buffers=True)
        swa.update_parameters(model)
        checkpoints.append(checkpoint)
    report = tk.average(saved(*checkpoints), "out.pt")
    result, wanted = torch.load("out.pt"), swa.module.state_dict()
    wanted["1.num_batches_tracked"] = torch.tensor(4)
    torch.testing.assert_close(result.pop("model"), wanted)
    assert_same(result, {"epoch": 3, "loss": checkpoints[-1]["loss"]})
    assert report.from_last == ["model.1.num_batches_tracked", "loss"]
    assert "optimizer state (12 tensors) is left out" in str(report)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64]
)
def test_a_weighted_mean_is_rounded_once(dtype):
    torch.manual_seed(0)
    values = [(6e4 * torch.rand(300_000)).to(dtype) for _ in range(3)]
    wide = torch.complex128 if dtype.is_complex else torch.float64
    exact = sum(each.to(wide) * weight for each, weight in zip(values, (1, 2, 5), strict=True)) / 8
    assert_same(averaged(*({"w": v} for v in values), weights=[1, 2, 5])["w"], exact.to(dtype))


def test_a_source_of_weight_zero_does_not_count():
    assert averaged([torch.full((2,), torch.inf)], [torch.ones(2)], weights=[0, 1])[0].sum() == 2


def test_any_mix_of_formats_layouts_and_dtypes():
    models = [nn.Linear(3, 2) for _ in range(3)]
    torch.save({"model": models[0]}, "whole.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(models[1].double().state_dict(), "b.safetensors")
    transposed = models[2].weight.detach().T.contiguous().T
    torch.save({"model": {"bias": models[2].bias, "weight": transposed}}, "c.pt")
    tk.average(["whole.pt", "b.safetensors", "c.pt"], "out.safetensors", key="model")
    for name, mean in safetensors.torch.load_file("out.safetensors").items():
        assert_same(mean, (sum(m.state_dict()[name].double() for m in models) / 3).float())


def test_views_stay_views():
    def views(value):
        return {"qkv": (whole := torch.full((4, 4), value)), "k": whole[1:3].T}

    result = averaged(views(1.0), views(2.0))
    assert storage_id(result["qkv"]) == storage_id(result["k"])
    assert_same(result, views(1.5))


@pytest.mark.parametrize(
    ("first", "head", "is_tied"),
    [
        ({"embed": 3.0}, 2, True),
        ({"embed": 3.0, "head": 3.0}, 2, True),
        ({"embed": 3.0, "head": 5.0}, 3, False),
    ],
)
def test_a_tie_stays_unless_a_source_has_other_values(first, head, is_tied):
    first = {name: torch.full((2,), value) for name, value in first.items()}
    result = averaged(first, dict.fromkeys(("embed", "head"), torch.ones(2)))
    assert (result["embed"].tolist(), result["head"].tolist()) == ([2, 2], [head, head])
    assert (storage_id(result["embed"]) == storage_id(result["head"])) == is_tied


W = {"w": torch.ones(2)}
INT8 = {"fc.weight": torch.ones(2, 2, dtype=torch.int8), "fc.SCB": torch.ones(2)}


@pytest.mark.parametrize(
    ("first", "options", "error", "cause"),
    [
        ({"w": torch.ones(3)}, {}, tk.MismatchError, r"0\.pt: 'w' is float32\[3\] here"),
        ({"v": torch.ones(2)}, {}, tk.MismatchError, "no weights for 'w'"),
        ({**W, "v": torch.ones(2)}, {}, tk.MismatchError, "weights for 'v'"),
        (INT8, {}, tk.UsageError, "'fc.weight' is quantized"),
        ({"w": torch.ones(2).to(torch.float8_e5m2)}, {}, tk.UsageError, "quantized"),
        ({"w": torch.ones(2).to_sparse()}, {}, tk.UsageError, "sparse_coo"),
        (W, {"weights": [1]}, tk.UsageError, "1 weights for 2"),
        (W, {"weights": [1, -1]}, tk.UsageError, "more than zero"),
        (W, {"key": "model"}, tk.UsageError, "key 'model'"),
    ],
)
def test_what_cannot_be_averaged_writes_nothing(first, options, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        averaged(first, W, **options)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_damaged_source_is_named(tmp_path):
    marked = torch.full((100,), 1.5)
    sources = saved({"w": marked}, {"w": marked})
    data = bytearray((tmp_path / "0.pt").read_bytes())
    data[data.index(marked.numpy().tobytes())] ^= 1
    (tmp_path / "0.pt").write_bytes(data)
    with pytest.raises(tk.CorruptError, match=r"0\.pt: tensor 'w' is damaged"):
        tk.average(sources, "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_the_command_needs_no_torch(capsys):
    sources = saved({"w": torch.zeros(2)}, {"w": torch.ones(2)})
    printed = run_python(f"""
        from tests.formats.digests import block_torch
        block_torch()
        from tensorkeep.cli.main import main
        assert main(["average", *{sources}, "--weights", "1,3", "-o", "out.pt", "--json"]) == 0
    """)
    assert json.loads(printed)["weights"] == [0.25, 0.75]
    assert torch.load("out.pt")["w"].tolist() == [0.75, 0.75]
    assert main(["average", *sources, "--output", "out.pt"]) == 2
    assert "--force" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 2e5), (torch.float32, 1e39)])
def test_a_mean_that_overflows_the_last_dtype_is_refused(dtype, large, tmp_path):
    wide, narrow = (
        {"w": torch.tensor([1.0, large], dtype=torch.float64)},
        {"w": torch.ones(2).to(dtype)},
    )
    with pytest.raises(tk.UsageError, match="mean of 'w' would overflow"):
        averaged(wide, narrow)
    assert not (tmp_path / "out.pt").exists()
    assert averaged(narrow, wide)["w"][1] == (large + 1) / 2


def test_an_infinity_in_a_source_is_no_overflow():
    mask = {"mask": torch.tensor([0, -torch.inf])}
    assert averaged(mask, {"mask": mask["mask"].half()})["mask"].tolist() == [0, -torch.inf]
    assert averaged(mask, mask, weights=[2, -1])["mask"].tolist() == [0, -torch.inf]


def test_negative_weights_add_task_vectors():
    base, one, other = (torch.tensor(each) for each in ([1.0, 1], [3.0, 1], [1.0, -4]))
    result = averaged(*({"w": each} for each in (base, one, other)), weights=[-1, 1, 1])
    assert_same(result["w"], base + (one - base) + (other - base))
    assert main(["average", "0.pt", "1.pt", "--weights", "-1,2", "-o", "twice.pt"]) == 0
    assert_same(torch.load("twice.pt")["w"], base + 2 * (one - base))
    with pytest.raises(tk.UsageError, match="more than zero"):
        averaged(W, W, W, weights=[0.1, 0.2, -0.3])


def layers(value, prefix="", **others):
    return {f"{prefix}{name}.weight": torch.full((4,), value) for name in ("a", "b")} | others


@pytest.mark.parametrize(
    "prefixes", [("module.", ""), ("", "_orig_mod."), ("bert.", ""), ("", "bert.")]
)
def test_prefixes_are_matched_and_the_names_are_the_lasts(prefixes):
    first, last = prefixes
    assert_same(averaged(layers(1.0, first), layers(3.0, last)), layers(2.0, last))


def test_a_published_model_has_masks_that_a_tuned_one_lacks():
    mask = {"h.0.attn.bias": torch.ones(1, 1, 9, 9).tril()}
    assert_same(averaged(layers(1.0, **mask), layers(3.0)), layers(2.0))
    assert_same(averaged(layers(1.0), layers(3.0, **mask)), layers(2.0, **mask))


def test_a_head_that_only_one_has_is_not_averaged():
    head = {"score.weight": torch.rand(2)}
    for base in (layers(1.0), layers(1.0, "bert.", **{"lm.weight": torch.ones(2)})):
        report = tk.average(saved(base, layers(3.0, "bert.", **head)), "out.pt", force=True)
        assert_same(torch.load("out.pt"), layers(2.0, "bert.", **head))
        assert "Others lack 'score.weight' of 1.pt, which are kept" in str(report)
    with pytest.raises(tk.MismatchError, match=r"no weights for 'decoder\.a"):
        averaged(layers(1.0, "encoder."), layers(1.0, "encoder.") | layers(1.0, "decoder."))
