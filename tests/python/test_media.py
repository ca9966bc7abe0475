"""Uploaded images, and videos as FFmpeg reads them."""

import base64
import io
import subprocess
import zlib

import av
import numpy as np
import openai
import pytest
from conftest import BINARY
from PIL import Image, ImageOps, PngImagePlugin
from safetensors.numpy import load_file

from tools.serving import wait_until

WAN = pytest.mark.parametrize("twin", ["wan2.2-ti2v-5b"], indirect=True)
CLIP = {"num_inference_steps": 2, "max_sequence_length": 8, "seed": 5}
RAMP = np.add.outer(3 * np.arange(32), 3 * np.arange(48)).astype(np.uint8)
COLOURS = np.stack([RAMP, 255 - RAMP, RAMP[::-1]], 2)


def client_of(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def edit(served, data, **fields):
    fields = {"seed": 0, "strength": 0.3} | fields
    reply = client_of(served).images.edit(
        image=("a.png", data), prompt="a circle", extra_body=fields
    )
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json)))).astype(int)


def test_an_image_edits_alike_however_it_is_stored(server):
    plain, grey = Image.fromarray(COLOURS), Image.fromarray(RAMP)
    turned = Image.Exif()
    turned[0x0112] = 6
    sideways = plain.transpose(Image.Transpose.ROTATE_90)
    clear = np.dstack([COLOURS, np.where(RAMP > 99, 255, 0).astype(np.uint8)])
    pairs = [
        (file_of(plain, "WEBP", lossless=True), plain),
        (file_of(sideways, exif=turned), plain),
        (file_of(sideways, "WEBP", lossless=True, exif=turned), plain),
        (file_of(plain.quantize()), plain.quantize().convert("RGB")),
        (file_of(grey), grey.convert("RGB")),
        (file_of(Image.fromarray(257 * RAMP.astype(np.uint16))), grey.convert("RGB")),
        (file_of(Image.fromarray(clear)), Image.fromarray(np.where(clear[..., 3:], COLOURS, 255))),
    ]
    for number, (stored, meant) in enumerate(pairs):
        assert (edit(server, stored) == edit(server, file_of(meant))).all(), number
    expected = edit(server, file_of(plain))
    assert expected.shape == (32, 48, 3)
    assert np.abs(expected - edit(server, file_of(grey))).mean() > 10
    for lossy in (sideways, sideways.convert("CMYK")):
        stored = file_of(lossy, "JPEG", quality=100, subsampling=0, exif=turned, progressive=True)
        assert np.abs(edit(server, stored) - expected).mean() < 2


def test_an_image_is_turned_as_pillow_turns_it_wherever_its_tag_is(server):
    image, tags = Image.fromarray(COLOURS), Image.Exif()
    tags[0x0112] = 6
    labelled = tags.tobytes()
    assert labelled.startswith(b"Exif\0\0")

    def png_with_chunk(data, before):
        chunk = b"eXIf" + data
        chunk = len(data).to_bytes(4, "big") + chunk + zlib.crc32(chunk).to_bytes(4, "big")
        file = file_of(image)
        place = file.index(before) - 4
        return file[:place] + chunk + file[place:]

    def png_with_text(keyword, text):
        chunks = PngImagePlugin.PngInfo()
        (chunks.add_itxt if "xmp" in keyword else chunks.add_text)(keyword, text, zip=True)
        return file_of(image, pnginfo=chunks)

    # Pillow's WebP writer takes one label off, and its JPEG writer keeps both.
    doubled = b"Exif\0\0" + labelled
    xmp = '<rdf:Description tiff:Orientation="8"/>'
    jpeg = {"quality": 100, "subsampling": 0}
    files = [
        file_of(image, "WEBP", lossless=True, exif=doubled),
        file_of(image, "WEBP", lossless=True, xmp=xmp.encode()),
        file_of(image, "JPEG", exif=doubled, **jpeg),
        file_of(image, "JPEG", xmp=xmp.encode(), **jpeg),
        png_with_chunk(labelled, b"IDAT"),
        png_with_chunk(labelled[6:], b"IEND"),
        png_with_text("Raw profile type exif", f"\nexif\n{len(labelled)}\n{labelled.hex()}\n"),
        png_with_text("XML:com.adobe.xmp", xmp),
    ]
    assert labelled in files[0]
    for number, file in enumerate(files):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        assert upright.size == (32, 48), number
        expected = edit(server, file_of(Image.fromarray(np.asarray(upright))))
        limit = 2 if file.startswith(b"\xff\xd8") else 0
        assert np.abs(edit(server, file) - expected).mean() <= limit, number


def test_a_wrong_upload_is_refused_by_name(server):
    whole = file_of(Image.fromarray(COLOURS))
    for data, cause in (
        (b"", "not a PNG"),
        (b"<svg/>", "not a PNG"),
        (whole[:90], "cannot be read"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            edit(server, data)
    photo = file_of(Image.fromarray(COLOURS), "JPEG")
    with pytest.raises(openai.BadRequestError, match="cut short"):
        edit(server, photo[:-40])
    assert (edit(server, photo + b"a trailer") == edit(server, photo)).all()
    with pytest.raises(openai.NotFoundError, match="adapter `7`"):
        edit(server, photo, lora=[{"name": "7", "scale": 2}, {"name": "b"}])
    with pytest.raises(openai.NotFoundError, match="adapter `a`"):
        edit(server, photo, lora={"name": "a"})
    assert (edit(server, photo, n=2, seed=[0, 5]) == edit(server, photo)).all()
    images = client_of(server).images
    with pytest.raises(openai.BadRequestError, match="mask"):
        images.edit(image=("a.png", whole), mask=("m.png", whole), prompt="a")
    with pytest.raises(openai.BadRequestError, match="at most 1 image"):
        images.edit(image=[("a.png", whole)] * 2, prompt="a")
    refusal = server.http.post("/v1/images/edits", json={"prompt": "a", "image": server.url})
    assert refusal.status_code == 400 and "fetches no URL" in refusal.text
    assert "still images" in server.http.post("/v1/videos", json={"prompt": "a"}).text


@pytest.mark.parametrize("twin", ["klein-4b"], indirect=True)
def test_klein_edits_from_each_of_its_references(start, twin):
    images = client_of(start(f"--model {twin}")).images
    one, other = (("a.png", file_of(Image.fromarray(array))) for array in (COLOURS, RAMP.T))
    replies = [
        images.edit(image=files, prompt="a", size="32x32", extra_body=CLIP).data[0].b64_json
        for files in ([one], [one, other], [other, one], [one])
    ]
    assert len(set(replies)) == 3 and replies[0] == replies[3]


def decoded(file):
    with av.open(file) as container:
        stream = container.streams.video[0]
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(stream)]
        return stream.codec_context.name, stream.average_rate, np.stack(frames).astype(float)


@WAN
def test_every_frame_reaches_each_kind_of_file(twin, tmp_path):
    flags = f"--model {twin} --size 96x64 --frames 13 --steps 2 --seed 0".split()
    subprocess.run([BINARY, "rollout", "--prompt", "a", "-o", tmp_path / "t", *flags], check=True)
    pixels = load_file(tmp_path / "t")["pixels"][0]
    for name in ("a.mp4", "a.gif", "a.png"):
        command = [BINARY, "generate", "a", "-o", tmp_path / name, "--log-level=warning", *flags]
        assert subprocess.run(command, check=True, capture_output=True).stderr == b""
    stills = [Image.open(path) for path in sorted(tmp_path.glob("a-*.png"))]
    assert (np.stack(stills) == pixels).all()

    codec, rate, frames = decoded(tmp_path / "a.mp4")
    assert (codec, rate, frames.shape) == ("h264", 24, pixels.shape)
    # The twin draws noise, whose colours do not survive 4:2:0. Its brightness does.
    assert np.abs((frames - pixels) @ [0.2126, 0.7152, 0.0722]).mean((1, 2)).max() < 4
    assert np.abs((frames - pixels).mean((0, 1, 2))).max() < 3
    data = (tmp_path / "a.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    assert decoded(tmp_path / "a.gif")[2].shape == pixels.shape


@pytest.mark.parametrize("fps", [1, 24])
def test_an_mp4_of_one_frame_lasts_one_frame(tmp_path, fps):
    flags = f"--size 16x16 --steps 1 --fps {fps} -o {tmp_path / 'a.mp4'}".split()
    subprocess.run([BINARY, "generate", "a", *flags], check=True)
    with av.open(tmp_path / "a.mp4") as container:
        stream = container.streams.video[0]
        assert (stream.duration * stream.time_base * fps, stream.average_rate) == (1, fps)
        assert container.duration / av.time_base == pytest.approx(1 / fps, abs=1e-3)
        assert len(list(container.decode(stream))) == 1


def create(videos, **fields):
    return videos.create(prompt="a", size="64x32", extra_body=CLIP | fields)


@WAN
def test_openai_creates_polls_lists_and_downloads_videos(start, twin):
    videos = client_of(start(f"--model {twin}")).videos
    first = create(videos, num_frames=9, fps=8)
    image = ("a.png", file_of(Image.fromarray(COLOURS)))
    second = videos.create(
        prompt="a", size="64x32", seconds="4", input_reference=image, extra_body=CLIP
    )
    for video, count, rate in ((first, 9, 8), (second, 97, 24)):
        done = videos.poll(video.id, poll_interval_ms=10)
        assert (done.status, done.progress, done.size) == ("completed", 100, "64x32")
        _, found, frames = decoded(io.BytesIO(videos.download_content(video.id).content))
        assert (found, frames.shape) == (rate, (count, 32, 64, 3))
    assert [video.id for video in videos.list(limit=1)] == [second.id, first.id]
    assert Image.open(videos.download_content(first.id, variant="thumbnail")).size == (64, 32)
    assert videos.delete(first.id).deleted
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match="the nearest are 5 and 9"):
        create(videos, num_frames=6)


@WAN
def test_deleting_a_video_ends_its_work(start, twin):
    served = start(f"--model {twin}")
    videos = client_of(served).videos
    video = create(videos, num_frames=121, width=256, height=128, num_inference_steps=1000)
    wait_until(lambda: videos.retrieve(video.id).progress > 0)
    videos.delete(video.id)
    # The other 99 parts would take far longer.
    wait_until(lambda: served.load() == (0, 0), 5)
    assert list(videos.list()) == []


@WAN
def test_newer_videos_push_out_the_oldest(start, twin):
    videos = client_of(start(f"--model {twin} --video-store-bytes 40000")).videos
    made = [videos.poll(create(videos, num_frames=5).id, poll_interval_ms=5) for _ in range(12)]
    assert {video.status for video in made} == {"completed"}
    kept = [video.id for video in videos.list(order="asc")]
    assert 0 < len(kept) < 12 and kept == [video.id for video in made[-len(kept) :]]
    large = videos.poll(create(videos, num_frames=121).id, poll_interval_ms=5)
    assert large.status == "failed" and "video_store_bytes" in large.error.message
