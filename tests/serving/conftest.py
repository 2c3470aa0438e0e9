"""Real servers on loopback."""

import copy
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from io import BytesIO

import httpx
import pytest
from PIL import Image

import depthguard as dg
from depthguard.api.guard import fitted, guard_of
from depthguard.pipeline.check import check
from depthguard.serving.app import build_app
from depthguard.serving.server import listen, make_server
from depthguard.serving.settings import TOKEN_VARIABLE, Settings


@contextmanager
def serving(guard, **options):
    """Unless a test chooses the token, there is one, and the client presents it."""
    headers = {} if "token" in options else {"Authorization": "Bearer usual"}
    settings = Settings(**{"token": "usual"} | options)
    server = make_server(build_app(guard, settings))
    with listen("127.0.0.1", 0, loopback_only=True) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def client(digit_guard):
    """A client of one server with the default settings."""
    with serving(digit_guard) as client:
        yield client


@pytest.fixture(scope="session")
def cropping_client(cropping_guard):
    with serving(cropping_guard) as client:
        yield client


@pytest.fixture
def eventually():
    """Waits for a condition, and fails if a minute passes first."""

    def eventually(is_true):
        deadline = time.monotonic() + 60
        while not is_true():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return eventually


@pytest.fixture
def serve():
    """For a test that looks at what a server leaves behind."""
    return serving


@pytest.fixture
def start(digit_guard, monkeypatch):
    """Start a server of its own, and give its client. ``before`` sees each batch before the guard does."""
    with ExitStack() as servers:

        def run(before=lambda images: None, guard=digit_guard, **options):
            watched = copy.copy(guard)
            client = servers.enter_context(serving(watched, **options))

            def on_trial(images, **keywords):
                before(images)
                return guard.check(images, **keywords)

            def on_request(guard, batch, *arguments, **keywords):
                before(batch.pixels)
                return check(guard, batch, *arguments, **keywords)

            watched.check = on_trial
            monkeypatch.setattr("depthguard.serving.checker.check", on_request)
            return client

        yield run


@dataclass
class TwoSignals(dg.Detector):
    """The score is the image's brightness plus the model's doubt."""

    def score(self, classifier, x):
        return replace(self.explain(classifier, x), signals={})

    def explain(self, classifier, x):
        logits = classifier(x)
        signals = {"<i>bright": 10 * x.mean((1, 2, 3)), "doubt": 1 - logits.softmax(1).amax(1)}
        return dg.Scored(logits, sum(signals.values()), signals)


@pytest.fixture(scope="session")
def explained_guard(lenet, digits):
    """A guard with signals, and with markup in its class names."""
    classifier = dg.Classifier(lenet.model, classes=[f"<b>{digit}</b>" for digit in range(10)])
    plain = dg.Guard(classifier, "softmax").fit(digits[0][:200])

    return guard_of(replace(fitted(plain), detector=TwoSignals())).calibrate(digits[0][200:500])


@pytest.fixture(scope="session")
def pngs(images):
    files = [BytesIO() for _ in images]
    for x, file in zip(images, files, strict=True):
        Image.fromarray(x[:, :, 0]).save(file, "PNG")

    return [file.getvalue() for file in files]


@pytest.fixture(scope="session")
def images(digits):
    """Digits that the guard has not seen, every fourth inverted so that some are flagged."""
    x = digits[0][1000:1064].copy()
    x[::4] = 255 - x[::4]
    return x


@pytest.fixture(scope="session")
def expected(digit_guard, images):
    verdicts = digit_guard.check(images)
    assert 0 < verdicts.flagged.sum() < len(images)
    return verdicts


@pytest.fixture(scope="session")
def agree(expected):
    """Assert that columns of answers are the offline verdicts on ``images[rows]``."""

    def check(columns, rows):
        assert list(columns["label"]) == expected.label[rows].tolist()
        assert list(columns["flagged"]) == expected.flagged[rows].tolist()
        assert list(columns["score"]) == pytest.approx(expected.score[rows].tolist(), abs=2e-3)
        assert list(columns["p_value"]) == pytest.approx(expected.p_value[rows].tolist(), abs=0.02)

    return check


@pytest.fixture(scope="session")
def infer():
    """POST uint8 images as plain JSON. Keywords replace the input's fields."""

    def post(client, x, request=None, headers=None, **fields):
        tensor = {"name": "images", "datatype": "UINT8", "shape": list(x.shape), "data": x.ravel().tolist()}
        body = {"inputs": [tensor | fields]} | (request or {})
        response = client.post("/v2/models/guard/infer", json=body, headers=headers)
        response.columns = {o["name"]: o["data"] for o in response.json().get("outputs", ())}
        return response

    return post
