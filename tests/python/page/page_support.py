"""The page in headless Chromium, against real servers."""

import base64
import contextlib
import io
import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tools import browser as browsers
from tools.adapters import PEFT_CONFIG, random_lora
from tools.serving import message, post, serving

# It would run, or break out of a quotation, anywhere that it were not kept as text.
HOSTILE = """a red circle <img src=x onerror=alert(1)> it's "$(touch owned)" `id` \\ 猫"""

# More work than any test waits for.
ENDLESS = {"num_inference_steps": 1000, "n": 64}

# Once the form is idle: the marks, and as `alert` any failure that is no box's.
OUTCOME = """() => {
    const form = document.querySelector("[role=tabpanel]:not([hidden]) form");
    if (!form.querySelector("progress").hidden) return null;
    const marks = [...form.querySelectorAll("[aria-invalid=true]")].map((control) => {
        const message = document.getElementById(control.getAttribute("aria-describedby"));
        return [control.name, message.checkVisibility() && message.textContent];
    });
    const alert = form.querySelector("[role=alert]").textContent;
    return Object.fromEntries(alert ? [...marks, ["alert", alert]] : marks);
}"""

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


@pytest.fixture(scope="module")
def adapted():
    """The demo, with two adapters of which neither is active."""
    with serving(os.environ["ROLLFLOW"], "--enable-lora") as served:
        for seed, name in enumerate(("ink", "<b>it's")):
            load_adapter(served, name, seed=seed)
        yield served


def load_adapter(served, name, seed=0, activate=False, **fields):
    lora = random_lora({"transformer.proj_out": (16, 128)}, b_std=0.02, seed=seed)
    body = message(lora, peft_config=PEFT_CONFIG, activate=activate, **fields)
    served.http.put(f"/v1/adapters/{name}", content=body).raise_for_status()


def pixels(data):
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"), dtype=int)


def same(*files):
    return all(np.array_equal(pixels(files[0]), pixels(other)) for other in files[1:])


def generated(served, **fields):
    """The API's images."""
    reply = post(served, "/v1/images/generations", **{"prompt": "a red circle"} | fields)
    return [base64.b64decode(item["b64_json"]) for item in reply["data"]]


def panel(page):
    return page.get_by_role("tabpanel")


def box(page, name):
    return panel(page).locator(f"[name={name}]")


def submit(page, verb, **fields):
    for name, value in fields.items():
        box(page, name).fill(str(value))
    panel(page).get_by_role("button", name=verb, exact=True).click()


def attempt(page, verb, **fields):
    """Waits for the end, and returns the message of each marked box by its name."""
    submit(page, verb, **fields)
    return page.wait_for_function(OUTCOME, polling=20).json_value()


def finish(page, verb, **fields):
    assert attempt(page, verb, **fields) == {}


def downloaded(page, index=0, name="Download"):
    with page.expect_download() as download:
        panel(page).get_by_role("link", name=name).nth(index).click()
    return download.value.path().read_bytes()


def code(page, language, index=0):
    return panel(page).locator(f"pre[aria-label={language}]").nth(index).text_content()


def run_calls(page, folder, index=0, **variables):
    """Runs the Python that the page shows, then its curl. Returns what each printed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in ({"no_proxy": "*"} | variables).items():
            patch.setenv(name, value)
        # In this process, the clients are imported only once.
        with contextlib.redirect_stdout(io.StringIO()) as python:
            exec(code(page, "Python", index), {})
        curl = subprocess.check_output(code(page, "curl", index), shell=True, timeout=120)
    assert not (folder / "owned").exists()
    return python.getvalue(), curl


def curl_images(printed):
    return [base64.b64decode(item["b64_json"]) for item in json.loads(printed)["data"]]
