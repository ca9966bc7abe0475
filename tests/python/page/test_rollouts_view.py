"""The page's Rollouts view, held against the tensors that it shows."""

import base64
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from page_support import HOSTILE, browser, code, downloaded, finish, panel, visit  # noqa: F401
from playwright.sync_api import expect
from safetensors.torch import load, load_file

from tools.serving import header, message, wait_until

ROOT = Path(__file__).parents[3]
DROP = """([name, data]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name));
    document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
READ = """canvas => [canvas.height,
    ...canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data]"""


def drop(page, data, name="dropped.safetensors"):
    page.locator("#rollouts form").wait_for(state="attached")
    page.evaluate(DROP, [name, base64.b64encode(data).decode()])


def shown(canvas):
    height, *values = canvas.evaluate(READ)
    return np.array(values).reshape(height, -1, 4)[..., :3]


def marked(page, mark):
    """`[sample, position]` of the cells that have it."""
    titles = page.locator(f".paths td.{mark}").evaluate_all("all => all.map((cell) => cell.title)")
    return sorted([int(title.split(",")[0].split()[index]) for index in (1, 4)] for title in titles)


def plotted(page, name):
    titles = page.get_by_role("img", name=name).locator("title").all_text_contents()
    return [float(title.rsplit(": ", 1)[1]) for title in titles]


@pytest.mark.filterwarnings("ignore:prompt 1 was truncated")
def test_a_rollout_shows_its_images_divergence_skips_and_log_probs(
    visit, server, tmp_path, monkeypatch
):
    page = visit(server, "rollouts")
    fields = {"samples_per_prompt": 3, "steps": 30, "sde_steps": "3-5", "teacache": 0.2, "seed": 0}
    finish(page, "Roll out", prompts=f"a blue square on white\n\n{HOSTILE}", **fields)
    tensors = load(downloaded(page))
    page.get_by_label("Groups").get_by_role("button", name=HOSTILE).click()
    expect(page.locator(".paths th[scope=row]")).to_have_text(["3", "4", "5"])

    images = [shown(canvas) for canvas in page.locator(".group canvas").all()]
    assert (np.array(images) == tensors["pixels"][:, 0].numpy()).all()
    assert marked(page, "shared") == [[row, index] for row in (4, 5) for index in range(4)]
    assert marked(page, "diverging") == [[4, 4], [5, 4]]
    expect(page.get_by_text("diverge in step 3")).to_be_visible()
    skipped = (tensors["skipped"][3:].any(1).nonzero() + torch.tensor([3, 1])).tolist()
    assert marked(page, "skipped") == skipped != []
    assert plotted(page, "Log-probability by step") == tensors["log_probs"][3:].flatten().tolist()

    small = tensors["pixels"][3, 0, 2::4, 2::4].numpy()
    first, last = (
        shown(page.get_by_label(f"Sample 3 at position {index}", exact=True)) for index in (0, 30)
    )
    assert np.abs(last - small).mean() < 0.5 * np.abs(first - small).mean()

    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_text("no drift")).to_be_visible()
    monkeypatch.chdir(tmp_path)
    for run in (
        lambda: exec(code(page, "Python"), {}),
        lambda: subprocess.run(code(page, "curl"), shell=True, check=True, timeout=120),
    ):
        run()
        again = load_file(tmp_path / "trajectory.safetensors")
        assert torch.equal(again["latents"], tensors["latents"])
        (tmp_path / "trajectory.safetensors").unlink()


def test_a_dropped_file_shows_its_drift_under_new_weights(visit, start):
    served = start()
    request = {"prompts": ["a red circle"], "sde": {"steps": [1, 4]}, "seed": 2**63 - 1}
    file = served.http.post("/v1/rollouts", json=request).content
    bias = message({"transformer.proj_out.bias": torch.ones(16)})
    served.http.post("/update_weights_from_tensor", content=bias).raise_for_status()
    page = visit(served)
    drop(page, file)
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_text("at version 0, replayed at 1")).to_be_visible()
    drift = header(served.http.post("/v1/replays", content=file).content)["drift"]["per_step"]
    assert plotted(page, "Mean drift by step") == drift and min(drift) > 0
    expect(panel(page)).to_contain_text(str(2**63 - 1))


@pytest.mark.parametrize(
    ("twin", "fields"),
    [
        ("klein-4b", {"latent_dtype": "bf16", "pixel_dtype": "f32", "keep": [0]}),
        ("sd3-medium", {"latent_dtype": "f16", "outputs": [], "steps": 70}),
        ("wan2.1-1.3b", {"frames": 5, "sde": {}}),
    ],
    indirect=["twin"],
)
def test_other_shapes_and_types_open(visit, server, start, twin, fields):
    request = {"prompts": ["a"] * 9, "width": 32, "height": 16, "steps": 2, "cfg_scale": 1}
    request |= {"max_sequence_length": 8} | fields
    file = (
        start(f"--model {twin}").http.post("/v1/rollouts", json=request).raise_for_status().content
    )
    page, tensors = visit(server), load(file)
    drop(page, file)
    page.get_by_label("Page").press("End")
    expect(page.locator(".group")).to_have_count(1)
    if "frames" in fields:
        page.get_by_label("Frame", exact=True).press("End")
    if "pixels" in tensors:
        last = tensors["pixels"][8, -1].numpy() * (255 if "pixel_dtype" in fields else 1)
        wait_until(lambda: np.abs(shown(page.locator(".group canvas")) - last).max() <= 0.501)
    else:
        expected = (
            (127.5 + 51 * tensors["latents"][0, 0, :3].float()).clamp(0, 255).permute(1, 2, 0)
        )
        assert np.abs(shown(page.locator(".paths canvas").first) - expected.numpy()).max() <= 0.501
        expect(page.get_by_text("64 of 71 positions")).to_be_visible()


def test_tokens_are_shown_as_text_and_replayed(visit, smol):
    page = visit(smol, "rollouts")
    finish(page, "Roll out", prompts=HOSTILE, samples_per_prompt=2, max_new_tokens=6)
    file = downloaded(page)
    texts = page.locator("td:nth-child(2)").all_text_contents()
    assert texts == [completion["text"] for completion in header(file)["completions"]]
    assert set(page.locator("td:nth-child(3)").all_text_contents()) <= {"stop", "length"}
    assert len(plotted(page, "Log-probability by token")) == load(file)["lengths"].sum()
    page.get_by_role("button", name="Replay").click()
    expect(page.get_by_text("no drift")).to_be_visible()


def test_stored_formats_open_and_other_files_say_why_not(visit, server):
    page = visit(server)
    files = sorted((ROOT / "tests/formats").glob("*.safetensors"))
    for file in files:
        drop(page, file.read_bytes(), file.name)
        expect(page.locator(f"a[download='{file.name}']")).to_be_visible()
    whole = server.http.post("/v1/rollouts", json={"prompts": ["a"], "sde": {}}).content
    scores = server.http.post("/v1/replays", content=whole).content
    flat = message(load(whole) | {"latents": torch.zeros(3)}, **header(whole))
    for data, cause in (
        (b"", "no readable header"),
        (b"\x89PNG" * 9, "no readable header"),
        (whole[:-9], "truncated"),
        (scores, "not a trajectory"),
        (flat, "damaged"),
    ):
        drop(page, data, "<b>name")
        expect(panel(page).get_by_role("alert")).to_contain_text(["<b>name"])
        expect(panel(page).get_by_role("alert")).to_contain_text([cause])
    expect(page.locator(f"a[download='{files[-1].name}']")).to_be_visible()
    page.locator(".history button").last.click()
    expect(page.locator(f"a[download='{files[0].name}']")).to_be_visible()
    assert downloaded(page) == files[0].read_bytes()
