import json
import threading
from io import BytesIO

import pytest
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import depthguard as dg
from depthguard.models.endpoints import Unavailable


def tensor_request(x):
    return {"inputs": [{"name": "images", "datatype": "UINT8", "shape": x.shape, "data": x.tolist()}]}


HIDING = pytest.mark.parametrize("hiding", [{"labels_only": True}, {"token": None}], ids=str)


@HIDING
def test_labels_only_gives_no_score_by_any_route(start, infer, images, expected, hiding):
    client = start(**hiding)
    assert infer(client, images[:4]).columns == {
        "label": expected.label[:4].tolist(),
        "flagged": expected.flagged[:4].tolist(),
        "disputed": expected.disputed[:4].tolist(),
    }
    for name in ("score", "p_value", "second_label"):
        assert infer(client, images[:1], {"outputs": [{"name": name}]}).status_code == 400
    assert [o["name"] for o in client.get("/v2/models/guard").json()["outputs"]] == [
        "label",
        "flagged",
        "disputed",
    ]
    Image.fromarray(images[0, :, :, 0]).save(file := BytesIO(), "PNG")
    assert client.post("/check", files={"image": ("a.png", file.getvalue())}).json() == {
        "results": [
            {
                "input": "a.png",
                "label": expected.label[0],
                "flagged": expected.flagged[0],
                "disputed": expected.disputed[0],
            }
        ]
    }


def test_metrics_count_what_happened(start, infer, images, expected, digit_guard):
    client = start()
    infer(client, images[:60])
    infer(client, images[60:])
    infer(client, images[:1], datatype="BYTES")
    client.get("/invented/path")
    text = client.get("/metrics").text
    samples = {
        (sample.name.removeprefix("depthguard_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["requests_total", "infer", "200"] == 2
    assert samples["requests_total", "infer", "400"] == samples["requests_total", "other", "404"] == 1
    assert samples["request_seconds_count", "infer"] == 3 and samples["request_seconds_sum", "infer"] > 0
    assert (samples["batch_size_count",], samples["batch_size_bucket", "4.0"]) == (2, 1)
    assert (samples["images_total",], samples["flagged_total",]) == (64, expected.flagged.sum())
    assert samples["flagged_share",] == pytest.approx(expected.flagged.mean())
    assert (samples["promised_fpr",], samples["queued_images",]) == (0.05, 0)
    assert "invented" not in text

    for edge in (0.05, 0.5, 1.0):
        assert samples["p_value_bucket", str(edge)] == pytest.approx((expected.p_value <= edge).sum(), abs=1)
    assert samples["guard_info", digit_guard.describe()["checksum"], "hamper:halfspaces=500", "0.05"] == 1
    assert samples["shift_evidence", "tail"] > 0


@HIDING
def test_labels_only_metrics_give_no_single_p_value_away(start, infer, images, hiding):
    client = start(**hiding)
    for counted in (0, 128):
        infer(client, images)
        text = client.get("/metrics").text
        assert f'depthguard_p_value_bucket{{le="+Inf"}} {counted}.0' in text and "p_value_sum" not in text


def test_a_request_chooses_its_rate(client, images, pngs, digit_guard, expected):
    flagged = digit_guard.check(images, fpr=0.5).flagged.tolist()
    assert flagged != expected.flagged.tolist()

    results = client.post("/check?fpr=0.5", files=[("file", png) for png in pngs]).json()["results"]
    assert [result["flagged"] for result in results] == flagged

    answer = client.post("/v2/models/guard/infer?fpr=0.5", json=tensor_request(images)).json()
    assert answer["outputs"][3]["data"] == flagged

    for query, cause in (
        ("fpr=1e-9", "too few"),
        ("fpr=x", "number"),
        ("fpr=nan", "rate"),
        ("explain=x", "true"),
    ):
        response = client.post(f"/check?{query}", files={"file": pngs[0]})
        assert response.status_code == 400 and cause in response.json()["error"]


def test_names_confidence_and_signals(start, explained_guard, images, pngs, lenet):
    client = start(guard=explained_guard)
    x = torch.from_numpy(images[:1]).permute(0, 3, 1, 2) / 255
    confidence, label = lenet(x).softmax(1).max(1)
    signals = {"<i>bright": 10 * float(x.mean()), "doubt": 1 - float(confidence)}

    [plain] = client.post("/check", files={"file": pngs[0]}).json()["results"]
    assert plain["class_name"] == f"<b>{int(label)}</b>" and "signals" not in plain
    assert plain["confidence"] == pytest.approx(float(confidence), abs=1e-4)

    [explained] = client.post("/check?explain=true", files={"file": pngs[0]}).json()["results"]
    assert explained["signals"] == pytest.approx(signals, abs=1e-4)

    outputs = client.post("/v2/models/guard/infer?explain=1", json=tensor_request(images[:1])).json()[
        "outputs"
    ]
    served = {
        output["name"].removeprefix("signal_"): output["data"][0]
        for output in outputs
        if "signal" in output["name"]
    }
    assert served == pytest.approx(signals, abs=1e-4)


@HIDING
def test_labels_only_ignores_a_rate_and_an_explanation(start, pngs, hiding):
    client = start(**hiding)
    files = [("file", png) for png in pngs]
    plain = client.post("/check", files=files).json()

    assert not all(result["flagged"] for result in plain["results"])
    for query in ("fpr=0.99", "explain"):
        assert client.post(f"/check?{query}", files=files).json() == plain


def readiness(client):
    """The trial runs beside the probe, so a busy machine may need a second look."""
    return {client.get(path).status_code for path in ("/v2/health/ready", "/v2/models/guard/ready")}


def test_an_endpoint_that_is_down_ends_readiness_before_a_trial_has_ended(start, infer, images, eventually):
    faults = []
    is_back = threading.Event()

    def before(x):
        if faults == ["down"]:
            faults.append("retrying")
            raise Unavailable("it failed 4 times")
        if faults:
            is_back.wait(60)

    client = start(before)
    faults.append("down")
    assert infer(client, images[:1]).status_code == 500
    assert client.get("/v2/health/ready").status_code == 503

    is_back.set()
    eventually(lambda: readiness(client) == {200})


def test_readiness_fails_while_the_model_fails(start, infer, images, eventually):
    fails = [lambda x: len(x) == 2]

    def before(x):
        if fails[0](x):
            raise RuntimeError("the device has gone")

    client = start(before)
    assert infer(client, images[:2]).status_code == 500
    assert client.get("/v2/health/ready").status_code == 200

    fails[0] = lambda x: True
    assert infer(client, images[:1]).status_code == 500
    eventually(lambda: readiness(client) == {503})
    assert client.get("/v2/health/live").status_code == 200

    fails[0] = lambda x: False
    eventually(lambda: readiness(client) == {200})


def test_readiness_fails_while_the_model_gives_nan_or_hangs(start, explained_guard, monkeypatch, eventually):
    moving = threading.Event()
    moving.set()
    client = start(lambda x: moving.wait(30), guard=explained_guard)

    with explained_guard.classifier.model.register_forward_hook(lambda module, x, logits: logits * torch.nan):
        eventually(lambda: readiness(client) == {503})
    eventually(lambda: readiness(client) == {200})

    monkeypatch.setattr("depthguard.serving.health._STUCK_SECONDS", 0.1)
    moving.clear()
    eventually(lambda: readiness(client) == {503})
    moving.set()
    eventually(lambda: readiness(client) == {200})


@pytest.mark.parametrize("asks", [True, False], ids=["under traffic", "idle"])
def test_a_swapped_model_ends_answers_and_readiness(
    start, infer, lenet, digits, images, monkeypatch, asks, eventually
):
    monkeypatch.setattr("depthguard.serving.checker._TRUSTED_SECONDS", 0)
    shift = [0]
    remote = dg.Classifier(lambda x: lenet(torch.from_numpy(x)).roll(shift[0], 1))
    client = start(guard=dg.Guard(remote, "softmax").fit(digits[0][:100]))
    assert infer(client, images[:1]).status_code == 200

    shift[0] = 1
    assert not asks or infer(client, images[:1]).status_code == 500
    eventually(lambda: readiness(client) == {503})

    shift[0] = 0
    eventually(lambda: readiness(client) == {200})
    assert infer(client, images[:1]).status_code == 200


@pytest.mark.parametrize("rate", [0.01, 0.9])
def test_the_log_has_the_guards_verdict_and_the_real_address(
    serve, digit_guard, pngs, expected, tmp_path, rate
):
    with serve(digit_guard, log=tmp_path) as client:
        files = [("file", png) for png in pngs]
        answer = client.post(f"/check?fpr={rate}", files=files, headers={"X-Forwarded-For": "203.0.113.9"})
    assert [result["flagged"] for result in answer.json()["results"]] != expected.flagged.tolist()

    [log] = tmp_path.glob("*.jsonl")
    lines = list(map(json.loads, log.read_text().splitlines()))
    assert [line["flagged"] for line in lines] == expected.flagged.tolist()
    assert {(line["address"], line["fpr"]) for line in lines} == {("127.0.0.1", digit_guard.fpr)}
    assert len(list(tmp_path.glob("images/*.png"))) == expected.flagged.sum()
