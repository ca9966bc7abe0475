"""Takes the README's image of the page.

python -m tools.screenshot BINARY docs/page.png
"""

import sys
from pathlib import Path

from tools.browser import chromium
from tools.serving import serving

SETTINGS = {"Group size": "4", "Seed": "3", "Steps": "12", "SDE steps": "2-7"}

with serving(Path(sys.argv[1])) as served, chromium() as browser:
    page = browser.new_page(viewport={"width": 1200, "height": 1100})
    page.goto(f"{served.url}/#/rollouts")
    panel = page.get_by_role("tabpanel")
    for label, value in SETTINGS.items():
        panel.get_by_label(label, exact=True).fill(value)
    panel.get_by_role("button", name="Roll out").click()
    panel.get_by_role("button", name="Replay").click()
    panel.get_by_text("no drift").wait_for()
    for name in ("Code", "This visit"):
        panel.get_by_role("region", name=name, exact=True).evaluate("card => card.remove()")
    page.evaluate("scrollTo(0, 0)")
    page.screenshot(path=sys.argv[2], full_page=True)
