"""The stateful half, on random signatures."""

import pickle

import numpy as np
import pytest
import safetensors.numpy

import depthguard as dg
from depthguard.monitor import file
from depthguard.monitor.basis import Basis
from depthguard.monitor.history import History
from depthguard.monitor.settings import MonitorSettings
from depthguard.monitor.signatures import Signatures
from depthguard.numerics.phases import WORDS

BASIS = Basis(key=7, likeness=np.full(1000, 0.19, np.float32), calibration_sizes=(600,))
ODD = 1 / 601


def images(n_images, n_variants=1):
    """The variants of an image have its bits, and digests of their own."""
    bits = np.random.randint(0, 2**64, (n_images, 3, WORDS), np.uint64).repeat(n_variants, 0)
    return Signatures(bits, np.random.randint(0, 2**63, len(bits)))


def send(history, signatures, client=None, *, tenant=None, p=0.5, now=0):
    count = len(signatures)
    return history.observe(signatures, np.full(count, p), [client] * count, now, [tenant] * count)


def remembers(history, signatures, marks, tenant=None):
    """For each, whether a repeat gets the cluster that it got before. The newest is asked first."""
    twin = pickle.loads(pickle.dumps(history))
    return send(twin, signatures[::-1], tenant=tenant).cluster[::-1] == marks.cluster


@pytest.fixture
def history():
    return History(BASIS, MonitorSettings(capacity=1000, lifetime=100))


def test_a_batch_a_restart_and_single_images_agree_while_the_history_overflows(tmp_path):
    repeats = images(25)[np.random.randint(25, size=300)]
    stream = Signatures.join([repeats, images(600), images(8, 40)])
    stream = stream[np.argsort(np.arange(len(stream)) + 200 * np.random.rand(len(stream)))]
    clients = np.random.randint(6, size=len(stream))
    p_values = np.where(clients == 0, ODD, np.random.rand(len(stream)))
    tenants = np.random.choice(["a", "b"], len(stream), p=[0.9, 0.1])

    settings = MonitorSettings(capacity=400)
    whole = History(BASIS, settings).observe(stream, p_values, clients, 0, tenants)
    assert set(whole.test) == {"", "links", "client"}

    history = History(BASIS, settings)
    for row in range(len(stream)):
        if row % 500 == 499:
            history.save(tmp_path / "history")
            history = History.load(tmp_path / "history", BASIS, settings)

        one = slice(row, row + 1)
        marks = history.observe(stream[one], p_values[one], clients[one], 0, tenants[one])
        assert (marks.test[0], marks.cluster[0]) == (whole.test[row], whole.cluster[row])

    assert history.counts()["queries"] <= 400


def test_tenants_share_nothing(history):
    variants = images(1, 40)
    first = send(history, variants[:30], "alice", tenant="a")
    second = send(history, variants[25:35], "alice", tenant="b")

    assert first.probing[-1] and not second.probing.any()
    assert not set(first.cluster) & set(second.cluster)


def test_an_odd_client_is_marked_even_after_padding_and_stays_marked(history):
    assert not send(history, images(3000), "mallory").probing.any()
    assert send(history, images(20), "mallory", p=ODD).test[-1] == "client"

    assert send(history, images(500), "mallory").probing.all()
    assert not send(history, images(20), "alice").probing.any()
    assert not send(history, images(20), p=ODD).probing.any()


def test_repeats_and_copies_of_an_odd_image_count_once(history):
    copies = images(1, 10)

    assert not send(history, copies[np.arange(200) % 10], "alice", p=ODD).probing.any()


def test_a_cluster_marks_its_maker_but_not_a_bystander_or_a_gateway(history):
    variants = images(1, 60)
    send(history, images(600), "gateway")
    send(history, variants[:30], "mallory")
    assert send(history, variants[30:33], "alice").probing.all()
    assert send(history, variants[33:50], "gateway").probing.all()

    marked = [send(history, images(1), client).probing[0] for client in ("mallory", "alice", "gateway")]
    assert marked == [True, False, False]


def test_marks_last_while_the_attack_does_and_then_expire(history):
    variants = images(1, 40)
    send(history, variants[:30], "mallory")
    assert send(history, variants[30:31], now=90).probing.all()
    assert send(history, variants[:1], now=180).probing.all()

    assert not send(history, variants[31:32], "mallory", now=191).probing.any()
    assert history.counts() == {"queries": 1, "clients": 1, "marked_clusters": 0, "marked_clients": 0}


@pytest.mark.parametrize("tenant", [None, "another"])
def test_one_senders_flood_leaves_others_their_share(history, tenant):
    others = images(1000)
    marks = history.observe(others, np.ones(1000), np.arange(1000) % 50, 0)
    if tenant is None:
        send(history, images(3000), "mallory")
    else:
        history.observe(images(3000), np.ones(3000), np.arange(3000), 0, [tenant] * 3000)

    assert remembers(history, others, marks).mean() > (0.85 if tenant is None else 0.45)
    assert history.counts()["queries"] <= 1000 and history.counts()["clients"] <= 250


@pytest.mark.parametrize("variants", [1, 50])
def test_a_mark_outlasts_a_flood(history, variants):
    attack = images(1, 30)
    send(history, attack[:29], "mallory")
    send(history, images(3000 // variants, variants), "mallory")

    assert send(history, attack[29:]).probing.all()


def test_a_slow_attack_is_seen_among_many_small_clients(history):
    attack = images(1, 20)
    history.observe(images(1000), np.ones(1000), np.arange(1000), 0)

    for row in range(20):
        history.observe(images(40), np.ones(40), np.random.randint(10**9, size=40), 0)
        marks = send(history, attack[row : row + 1], "mallory")

    assert marks.test[0] == "links"


def test_a_file_that_is_not_a_whole_history_is_refused_in_one_line(history, digit_guard_file, tmp_path):
    send(history, images(5, 20), "mallory")
    content = history.to_bytes()
    assert b"mallory" not in content

    arrays = safetensors.numpy.load(content)
    newer = {"format": "depthguard-history", "format_version": "2"}
    contents = {
        "cut short": content[:-9],
        "checksum": content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        "not a history file": digit_guard_file.read_bytes(),
        "upgrade": safetensors.numpy.save(arrays, newer),
        "no valid history/key": file.encode({"history": {"key": np.zeros(1)}}),
        "does not exist": None,
    }

    for cause, damaged in contents.items():
        path = tmp_path / str(len(cause))
        if damaged is not None:
            path.write_bytes(damaged)
        with pytest.raises(dg.DepthguardError, match=cause) as refusal:
            History.load(path, BASIS, MonitorSettings())
        assert "\n" not in str(refusal.value)


def test_a_history_is_not_taken_for_a_damaged_guard(history, tmp_path):
    history.save(tmp_path / "history")

    with pytest.raises(dg.DepthguardError, match="is not a guard file"):
        dg.Guard.load(tmp_path / "history")


def test_an_empty_history_is_saved_privately_and_loads(history, tmp_path):
    history.save(tmp_path / "history")

    assert (tmp_path / "history").stat().st_mode & 0o077 == 0
    assert History.load(tmp_path / "history", BASIS, MonitorSettings()).counts() == history.counts()
