"""The service with the monitor on. The library's `Monitor` says which marks are right."""

import base64
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from io import BytesIO

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request

import depthguard as dg
from depthguard.api.guard import fitted
from depthguard.data import log_files
from depthguard.data.batch import Batch
from depthguard.monitor import store
from depthguard.monitor.basis import Basis
from depthguard.monitor.store import LocalStore
from depthguard.serving.callers import sender_of
from depthguard.serving.settings import Settings
from tests.serving.test_log import MARKUP, lines_in


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """However busy the machine is."""
    monkeypatch.setattr(LocalStore, "patience", 60)


@pytest.fixture(scope="module")
def marked(digit_guard, probes):
    return dg.Monitor(digit_guard).check(probes)


@pytest.fixture(scope="module")
def odd_images():
    return np.random.default_rng(0).integers(0, 256, (60, 28, 28, 1), np.uint8)


def metrics_of(client):
    samples = {}
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            samples[" ".join([sample.name.removeprefix("depthguard_"), *sample.labels.values()])] = (
                sample.value
            )

    return samples


def as_file(*frames):
    first, *others = [Image.fromarray(frame[..., 0]) for frame in frames]
    first.save(file := BytesIO(), "TIFF", save_all=True, append_images=others)
    return "file", file.getvalue()


def check(client, files, **options):
    return client.post("/check", files=files, **options).json()["results"]


def test_both_routes_give_the_librarys_marks(start, digit_guard, images, probes, eventually):
    traffic = np.stack([images[: len(probes)], probes], 1).reshape(-1, 28, 28, 1)
    wanted = dg.Monitor(digit_guard).check(traffic)
    assert wanted.probing[-1] and not wanted.probing[::2].any()

    client = start(monitor=True)
    results = check(client, [as_file(x) for x in traffic[:60]])
    assert [result["probing"] for result in results] == wanted.probing[:60].tolist()
    assert all(result["monitored"] for result in results)

    with triton.InferenceServerClient(f"127.0.0.1:{client.base_url.port}") as remote:
        remote.register_plugin(lambda request: request.headers.update(Authorization="Bearer usual"))
        tensor = triton.InferInput("images", list(traffic[60:].shape), "UINT8")
        answer = remote.infer("guard", [tensor.set_data_from_numpy(traffic[60:])])
        assert answer.as_numpy("probing").tolist() == wanted.probing[60:].tolist()
        assert answer.as_numpy("flagged").tolist() == wanted.flagged[60:].tolist()

        assert {"name": "probing", "datatype": "BOOL", "shape": [-1]} in remote.get_model_metadata("guard")[
            "outputs"
        ]
        assert [output["name"] for output in remote.get_model_config("guard")["output"]][4:6] == [
            "probing",
            "monitored",
        ]

    assert metrics_of(client)["probing_total links"] == wanted.probing.sum()
    eventually(lambda: metrics_of(client).get("monitor_marked_clusters") == 1)


def test_concurrent_requests_get_their_own_marks(start, infer, images, probes):
    client = start(monitor=True)
    infer(client, probes[:-10])

    requests = [np.stack([images[row], probes[-row]][:: (-1) ** row]) for row in range(1, 11)]
    with ThreadPoolExecutor(10) as pool:
        answers = [response.columns["probing"] for response in pool.map(lambda x: infer(client, x), requests)]

    assert answers == [[True, False], [False, True]] * 5


def test_labels_only_folds_the_mark_into_the_flag(start, infer, probes, marked, tmp_path, eventually):
    assert (marked.probing & ~marked.flagged).any()
    client = start(monitor=True, labels_only=True, log=tmp_path)
    before = metrics_of(client)

    flagged = (marked.flagged | marked.probing).tolist()
    assert infer(client, probes).columns == {
        "label": marked.label.tolist(),
        "flagged": flagged,
        "disputed": marked.disputed.tolist(),
    }
    assert check(client, [as_file(probes[-1])]) == [
        {"input": "upload", "label": marked.label[-1], "flagged": True, "disputed": marked.disputed[-1]}
    ]
    for name in ("probing", "monitored"):
        assert infer(client, probes[:1], {"outputs": [{"name": name}]}).status_code == 400
        assert name not in client.get("/v2/models/guard").text + client.get("/v2/models/guard/config").text

    # Neither the marks show, nor the guard's own flags, from which they would follow.
    infer(client, 255 - probes[:1])
    changed = {name for name, value in metrics_of(client).items() if str(before.get(name)) != str(value)}
    assert {re.match("[a-z]+", name)[0] for name in changed} <= {
        "process",
        "request",
        "requests",
        "batch",
        "images",
        "disputed",  # which the answers show anyway
    }

    infer(client, np.concatenate([probes, probes]))
    assert metrics_of(client)["probing_total links"] >= marked.probing.sum()

    eventually(lambda: len(lines_in(tmp_path)) > len(probes))
    assert [line["flagged"] for line in lines_in(tmp_path)[: len(probes)]] == marked.flagged.tolist()


@pytest.mark.parametrize("decoy", ["the same", "fresh"])
def test_a_probe_cannot_hide_in_a_later_frame(start, digits, probes, decoy):
    decoys = digits[0][1100 : 1100 + len(probes)] if decoy == "fresh" else [probes[0]] * len(probes)
    results = check(start(monitor=True), [as_file(*frames) for frames in zip(decoys, probes, strict=True)])

    assert results[-1]["probing"] and not results[0]["probing"]


def test_a_file_of_like_frames_is_one_query(start, probes):
    assert not any(result["probing"] for result in check(start(monitor=True), [as_file(*probes)] * 3))


def test_clients_come_only_from_the_named_header(start, infer, images, odd_images, tmp_path, eventually):
    headers = {"X-Client-Id": "eve", "X-Account": "mallory"}
    unnamed = start(monitor=True, log=tmp_path / "unnamed")
    assert not any(infer(unnamed, odd_images, headers=headers).columns["probing"])

    named = start(monitor=True, client_header="x-account", log=tmp_path / "named")
    assert infer(named, odd_images, headers=headers).columns["probing"][-1]
    assert infer(named, images[1:2], headers=headers).columns["probing"] == [True]
    assert infer(named, images[2:3], headers={"X-Account": "alice"}).columns["probing"] == [False]

    eventually(lambda: len(lines_in(tmp_path / "named")) == 62 and lines_in(tmp_path / "unnamed"))
    assert lines_in(tmp_path / "unnamed")[0]["client"] == "127.0.0.1"
    ends = [(line["client"], line["marked_by"]) for line in lines_in(tmp_path / "named")[-2:]]
    assert ends == [("mallory", "client"), ("alice", None)]


def test_the_proxys_value_counts():
    def client(header, *values):
        request = Request(
            {"type": "http", "headers": [(header.encode(), value.encode()) for value in values]}
        )
        return sender_of(request, Settings(client_header=header.title()))["client"]

    assert client("x-id", "forged", "CN=a, O=b") == "CN=a, O=b"
    assert client("x-forwarded-for", "forged, 10.0.0.1") == "10.0.0.1"
    assert client("x-id", "zoë") == "zoë"
    assert client("x-id") is client("x-id", "") is None

    first, second = (client("x-id", "a" * 5000 + end) for end in "12")
    assert first != second and len(first) == 256


def test_tenants_are_apart_and_share_one_bound(start, infer, digits, probes, eventually):
    client = start(monitor=True, tenant_header="X-Tenant", history_size=100)
    assert infer(client, probes[:-1], headers={"X-Tenant": "a"}).columns["probing"][-1]

    for headers, is_marked in (({"X-Tenant": "b"}, False), ({}, False), ({"X-Tenant": "a"}, True)):
        assert infer(client, probes[-1:], headers=headers).columns["probing"] == [is_marked]

    for tenant in range(40):
        answer = infer(client, digits[0][:3], headers={"X-Tenant": str(tenant) * 1000}).columns
        assert all(answer["monitored"]) and not any(answer["probing"])
    eventually(lambda: 0 < metrics_of(client).get("monitor_queries", 0) <= 100)


@pytest.mark.parametrize("option", ["history", "log"])
def test_the_history_survives_a_restart(serve, digit_guard, explained_guard, infer, probes, tmp_path, option):
    options = {"monitor": True, option: tmp_path / "new" / option}
    with serve(digit_guard, **options) as client:
        infer(client, probes[:-1])
    with serve(explained_guard, **options) as client:
        assert infer(client, probes[-1:]).columns["probing"] == [True]

    file = options.get("history") or options["log"] / "history.safetensors"
    assert file.stat().st_mode & 0o077 == 0


def test_the_history_is_saved_while_it_serves(
    start, digit_guard, infer, probes, tmp_path, monkeypatch, eventually
):
    monkeypatch.setattr(store, "_SAVE_SECONDS", 0.01)
    infer(start(monitor=True, history=tmp_path / "history"), probes[:-1])

    eventually(lambda: dg.Monitor.load(tmp_path / "history", digit_guard).check(probes[-1:]).probing[0])


def test_a_store_keeps_its_marks_under_new_limits(digit_guard, probes):
    def last_mark(x):
        readings = torch.from_numpy(x).permute(0, 3, 1, 2) / 255
        return kept.observe(Batch.of(readings), np.ones(len(x))).probing[-1]

    kept = LocalStore(Settings(monitor=True, history_size=100).history_limits, None)
    kept.open(Basis.of(fitted(digit_guard)))
    last_mark(probes[:-1])
    kept.resize(Basis.of(fitted(digit_guard)), Settings(monitor=True, history_size=200).history_limits)

    assert last_mark(probes[-1:])
    last_mark(np.random.default_rng(0).integers(0, 256, (100, 28, 28, 1), np.uint8))
    assert kept.counts()["queries"] == 150


@pytest.mark.parametrize("option", ["history", "log"])
def test_marks_reach_a_service_that_starts_before_this_one_stops(
    serve, digit_guard, explained_guard, infer, probes, odd_images, images, tmp_path, option
):
    options = {"monitor": True, "client_header": "X-Id", option: tmp_path / option}
    eve = {"X-Id": "eve"}

    with ExitStack() as new_service:
        with serve(digit_guard, **options) as old:
            infer(old, probes[:3])
            new = new_service.enter_context(serve(explained_guard, **options))
            infer(new, probes[:2])
            infer(old, probes[3:-2])
            assert infer(old, odd_images, headers=eve).columns["probing"][-1]

        assert infer(new, probes[[0, -2]]).columns["probing"] == [True, True]
        assert infer(new, images[1:2], headers=eve).columns["probing"] == [True]
        assert infer(new, images[2:3]).columns["probing"] == [False]

    for journal in tmp_path.rglob("*.marks"):
        shutil.rmtree(journal)
    with serve(digit_guard, **options) as third:
        assert infer(third, probes[-1:]).columns["probing"] == [True]


def test_a_mark_that_was_answered_outlasts_a_kill(start, infer, probes, tmp_path):
    assert infer(start(monitor=True, log=tmp_path / "live"), probes[:-1]).columns["probing"][-1]
    shutil.copytree(tmp_path / "live", tmp_path / "left", ignore=shutil.ignore_patterns("images"))

    assert infer(start(monitor=True, log=tmp_path / "left"), probes[-1:]).columns["probing"] == [True]


@pytest.mark.parametrize("kind", ["cut", "guard", "text"])
def test_a_bad_history_is_refused_and_left_alone(cli, digit_guard, digit_guard_file, tmp_path, kind):
    path = tmp_path / "history"
    dg.Monitor(digit_guard, capacity=100).save(path)
    content = {"cut": path.read_bytes()[:-9], "guard": digit_guard_file.read_bytes(), "text": b"notes"}[kind]
    path.write_bytes(content)

    status, out, error = cli("serve", digit_guard_file, "--port", 0, "--monitor", "--history", path)

    assert (status, out) == (2, "") and str(path) in error and error.count("\n") == 1
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--history", "h"], "add --monitor"),
        (["--tenant-header", "X-Tenant"], "add --monitor"),
        (["--client-header", "X-Id: me"], "header's name"),
        (["--client-header", "Authorization"], "secret"),
        (["--monitor", "--history-hours", "0"], "above 0"),
        (["--monitor", "--history", "."], "is a folder"),
        (["--monitor", "--history", f"{__file__}/h"], "that you can write"),
    ],
)
def test_options_that_cannot_work(cli, digit_guard_file, options, cause):
    status, out, error = cli("serve", digit_guard_file, "--port", 0, *options)
    assert (status, out) == (2, "") and cause in error


@pytest.mark.parametrize("labels_only", [False, True])
def test_a_store_that_fails_stops_no_verdict(
    start, infer, probes, marked, tmp_path, monkeypatch, labels_only, eventually
):
    client = start(monitor=True, labels_only=labels_only, log=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "observe", lambda *_: 1 / 0)
        columns = infer(client, np.concatenate([probes] * 3)).columns

    assert columns["flagged"] == marked.flagged.tolist() * 3
    assert columns.get("monitored") == columns.get("probing") == (None if labels_only else [False] * 150)
    assert metrics_of(client)["unmonitored_total"] == 150

    infer(client, probes)
    eventually(lambda: len(lines_in(tmp_path)) == 200)
    assert [line["monitored"] for line in lines_in(tmp_path)] == [False] * 150 + [True] * 50


def test_a_store_that_hangs_stops_no_verdict_and_catches_up(
    start, infer, images, probes, monkeypatch, eventually
):
    client = start(monitor=True, max_queue=60)
    moving = threading.Event()
    observe = LocalStore.observe
    monkeypatch.setattr(LocalStore, "observe", lambda *arguments: moving.wait(60) and observe(*arguments))
    monkeypatch.setattr(LocalStore, "patience", 0.01)

    # The last of these finds the queue full.
    for x in (probes[:25], probes[25:-1], images[:20]):
        assert infer(client, x).columns["monitored"] == [False] * len(x)
    assert metrics_of(client)["unmonitored_total"] == 69 and client.get("/v2/health/ready").status_code == 200

    monkeypatch.setattr(LocalStore, "patience", 600)
    moving.set()
    eventually(lambda: infer(client, images[:1]).columns["monitored"][0])
    assert infer(client, probes[-1:]).columns["probing"] == [True]


def test_the_review_shows_a_strip_for_each_probe(
    browser, serve, digit_guard, infer, cli, digits, probes, odd_images, tmp_path
):
    log = tmp_path / "log"
    decoys = digits[0][1100:1150]
    with serve(digit_guard, monitor=True, log=log, client_header="X-Id", tenant_header="X-Tenant") as client:
        for row, frames in enumerate(zip(decoys, probes, strict=True)):
            # At this rate the guard flags little, so the images are kept for their marks.
            check(
                client,
                [as_file(*frames)],
                headers={"X-Id": f"{MARKUP}{row}", "X-Tenant": "<b>shop"},
                params={"fpr": 0.005},
            )
        infer(client, odd_images, headers={"X-Id": "mallory"})

    linked = [line for line in lines_in(log) if line["marked_by"] == "links"]
    kept = [line for line in linked if log_files.image_path(log, line["sha256"], ".png").exists()]
    assert len({line["cluster"] for line in linked}) == 1 and len(linked) > 12
    assert kept[:12] == linked[:12] and len(kept) < len(linked)

    # The strip's images are from before this time.
    assert cli("review", log, "--out", tmp_path / "late", "--since", linked[-1]["time"])[0] == 0
    assert (tmp_path / "late/index.html").read_text("utf-8").split('id="probes"')[1].count("data-file") == 24

    status, out, _ = cli("review", log, "--out", tmp_path / "page")
    assert status == 0 and f"{sum(line['probing'] for line in lines_in(log))} taken for probes" in out

    page = browser.new_page()
    page.goto((tmp_path / "page/index.html").as_uri())

    cluster = page.locator(".probe", has_text=f"Cluster {linked[0]['cluster']}")
    assert MARKUP in cluster.inner_text() and "<b>shop" in cluster.inner_text()
    assert page.locator(".probe", has_text="Client mallory").locator("img").count() == 12

    shown = [image.get_attribute("src").partition(",")[2] for image in cluster.locator("img").all()]
    assert len(shown) == cluster.get_by_role("button", name="attack").count() == 12
    for line, text in zip(linked, shown, strict=False):
        pixels = Image.open(BytesIO(base64.b64decode(text))).convert("L").tobytes()
        assert line["flagged"] or pixels in [x.tobytes() for x in probes]

    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
