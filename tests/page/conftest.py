import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.waiting import TIMEOUT

expect.set_options(timeout=TIMEOUT * 500)


@pytest.fixture(scope="module")
def browser():
    """The machine's Chromium, or else the one that scripts/check has Playwright install."""
    paths = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=next(filter(None, paths), None))


@pytest.fixture
def visit(browser):
    """visit(server, view) opens the page. A script's error, or a request elsewhere, fails."""
    faults, contexts = [], []

    def open_page(server, view="", **options):
        contexts.append(browser.new_context(**options))
        page, home = contexts[-1].new_page(), f"http://{server.http}/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        page.goto(home + view)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []
