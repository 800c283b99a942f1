"""A real browser, for the pages that reports write."""

import shutil

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
playwright.expect.set_options(timeout=30_000)  # As long as its other waits, for busy machines.

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
MARKUP = "</script><img src=x onerror=document['title']='run'><!--"


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic", "--no-first-run", *OFFLINE]
        browser = driver.chromium.launch(executable_path=BROWSER, args=flags)
        yield browser
        browser.close()
