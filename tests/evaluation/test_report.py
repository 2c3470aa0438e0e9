import pytest
import torch

import depthguard as dg
from depthguard.evaluation.wording import percent

MARKUP = "<img src=x onerror=alert(1)>&$\\frac$ 猫{{1+1}}"


@pytest.fixture(scope="module")
def report(digit_guard_file, lenet, digits, tmp_path_factory):
    """A report in which the guard, the classes and a file all have markup for names."""
    out, test = tmp_path_factory.mktemp("report"), (digits[0][1000:1040], digits[1][1000:1040])
    dg.attack(lenet, test, "fgsm:eps=0.3").save(file := out / "&lt;b&gt; {{1+1}}.npz")
    named = dg.Classifier(lenet.model, classes=[f"{digit}{MARKUP}" for digit in range(10)])
    guard = dg.Guard.load(digit_guard_file, named)
    attacks = ["fgsm:eps=0.1", "fgsm:eps=0.2", "spatial:rotation=0,shift=0,steps=1"]
    results = dg.evaluate(
        {MARKUP: guard}, test, suite="bare", attacks=attacks, adversarial=file, out=out, max_clean=12
    )
    return out / "report.html", results["guards"][MARKUP]["verdict"]


def test_the_verdict_carries_an_adaptive_run(report):
    assert "the guard file" in report[1][-1]


def test_the_page_in_a_browser(browser, report):
    (path, verdict), requested = report, []
    page = browser.new_page()
    page.on("request", lambda request: requested.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requested if not url.startswith("data:")] == [path.as_uri()]
    assert page.locator("h2").first.inner_text() == verdict[0]
    text = page.inner_text("body")
    for expected in (
        *(f"7{MARKUP}", "&lt;b&gt; {{1+1}}.npz", "no successes", "ROC curves", "Score distributions"),
        *("Detection against ε", "AUROC against", "Price of evasion", "What drove the verdicts"),
        *("By predicted class", "Weights by layer", "Time per image", "change ×", "JPEG quality 75"),
        *("by false-alarm rate", "False alarms by class", "Missed attacks", "that were flagged", "WebP"),
        *("UTC", "depthguard.evaluate(..., suite='bare'", "trained on"),
    ):
        assert expected in text
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert (
        page.locator("main p")
        .nth(1)
        .inner_text()
        .startswith(("Block on it", "Review with it", "Do not rely on it"))
    )
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    # Paper cannot scroll: on A4, every table has to fit.
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})
    assert page.evaluate("document.documentElement.scrollWidth") <= 688


def test_many_classes_and_odd_images(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2 * 6 * 140, 300))
        x = torch.randint(256, (140, 6, 140, 2), dtype=torch.uint8)
    options = {"suite": "none", "attacks": "fgsm", "adaptive": False, "out": tmp_path}
    dg.compare(dg.Classifier(model), x[:60], x[60:], ["softmax", "attackdist"], **options)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Side by side" in page
    assert "most and least hit classes" in page


@pytest.mark.parametrize(
    ("rate", "text"), [(1, "100%"), (0.998, "99.8%"), (0.9999, "99.9%"), (0.002, "0.2%"), (0, "0%")]
)
def test_rounding_never_promises_all_or_none(rate, text):
    assert percent(rate) == text
