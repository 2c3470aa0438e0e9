from io import BytesIO

import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families


def test_labels_only_gives_no_score_by_any_route(start, infer, images, expected):
    client = start(labels_only=True)
    assert infer(client, images[:4]).columns == {
        "label": expected.label[:4].tolist(),
        "flagged": expected.flagged[:4].tolist(),
    }
    for name in ("score", "p_value"):
        assert infer(client, images[:1], {"outputs": [{"name": name}]}).status_code == 400
    assert [o["name"] for o in client.get("/v2/models/guard").json()["outputs"]] == ["label", "flagged"]
    Image.fromarray(images[0, :, :, 0]).save(file := BytesIO(), "PNG")
    assert client.post("/check", files={"image": ("a.png", file.getvalue())}).json() == {
        "results": [{"input": "a.png", "label": expected.label[0], "flagged": expected.flagged[0]}]
    }


def test_metrics_count_what_happened(start, infer, images, expected):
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
