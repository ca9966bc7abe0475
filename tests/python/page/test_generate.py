"""The page's Generate and Engine views, and what all views share."""

import base64
import io
import json
import re

import av
import pytest
from page_support import (  # noqa: F401
    ENDLESS,
    HOSTILE,
    adapted,
    attempt,
    box,
    browser,
    code,
    curl_images,
    downloaded,
    finish,
    generated,
    load_adapter,
    panel,
    run_calls,
    same,
    submit,
    visit,
)
from PIL import Image
from playwright.sync_api import expect

from tools.serving import post, wait_until

WAN = pytest.mark.parametrize("twin", ["wan2.2-ti2v-5b"], indirect=True)

# Keeps the object URLs that have not been revoked.
COUNT_URLS = """() => {
    const { createObjectURL, revokeObjectURL } = URL;
    window.urls = new Set();
    URL.createObjectURL = (file) => [...urls.add(createObjectURL(file))].at(-1);
    URL.revokeObjectURL = (url) => urls.delete(url) && revokeObjectURL(url);
}"""

# Adds results of the given sizes to a history of its own, and returns those that it keeps.
FILL_HISTORY = """async (sizes) => {
    const history = (await import("./page/history.js")).visitHistory(() => {});
    const thumbnails = [new Blob()];
    sizes.forEach((size, index) => history.add({ title: index, files: [{ size }], thumbnails }));
    return [...history.card.querySelectorAll(".history button")].map(({ title }) => Number(title));
}"""


def kept(page):
    return panel(page).locator(".history button")


def test_images_come_with_a_preview_of_each_step_and_calls_that_make_them_again(
    visit, server, tmp_path
):
    page = visit(server)
    finish(page, "Generate", prompt=f"{HOSTILE}\nmore", num_inference_steps=6, n=2)
    assert page.locator(".strip figcaption").all_text_contents() == list("123456")
    expect(page.locator(".results img").first).to_have_attribute("alt", f"{HOSTILE}\nmore")
    expect(page.locator(".results img").first).to_have_js_property("naturalWidth", 64)
    made = json.loads(run_calls(page, tmp_path)[1])["data"]
    for index, item in enumerate(made):
        python = (tmp_path / f"{item['seed']}.png").read_bytes()
        assert same(downloaded(page, index), base64.b64decode(item["b64_json"]), python)


def test_an_uploaded_image_is_edited(visit, server, tmp_path):
    Image.new("RGB", (48, 32), "blue").save(tmp_path / "input.png")
    page = visit(server)
    page.get_by_label("Image to start from").set_input_files(tmp_path / "input.png")
    finish(page, "Generate", strength=0.4, seed=7, prompt="@input.png;type=a")
    assert page.locator(".strip figcaption").all_text_contents() == list("12345")
    (made,) = curl_images(run_calls(page, tmp_path)[1])
    assert Image.open(io.BytesIO(made)).size == (48, 32)
    assert same(downloaded(page), made, (tmp_path / "7.png").read_bytes())


def test_cancelling_frees_the_engine(visit, server):
    page = visit(server)
    page.get_by_label("Compare two settings").check()
    for cancel in (
        page.get_by_role("button", name="Cancel").click,
        lambda: page.keyboard.press("Escape"),
    ):
        submit(page, "Generate", **ENDLESS, b_guidance_scale=1)
        wait_until(lambda: sum(server.load()) == 2)
        cancel()
        expect(page.get_by_text("Cancelled")).to_be_visible()
        wait_until(lambda: server.load() == (0, 0))


def test_an_adapter_is_chosen_among_those_that_are_loaded(visit, adapted, tmp_path):
    page = visit(adapted)
    quick = {"num_inference_steps": 2, "seed": 2**63 - 1}
    expect(box(page, "lora_scale")).to_be_disabled()
    box(page, "lora").select_option(label="<b>it's")
    finish(page, "Generate", lora_scale=-0.5, **quick)
    (base,) = generated(adapted, **quick)
    (wanted,) = generated(adapted, lora=[{"name": "<b>it's", "scale": -0.5}], **quick)
    (curl,) = curl_images(run_calls(page, tmp_path)[1])
    python = (tmp_path / f"{2**63 - 1}.png").read_bytes()
    assert same(wanted, downloaded(page), curl, python) and not same(wanted, base)
    expect(panel(page).locator("dl")).to_contain_text("<b>it's × -0.5")

    load_adapter(adapted, "late", activate=True)
    box(page, "lora").select_option(label="Default")
    finish(page, "Generate")
    assert not same(downloaded(page), base) and '"name":"late"' in code(page, "curl")
    box(page, "lora").select_option(label="None")
    finish(page, "Generate")
    assert same(downloaded(page), base)

    post(adapted, "/v1/set_lora", lora_nickname="late", strength=0.7)
    box(page, "lora").select_option(label="late")
    finish(page, "Generate", lora_scale="")
    expect(panel(page).locator("dl")).to_contain_text("late × 0.7")
    adapted.http.delete("/v1/adapters/late").raise_for_status()
    assert attempt(page, "Generate") == {"lora": "Adapter must be one that is still loaded."}

    page.get_by_role("tab", name="Rollouts").click()
    box(page, "lora").select_option(label="ink")
    finish(page, "Roll out", lora_scale=2, steps=2, samples_per_prompt=1)
    expect(panel(page).locator("dl")).to_contain_text("ink × 2")


def test_two_settings_are_compared_on_the_same_seeds(visit, adapted, tmp_path):
    page = visit(adapted, viewport={"width": 360, "height": 640})
    page.get_by_label("Compare two settings").check()
    assert list(attempt(page, "Generate", num_inference_steps=2, n=2)) == ["compare"]
    box(page, "b_lora").select_option(label="ink")
    finish(page, "Generate", b_guidance_scale=3, previews=0)

    seeds = page.locator(".results figcaption > :first-child").all_text_contents()
    seed = int(seeds[0].removeprefix("Seed "))
    assert seeds == [f"Seed {seed + row}" for row in (0, 0, 1, 1)]
    shared = {"num_inference_steps": 2, "n": 2, "seed": seed}
    a = generated(adapted, **shared)
    b = generated(adapted, **shared, guidance_scale=3, lora=[{"name": "ink"}])
    for index, wanted in enumerate([a[0], b[0], a[1], b[1]]):
        assert same(downloaded(page, index), wanted)
    assert same(curl_images(run_calls(page, tmp_path, 1)[1])[1], b[1]) and not same(a[1], b[1])
    headings = ["AGuidance 7Adapter None", "BGuidance 3Adapter ink × 1"]
    expect(page.locator(".side")).to_contain_text(headings)
    left, right = (page.locator(".results img").nth(index).bounding_box() for index in (0, 1))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_results_stay_with_their_settings_and_within_bounds(visit, server):
    page = visit(server)
    page.evaluate(COUNT_URLS)
    finish(page, "Generate", prompt=HOSTILE, num_inference_steps=2, guidance_scale=3)
    first, calls = downloaded(page), code(page, "curl")
    finish(page, "Generate", prompt="a blue square", num_inference_steps=1, guidance_scale="")
    assert attempt(page, "Generate", width=63)
    expect(kept(page)).to_contain_text(["a blue square", HOSTILE])
    assert not same(downloaded(page), first)

    kept(page).last.click()
    assert downloaded(page) == first and code(page, "curl") == calls
    expect(panel(page).locator("dl")).to_contain_text("Steps2Guidance3")
    page.get_by_role("button", name="Use these settings").click()
    finish(page, "Generate")
    assert same(downloaded(page), first)

    for _ in range(3):
        page.get_by_role("button", name="Remove selected").click()
    expect(page.get_by_text("Nothing yet")).to_be_visible()
    assert page.evaluate("urls.size") == 0
    assert page.evaluate(FILL_HISTORY, [1] * 52) == list(range(51, 1, -1))
    assert page.evaluate("urls.size") == 50
    assert page.evaluate(FILL_HISTORY, [100e6] * 3) == [2, 1]
    assert page.evaluate(FILL_HISTORY, [1, 300e6]) == [1]


@WAN
def test_a_video_plays_and_cancelling_deletes_it(visit, start, twin, tmp_path):
    served = start(f"--model {twin} --max-frames 100")
    page = visit(served)
    assert attempt(page, "Generate", prompt=HOSTILE, width=64, height=40, num_frames=8, fps=0) == {
        "height": "Height must be a multiple of 32, from 32 to 3840.",
        "num_frames": "Frames must be 1 more than a multiple of 4, from 1 to 97.",
        "fps": "FPS must be a whole number from 1 to 60.",
    }
    finish(page, "Generate", height=32, num_frames=9, fps="", num_inference_steps=2)
    expect(page.locator("video")).to_have_js_property("videoWidth", 64)
    played = (
        "video => new Promise(done => video.requestVideoFrameCallback(() => done(!video.error)))"
    )
    assert page.locator("video").evaluate(played)
    assert len(list(av.open(io.BytesIO(downloaded(page))).decode())) == 9
    submit(page, "Generate", **ENDLESS)
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile("^0"))
    page.get_by_role("button", name="Cancel").click()
    wait_until(lambda: served.load() == (0, 0) and not served.http.get("/v1/videos").json()["data"])
    Image.new("RGB", (64, 32), "blue").save(tmp_path / "input.png")
    page.get_by_label("First frame").set_input_files(tmp_path / "input.png")
    finish(page, "Generate", num_inference_steps=2, n=1, seed=3)
    run_calls(page, tmp_path)
    assert (tmp_path / "3.mp4").read_bytes() == downloaded(page)


def test_a_chat_keeps_its_turns(visit, smol, tmp_path):
    page = visit(smol)
    assert attempt(page, "Send", max_tokens=0, temperature=101, top_p=0, seed=2**63) == {
        "message": "Message must not be empty.",
        "max_tokens": "Max tokens must be a whole number from 1 to what the text so far leaves of "
        "the model's 8192.",
        "temperature": "Temperature must be a number from 0 to 100.",
        "top_p": "Top-p must be a number above 0 and at most 1.",
        "seed": f"Seed must be a whole number from 0 to {2**63 - 1}.",
    }
    valid = {"temperature": "", "top_p": "", "seed": 2**63 - 1}
    marks = attempt(page, "Send", message=HOSTILE, max_tokens=8192, **valid)
    taken = post(smol, "/tokenize", messages=[{"role": "user", "content": HOSTILE}])["count"]
    assert f"Max tokens must be a whole number from 1 to {8192 - taken}," in marks["max_tokens"]
    finish(page, "Send", max_tokens=8)
    finish(page, "Send", message="And then?")
    turns = page.locator(".turn").all_text_contents()
    python, curl = run_calls(page, tmp_path)
    assert turns[::2] == [HOSTILE, "And then?"] and turns[1] and len(turns) == 4
    assert turns[3] == python[:-1] == json.loads(curl)["choices"][0]["message"]["content"]
    page.get_by_role("button", name="New conversation").click()
    finish(page, "Send", message="Hello")
    assert "And then" not in code(page, "curl")
    kept(page).last.click()
    assert page.locator(".turn").all_text_contents() == turns and "And then" in code(page, "curl")


def test_the_key_is_asked_for_until_it_is_right_and_never_shown(visit, start, tmp_path):
    page = visit(start("--api-key open-sesame"))
    dialog = page.get_by_role("dialog")
    for key in ("wrong", "open-sesame"):
        dialog.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        if key == "wrong":
            expect(dialog).to_contain_text("rejected")
            page.keyboard.press("Escape")
    finish(page, "Generate", num_inference_steps=1)
    assert "open-sesame" not in page.content()
    assert b"b64_json" in run_calls(page, tmp_path, ROLLFLOW_API_KEY="open-sesame")[1]
    page.reload()
    expect(page.get_by_text("demo on cpu")).to_be_visible()


def test_the_engine_view_follows_the_engine(visit, start):
    served = start("--enable-lora")
    page = visit(served, "engine")

    def fact(name):
        return page.locator(f"#engine dt:text-is('{name}') + dd")

    expect(fact("Weight version")).to_have_text("0")
    expect(fact("Resident")).to_contain_text("MB")
    load_adapter(served, "<i>policy", activate=True, weight_version="<b>7")
    expect(fact("Weight version")).to_have_text("<b>7")
    expect(page.get_by_role("row").nth(1)).to_contain_text("<i>policy")
    for verb, state, is_asleep in (("Sleep", "is asleep", True), ("Wake", "Awake", False)):
        page.get_by_role("button", name=verb).click()
        expect(panel(page).get_by_role("status")).to_contain_text(state)
        assert served.http.get("/is_sleeping").json() == {"is_sleeping": is_asleep}
    served.http.post("/pause_generation")
    with served.send_raw("/v1/rollouts", {"prompts": ["a"]}):
        expect(fact("Waiting")).to_have_text("1")
    served.process.kill()
    expect(panel(page).get_by_role("status")).to_contain_text("not responding")


def test_the_keyboard_is_enough(visit, server):
    page = visit(server)
    panel(page).locator("form").wait_for()
    for key in ("Tab", "Tab", "Control+Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("link", name="Download")).to_be_visible()
    for key in ("Shift+Tab", "ArrowRight", "Tab", "Tab", "1", "Control+Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("region", name="Latents")).to_be_visible()
    for key in ("Shift+Tab", "Shift+Tab", "End", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Sleep")).to_be_focused()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_fits_a_narrow_screen_in_either_scheme(visit, server, scheme):
    page = visit(server, viewport={"width": 320, "height": 640}, color_scheme=scheme)
    for view, verb, fields in (
        ("Generate", "Generate", {"num_inference_steps": 2, "seed": 2**63 - 1}),
        ("Rollouts", "Roll out", {"width": 16, "height": 16}),
        ("Engine", None, None),
    ):
        page.get_by_role("tab", name=view).click()
        if verb:
            finish(page, verb, **fields)
        assert page.evaluate("document.documentElement.scrollWidth") == 320, view
    shade = Image.open(io.BytesIO(page.screenshot())).convert("L").resize((1, 1)).getpixel((0, 0))
    assert shade > 200 if scheme == "light" else shade < 60
