"""The page of `explain --html`, in a real browser."""

import pytest
import torch

import tensorkeep as tk
from tests.browser import MARKUP, browser, playwright  # noqa: F401


@pytest.fixture
def visit(browser, tmp_path):  # noqa: F811
    """Opens the page of an object. Afterwards, it must have raised nothing and fetched nothing."""
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    address = (tmp_path / "page.html").as_uri()

    def visit(obj):
        (tmp_path / "page.html").write_text(tk.explain(obj).to_html(), "utf-8")
        page.goto(address)
        return page

    yield visit
    page.close()
    assert (errors, requests) == ([], [address])


def share(page, path):
    tile, whole = page.locator(f'#map [title^="{path} "]'), page.locator("#map")
    boxes = tile.bounding_box(), whole.bounding_box()
    return boxes[0]["width"] * boxes[0]["height"] / (boxes[1]["width"] * boxes[1]["height"])


def test_areas_follow_bytes_through_zooming_and_hiding(visit):
    model = {"a": torch.randn(300_000), "b": torch.randn(100_000)}
    state = {"state": {0: {"exp_avg": torch.randn(600_000)}}, "param_groups": []}
    page = visit({"model": model, "optimizer": state})
    assert share(page, "model") == pytest.approx(0.4, abs=0.01)
    assert "drop_optimizer=True" in page.locator("#findings code").inner_text()

    page.locator('#map [title^="model "]').click(position={"x": 10, "y": 10})
    assert page.locator("#trail button").all_inner_texts() == ["whole file", "model"]
    assert share(page, "model.a") == pytest.approx(0.75, abs=0.01)
    page.locator('#map [title^="model.b "]').hover()
    assert "float32[100000]" in page.locator("#detail").inner_text()

    page.keyboard.press("Escape")
    page.get_by_role("button", name="optimizer state").first.click()
    assert share(page, "model") == pytest.approx(1, abs=0.01)


def test_the_map_is_redrawn_when_it_gets_room_without_a_resize_event(visit):
    page = visit({"weight": torch.ones(100_000)})
    tile = page.locator("#map .tile").first
    page.add_style_tag(content="#map { width: 0 }")
    playwright.expect(tile).to_be_empty()
    page.add_style_tag(content="#map { width: 600px }")
    playwright.expect(tile).to_contain_text("weight")
    assert share(page, "weight") == pytest.approx(1, abs=0.01)


def test_names_stay_text(visit):
    page = visit({MARKUP: torch.randn(100_000)[:50_000], "__proto__": {"x": torch.ones(9000)}})
    assert MARKUP in page.locator("#map").inner_text()
    assert MARKUP in page.locator("#findings h3").inner_text()
    assert page.locator("img").count() == 0
    assert page.title().startswith("<dict>")


def test_a_folder_zooms_to_a_file_and_then_to_its_tensors(visit, tmp_path):
    (run := tmp_path / "runs" / "<b>v1.0").mkdir(parents=True)
    torch.save({"a": torch.randn(30_000), "b": torch.randn(10_000)}, run / "step-1.pt")
    torch.save({"a": torch.randn(40_000)}, run / "step-2.pt")
    torch.save({"a": torch.randn(20_000)}, run.parent / "other.pt")
    page = visit(run.parent)
    assert share(page, "<b>v1.0") == pytest.approx(0.8, abs=0.02)
    page.locator('#map [title^="<b>v1.0/step-1.pt "]').click(position={"x": 10, "y": 10})
    trail = page.locator("#trail button").all_inner_texts()
    assert trail == ["whole folder", "<b>v1.0", "step-1.pt"]
    assert share(page, "<b>v1.0/step-1.pt: a") == pytest.approx(0.75, abs=0.02)
