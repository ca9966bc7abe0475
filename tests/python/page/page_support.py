"""The page in headless Chromium, against real servers."""

import os

import pytest
from playwright.sync_api import expect

from tools import browser as browsers

# It would run, or break out of a quotation, anywhere that it were not kept as text.
HOSTILE = """a red circle <img src=x onerror=alert(1)> it's "$(touch owned)" `id` \\ 猫"""

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not browsers.find():
        assert "CI" not in os.environ, "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    with browsers.chromium() as running:
        yield running


@pytest.fixture
def visit(browser):
    """Fails the test if a script throws, a policy is broken or another origin is called."""
    faults, pages = [], []

    def open_page(served, view="generate", **options):
        page = browser.new_page(**options)
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and faults.append(line.text)
        )
        page.on("request", lambda request: served.url in request.url or faults.append(request.url))
        page.goto(f"{served.url}/#/{view}")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not faults


def panel(page):
    return page.get_by_role("tabpanel")


def submit(page, verb, **fields):
    for name, value in fields.items():
        panel(page).locator(f"[name={name}]").fill(str(value))
    panel(page).get_by_role("button", name=verb, exact=True).click()


def finish(page, verb, **fields):
    submit(page, verb, **fields)
    form = panel(page).locator("form")
    expect(form.get_by_text("Working")).to_have_count(0)
    assert not form.get_by_role("alert", include_hidden=True).text_content()


def downloaded(page, index=0):
    with page.expect_download() as download:
        panel(page).get_by_role("link", name="Download").nth(index).click()
    return download.value.path().read_bytes()


def code(page, language):
    return panel(page).locator(f"pre[aria-label={language}]").text_content()
