"""Reports as a notebook shows them, and the page of `history`, in a real browser."""

import math

import pytest
import torch

import tensorkeep as tk
from tests.browser import MARKUP, browser, playwright  # noqa: F401


@pytest.fixture
def show(browser):  # noqa: F811
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))

    def show(html):
        page.set_content(f"<title>notebook</title>{html}")
        assert (page.title(), page.locator("img").count()) == ("notebook", 0)
        return page

    yield show
    page.close()
    assert not errors


def test_reports_are_tables_whose_names_stay_text(show):
    a, b = {MARKUP: torch.ones(3)}, {MARKUP: torch.full((3,), 5.0)}
    for report in (tk.inspect(a), tk.inspect(a, stats=True), tk.diff(a, b)):
        assert MARKUP in show(report._repr_html_()).locator("td").all_inner_texts()


def test_explain_is_its_treemap(show):
    page = show(tk.explain({f'"{MARKUP}': torch.ones(100_000)})._repr_html_())
    tile = page.frame_locator("iframe").locator("#map .tile").first
    playwright.expect(tile).to_contain_text(MARKUP, use_inner_text=True)


def test_the_plot_of_a_run(show, tmp_path):
    for step, size in enumerate([1, 1, 1000, math.nan]):
        weights = {"a": torch.ones(2, 2), MARKUP: torch.ones(2, 2) * size}
        torch.save(weights, tmp_path / f"step-{step}.pt")
    frame = show(tk.history(tmp_path)._repr_html_()).frame_locator("iframe")
    assert frame.locator("tr.first td").first.inner_text().splitlines()[0] == MARKUP
    assert not frame.locator("img").count()
    frame.locator("#plot").wait_for()  # A frame can load before it has a size.
    curves = frame.locator("#plot .layer polyline").all()
    sound, wrong = (curve.bounding_box()["height"] for curve in curves)
    assert wrong > 20 * sound
