"""Headless Chromium that can reach nothing but loopback."""

import contextlib
import shutil
from collections.abc import Iterator

from playwright.sync_api import Browser, sync_playwright

# The address bar's pop-ups take two renderers in each window, which doubles the cost of a visit.
# This list replaces Playwright's, so it repeats those of its entries that matter here.
DISABLED_FEATURES = [
    "WebUIOmniboxPopup",
    "WebUIOmniboxAimPopup",
    "SpareRendererForSitePerProcess",
    "PaintHolding",
    "MediaRouter",
    "OptimizationHints",
]

FLAGS = [
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # Emulating a GPU costs more than drawing without one.
    "--disable-gpu",
    "--disable-software-rasterizer",
    f"--disable-features={','.join(DISABLED_FEATURES)}",
]


def find() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find(), args=FLAGS)
