"""What the page says about wrong boxes, the engine's state, and work that is under way."""

import re

from page_support import (  # noqa: F401
    ENDLESS,
    attempt,
    box,
    browser,
    downloaded,
    finish,
    generated,
    panel,
    same,
    submit,
    visit,
)
from playwright.sync_api import expect

from tools.serving import wait_until

MAX_SEED = 2**63 - 1
LIMITED = "--max-steps 10 --max-pixels 8192 --max-rows 4 --max-prompt-bytes 40"
DEFAULTS = "--default-steps 2 --default-size 32x16 --default-guidance-scale 3"

HIDE = """(hidden) => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def state(page):
    return page.get_by_role("status", name="Engine state")


def hold(page, pattern):
    """Such calls are never answered."""
    page.route(re.compile(pattern), lambda _: None)


def test_wrong_boxes_are_marked_with_their_true_ranges(visit, start):
    served = start(f"{LIMITED} {DEFAULTS}")
    page = visit(served)
    for name, default in (("width", "32"), ("num_inference_steps", "2"), ("guidance_scale", "3")):
        expect(box(page, name)).to_have_attribute("placeholder", default)
    box(page, "n").press_sequentially("1e")
    wrong = {"width": 63, "height": 264, "num_inference_steps": 11, "guidance_scale": -1}
    assert attempt(page, "Generate", prompt="猫" * 14, previews=1.5, seed=-1, **wrong) == {
        "prompt": "Prompt must be at most 40 bytes long, not 42.",
        "width": "Width must be a multiple of 8, from 8 to 256.",
        "height": "Height must be a multiple of 8, from 8 to 256.",
        "num_inference_steps": "Steps must be a whole number from 1 to 10.",
        "guidance_scale": "Guidance must be a number, 0 or more.",
        "n": "Samples must be a whole number from 1 to 4.",
        "previews": "Previews must be a whole number from 0 to 50.",
        "seed": f"Seed must be a whole number from 0 to {MAX_SEED}.",
    }
    expect(box(page, "prompt")).to_be_focused()
    box(page, "prompt").fill("a red circle")
    expect(box(page, "prompt")).not_to_have_attribute("aria-invalid", "true")

    ends = {"num_inference_steps": 10, "guidance_scale": 0, "n": 4, "previews": 0}
    assert attempt(page, "Generate", width=256, height=40, seed=MAX_SEED - 2, **ends) == {
        "width": "Width must be a multiple of 8, from 8 to 200 when the height is 40.",
        "height": "Height must be a multiple of 8, from 8 to 32 when the width is 256.",
        "seed": f"Seed must be a whole number from 0 to {MAX_SEED - 3} for 4 samples.",
    }
    # The server takes the ends of those ranges.
    finish(page, "Generate", width=8, height=8, seed=MAX_SEED - 3)
    finish(page, "Generate", width=256, height=32, num_inference_steps=1, n=1, seed=MAX_SEED)
    fields = {"width": 256, "height": 32, "num_inference_steps": 1, "guidance_scale": 0}
    assert same(downloaded(page), *generated(served, seed=MAX_SEED, **fields))

    # Only the server knows that this shift leaves no schedule. The box is in a closed section.
    page.get_by_label("Compare two settings").check()
    page.get_by_text("More in B").click()
    box(page, "b_flow_shift").fill("1e30")
    page.get_by_text("More in B").click()
    marks = attempt(page, "Generate", width=8, b_num_inference_steps=4)
    assert list(marks) == ["b_flow_shift"] and "Use a shift nearer to 1" in marks["b_flow_shift"]

    # A rollout has the model's 12 steps, whatever the server's default is.
    page.get_by_role("tab", name="Rollouts").click()
    wrong = {"height": 0, "cfg_scale": -1, "noise_level": 0, "teacache": 0.1, "seed": "1.5"}
    assert attempt(page, "Roll out", samples_per_prompt=3, **wrong) == {
        "samples_per_prompt": "Group size must be a whole number from 1 to 2 for 2 prompts.",
        "seed": f"Seed must be a whole number from 0 to {MAX_SEED}.",
        "height": "Height must be a multiple of 8, from 8 to 128 when the width is 64.",
        "steps": "Steps must be a whole number from 1 to 10.",
        "cfg_scale": "Guidance must be a number, 0 or more.",
        "noise_level": "Noise level must be a number above 0.",
        "teacache": "TeaCache never skips an SDE step, so leave some steps out of the SDE steps.",
    }
    box(page, "rule").select_option("cps")
    right = {"samples_per_prompt": 2, "seed": MAX_SEED, "height": 8, "steps": 3, "cfg_scale": 0}
    assert attempt(page, "Roll out", noise_level=1.1, sde_steps="1-3", **right) == {
        "noise_level": "Noise level must be a number from 0 to 1.",
        "sde_steps": "SDE steps must be steps or ranges from 0 to 2, such as 0, 2-4.",
    }
    finish(page, "Roll out", noise_level=0, sde_steps="2, 0")
    expect(panel(page).locator("pre").first).to_contain_text(f'"seed":{MAX_SEED},')


def test_the_state_is_true_throughout_a_sleep_that_waits_for_work(visit, start):
    served = start()
    page = visit(served)
    expect(state(page)).to_have_text("Ready")
    submit(page, "Generate", previews=0, **ENDLESS)
    wait_until(lambda: served.load() == (1, 0))
    # As on a GPU, where this call waits for the batch.
    hold(page, "include=memory")
    page.get_by_role("tab", name="Engine").click()
    page.get_by_role("button", name="Sleep").click()
    assert state(page).text_content() == "Falling asleep"
    wait_until(lambda: served.http.get("/server_info").json()["state"] == "falling_asleep")
    expect(panel(page).get_by_role("status")).to_contain_text("refuses new ones")
    expect(panel(page).locator("dt:text-is('Running') + dd")).to_have_text("1")

    other = visit(served, "rollouts")
    expect(state(other)).to_have_text("Falling asleep")
    refused = "The request was refused, because the engine was falling asleep."
    assert attempt(other, "Roll out", steps=1) == {"alert": refused}

    page.get_by_role("tab", name="Generate").click()
    expect(panel(page)).to_contain_text("The engine is falling asleep")
    page.get_by_role("button", name="Cancel").click()
    expect(state(page)).to_have_text("Asleep")
    expect(state(other)).to_have_text("Asleep")
    served.http.post("/wake_up").raise_for_status()
    expect(state(other)).to_have_text("Ready")
    expect(panel(other).locator("form")).not_to_contain_text("asleep")


def test_an_old_reading_is_never_shown_as_the_state(visit, server):
    page = visit(server, "engine")
    expect(state(page)).to_have_text("Ready")
    expect(panel(page)).to_contain_text("Running")
    page.evaluate(HIDE, True)
    server.http.post("/pause_generation")
    assert not re.search("[Rr]eady|Running", page.locator("body").inner_text())
    page.evaluate(HIDE, False)
    expect(state(page)).to_have_text("Paused")
    hold(page, "server_info")
    server.http.post("/continue_generation")
    expect(state(page)).to_have_text("Checking…")


def test_all_work_has_a_progress_bar_and_it_moves_without_previews(visit, server):
    page = visit(server, viewport={"width": 360, "height": 640})
    bar = page.get_by_role("progressbar")
    # The one preview would come only at the end.
    for previews in (0, 1):
        submit(page, "Generate", previews=previews, num_inference_steps=1000)
        expect(bar).to_be_in_viewport()
        expect(bar).to_have_attribute("value", re.compile(r"^0\.\d+"))
        expect(bar).not_to_have_attribute("value", bar.get_attribute("value"))
        assert page.locator(".results img").count() == 0
        page.keyboard.press("Escape")
        expect(bar).to_have_count(0)

    page.get_by_role("tab", name="Rollouts").click()
    for verb, outcome in (("Roll out", "Done in"), ("Replay on this engine", "no drift")):
        server.http.post("/pause_generation")
        submit(page, verb, steps=2, width=8, height=8)
        expect(bar).to_be_in_viewport()
        server.http.post("/continue_generation")
        expect(panel(page)).to_contain_text(outcome)
        expect(bar).to_have_count(0)
