"""Redraw docs/report.png from the report that `timing` leaves. Needs chromium on the PATH."""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from benchmarks.common import ROOT

# The verdict, the first two charts and one row of the gallery. Of the model's folder, only its name stays.
_EXCERPT = r"""() => {
    const section = document.querySelector("#guard-1");
    const gallery = [...section.querySelectorAll(".gallery")].pop();
    const charts = section.querySelector(".charts");
    charts.replaceChildren(...[...charts.children].slice(0, 2));
    gallery.replaceChildren(...[...gallery.children].filter((_, index) => index % 2));
    gallery.style.marginTop = "1.4rem";
    section.replaceChildren(charts, gallery);
    document.querySelectorAll("#findings, footer").forEach(part => part.remove());
    const summary = document.querySelector("h1 + *");
    summary.textContent = summary.textContent.replace(/hf:[^,]*\//, "hf:");
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "report", type=Path, nargs="?", default=ROOT / "runs/timing/today-0/report/report.html"
    )
    report = parser.parse_args().report.resolve()

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 600})
        page.goto(report.as_uri())
        page.evaluate(_EXCERPT)
        picture = Image.open(io.BytesIO(page.screenshot(full_page=True)))

    picture.convert("RGB").save(ROOT / "docs/report.png", optimize=True)
