"""Input images on the page, and the masks that are painted on them."""

import io

import numpy as np
import pytest
from page_support import (  # noqa: F401
    adapted,
    attempt,
    box,
    browser,
    curl_images,
    downloaded,
    finish,
    load_adapter,
    pixels,
    run_calls,
    same,
    visit,
)
from PIL import Image, ImageOps, PngImagePlugin
from playwright.sync_api import expect

ORIENTATION_TAG = 0x112

# The picture that the page paints on, for each file.
UPRIGHT = """async (files) => {
    const { upright } = await import("./page/orientation.js");
    const pictures = [];
    for (const file of files) {
        const { picture } = await upright(new Uint8Array(file), 64);
        pictures.push([...new Uint8Array(await picture.arrayBuffer())]);
    }
    return pictures;
}"""


def encoded(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[ORIENTATION_TAG] = orientation
    return tags.tobytes()


def upload(page, *files, kind="png"):
    named = [{"name": f"<i>.{kind}", "mimeType": f"image/{kind}", "buffer": file} for file in files]
    box(page, "upload").set_input_files(named)


def press(page, *labels):
    for label in labels:
        page.get_by_role("button", name=label, exact=True).click()


def stroke(page, device, *points):
    """`points` are fractions of the image's width and height."""
    bounds = page.get_by_role("application", name="Mask").bounding_box()
    places = [
        {"x": bounds["x"] + x * bounds["width"], "y": bounds["y"] + y * bounds["height"]}
        for x, y in points
    ]
    session = page.context.new_cdp_session(page)
    phases = [(0, places[0]), *((1, place) for place in places[1:]), (2, places[-1])]
    for phase, place in phases:
        if device == "touch":
            kind = ("touchStart", "touchMove", "touchEnd")[phase]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [place]})
        else:
            kind = ("mousePressed", "mouseMoved", "mouseReleased")[phase]
            buttons = {"button": "left", "buttons": int(phase < 2), "pointerType": device}
            session.send("Input.dispatchMouseEvent", {"type": kind} | buttons | place)


def repainted(page):
    """Where the last result's mask is transparent."""
    return np.array(Image.open(io.BytesIO(downloaded(page, name="mask.png"))))[..., 3] < 128


def test_a_mask_keeps_the_outside_of_a_turned_photograph(visit, adapted, tmp_path):
    stored = Image.new("RGB", (96, 128), "white")
    stored.paste("black", (0, 0, 96, 64))
    photograph = encoded(stored, "jpeg", exif=exif(6))
    page = visit(adapted)
    upload(page, photograph, kind="jpeg")
    press(page, "Paint a mask")
    page.get_by_label("Brush size").fill("34")
    stroke(page, "mouse", (0.25, 0.4), (0.25, 0.5))
    press(page, "Done")
    box(page, "lora").select_option(label="None")
    finish(page, "Generate", prompt="a large red square", width=64, height=48, seed=1, previews=0)

    mask = repainted(page)
    assert mask.shape == (96, 128) and mask[43, 32] and not mask[:, 56:].any()
    result = downloaded(page)
    before = ImageOps.exif_transpose(Image.open(io.BytesIO(photograph))).resize((64, 48))
    change = np.abs(pixels(result) - np.array(before)).mean(-1)
    inside = mask[::2, ::2]
    assert change[inside].mean() > 40 and change[~inside].mean() < 10

    # The calls must ask for the base model, which is no longer the default.
    load_adapter(adapted, "ink", activate=True)
    assert downloaded(page, name="input.jpg") == photograph
    (tmp_path / "input.jpg").write_bytes(photograph)
    (tmp_path / "mask.png").write_bytes(downloaded(page, name="mask.png"))
    (curl,) = curl_images(run_calls(page, tmp_path)[1])
    assert same(result, curl, (tmp_path / "1.png").read_bytes())

    press(page, "Edit")
    expect(box(page, "mask")).to_have_text("Paint a mask")
    finish(page, "Generate", num_inference_steps=2)
    assert downloaded(page, name="input.png") == result
    page.locator(".history button").last.click()
    press(page, "Use these settings")
    expect(box(page, "mask")).to_have_text("Edit the mask")


def test_every_device_paints_erases_and_undoes_on_a_phone(visit, adapted):
    phone = {"viewport": {"width": 320, "height": 640}, "device_scale_factor": 1.5}
    page = visit(adapted, has_touch=True, **phone)
    upload(page, encoded(Image.new("RGB", (200, 100), "grey")))
    press(page, "Paint a mask")
    page.get_by_label("Brush size").fill("10")
    stroke(page, "mouse", (0.9, 0.9))
    press(page, "Clear")
    stroke(page, "touch", (0.1, 0.2), (0.1, 0.5), (0.1, 0.8))
    stroke(page, "pen", (0.3, 0.2), (0.8, 0.2))
    stroke(page, "pen", (0.9, 0.6))
    press(page, "Undo", "Clear", "Undo", "Eraser")
    stroke(page, "touch", (0.5, 0.2))
    press(page, "Brush")
    page.get_by_label("Brush size").fill("20")
    for key in ["ArrowDown"] * 5 + ["Shift+ArrowRight"] * 5 + ["Escape"]:
        page.get_by_role("application").press(key)
    finish(page, "Generate", num_inference_steps=1, width=32, height=16)

    y, x = np.mgrid[:100, :200] + 0.5

    def line(left, top, right, bottom, radius):
        return np.hypot(x - x.clip(left, right), y - y.clip(top, bottom)) < radius

    pen = line(60, 20, 160, 20, 10) & ~line(100, 20, 100, 20, 10)
    wanted = line(20, 20, 20, 80, 10) | pen | line(100, 70, 120, 70, 20)
    assert (repainted(page) != wanted).mean() < 0.005

    press(page, "Edit the mask", "Clear")
    page.get_by_label("Brush size").fill("1")
    stroke(page, "mouse", (0.71, 0.72))
    press(page, "Done")
    assert attempt(page, "Generate", width=200, height=96) == {
        "mask": "The mask is too small. Paint at least 4 × 4 pixels of the result."
    }
    press(page, "Edit the mask", "Eraser")
    stroke(page, "mouse", (0.71, 0.72))
    press(page, "Done")
    expect(box(page, "mask")).to_have_text("Paint a mask")


def test_images_are_turned_as_the_server_turns_them(visit, adapted):
    """The server reads the orientation where Pillow does, which is in more places than Chromium."""
    corners = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]], np.uint8)
    image = Image.fromarray(corners).resize((32, 16), Image.Resampling.NEAREST)
    xmp, raw = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="8"/>')
    raw.add_text("Raw profile type exif", f"\nexif\n{len(exif(3))}\n{exif(3).hex()}\n", zip=True)
    files = [encoded(image, "jpeg", exif=exif(turn), subsampling=0) for turn in range(1, 9)]
    files += [
        encoded(image, exif=exif(5)),
        encoded(image, pnginfo=xmp),
        encoded(image, pnginfo=raw),
        encoded(image, "webp", lossless=True, exif=exif(6)),
        encoded(image, "jpeg", xmp=b"<tiff:Orientation>3</tiff:Orientation>", subsampling=0),
        encoded(image, "gif"),
    ]
    pictures = visit(adapted).evaluate(UPRIGHT, [list(file) for file in files])
    for index, (file, picture) in enumerate(zip(files, pictures, strict=True)):
        wanted = pixels(encoded(ImageOps.exif_transpose(Image.open(io.BytesIO(file)))))
        assert np.abs(pixels(bytes(picture)) - wanted).max() < 8, index


@pytest.mark.parametrize("twin", ["klein-4b"], indirect=True)
def test_an_editor_takes_its_number_of_images(visit, start, twin, tmp_path):
    page = visit(start(f"--model {twin}"))
    fields = {"prompt": "a", "width": 32, "height": 32, "num_inference_steps": 1}
    upload(page, b"no image")
    unreadable = {"upload": "Images to edit must be PNG, JPEG, WebP or GIF."}
    assert attempt(page, "Generate", **fields) == unreadable
    files = [encoded(Image.new("RGB", (32, 32), (40 * red, 0, 0))) for red in range(7)]
    upload(page, *files)
    assert attempt(page, "Generate") == {"upload": "Images to edit must be at most 6, not 7."}
    press(page, "Remove image 2")
    finish(page, "Generate", seed=1)
    for index, name in enumerate(["input.png", *(f"input-{count}.png" for count in range(2, 7))]):
        (tmp_path / name).write_bytes(files[index + (index > 0)])
    (curl,) = curl_images(run_calls(page, tmp_path)[1])
    assert same(downloaded(page), curl, (tmp_path / "1.png").read_bytes())


@pytest.mark.parametrize("twin", ["flux.1-fill"], indirect=True)
def test_a_model_that_fills_asks_for_a_mask(visit, start, twin):
    page = visit(start(f"--model {twin}"))
    marks = attempt(page, "Generate", prompt="a", num_inference_steps=1)
    assert marks == {"upload": "Image to fill must be chosen for this model."}
    upload(page, encoded(Image.new("RGB", (32, 32), "grey")))
    assert attempt(page, "Generate") == {"mask": "Mask must be painted for this model."}
    press(page, "Paint a mask")
    page.keyboard.press("Space")
    press(page, "Done")
    finish(page, "Generate")
    assert repainted(page)[16, 16] and pixels(downloaded(page)).shape == (32, 32, 3)
