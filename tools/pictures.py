"""Remakes the docs' pictures from the demo: `python -m tools.pictures [FOLDER]`.

With a folder, it takes every view, light and dark, and puts them there instead.
"""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.page import QUIET, findings
from tests.support.processes import Hop

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"


def main(folder: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        # The page names the command by its path, unless that is on PATH.
        hop = Hop(Path(scratch), env={"PATH": sysconfig.get_path("scripts")})
        hop.command[1] = "demo"
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        with hop:
            hop.wait_until(lambda: len(findings(hop, tool="issue_refund")) >= 6, 180)
            lost = findings(hop, kind="tool_span_lost", tool="issue_refund")[0]
            views = {"overview": "", "waterfall": f"findings/{lost['id']}"}
            if folder:
                views |= {"agent": "agent?service=support", "list": "findings?service=support"}
            for scheme in ("light", "dark") if folder else ("light",):
                size = {"width": 1200, "height": 860}
                page = browser.new_page(viewport=size, color_scheme=scheme)
                for name, view in views.items():
                    page.goto(f"{hop.admin_url}/#/{view}")
                    page.wait_for_selector("main:not([aria-busy]) .card")
                    path = folder / f"{name}-{scheme}.png" if folder else IMAGES / f"{name}.png"
                    page.screenshot(path=path, full_page=bool(folder))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
