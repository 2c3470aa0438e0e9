import tracemalloc

import numpy as np
import pytest

from depthguard.data.finding import open_stack
from depthguard.data.numpy_files import read_arrays
from depthguard.errors import DepthguardError

X = np.random.default_rng(0).integers(0, 256, (7, 5, 6, 3), np.uint8)
SAVERS = {
    "a.npy": np.save,
    "a.npz": lambda path, x: np.savez(path, y=np.arange(len(x)), x=x),
    "packed.npz": lambda path, x: np.savez_compressed(path, x=x),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("x", [X, np.asfortranarray(X), (X / 255).astype(">f4")])
def test_chunks_are_what_numpy_saved(tmp_path, name, x):
    SAVERS[name](tmp_path / name, x)
    chunks = list(open_stack(tmp_path / name).chunks(3))
    assert [len(chunk) for chunk in chunks] == [3, 3, 1]
    assert np.array_equal(np.concatenate(chunks), x)
    assert np.array_equal(read_arrays(tmp_path / name)["x"], x)


@pytest.mark.parametrize("name", SAVERS)
def test_a_big_file_is_never_held_whole(tmp_path, name):
    x = np.zeros((10_000, 32, 32, 3), np.uint8)
    SAVERS[name](tmp_path / name, x)
    tracemalloc.start()
    count = sum(1 for _ in open_stack(tmp_path / name).rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(x)
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("read", [open_stack, read_arrays])
@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("length", [0, 1, 20, 400])
def test_a_cut_file_is_refused_at_once(tmp_path, read, name, length):
    path = tmp_path / name
    SAVERS[name](path, X)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DepthguardError, match="as a NumPy file"):
        read(path)


@pytest.mark.parametrize("read", [open_stack, read_arrays])
def test_other_contents(tmp_path, read):
    np.savez(tmp_path / "keys.npz", images=X)
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    with pytest.raises(DepthguardError, match=r"no array 'x' \(it holds: images\)"):
        read(tmp_path / "keys.npz")
    with pytest.raises(DepthguardError, match="Python objects"):
        read(tmp_path / "objects.npy")
