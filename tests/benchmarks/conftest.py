import numpy as np
import pytest
from safetensors.torch import save_file

from benchmarks.__main__ import main
from benchmarks.common import data


@pytest.fixture(scope="session")
def folder(lenet, all_digits, tmp_path_factory):
    """The holdout starts with digits that `lenet` was not trained on, and the test rows are all such."""
    x, y = all_digits
    order = np.r_[3000:4000, 0:3000, 4000:5000]

    folder = tmp_path_factory.mktemp("data")
    (folder / "mnist").mkdir()
    np.savez(folder / "mnist/test.npz", x=x[order], y=y[order])
    np.savez(folder / "mnist/train.npz", x=x[:500], y=y[:500])
    weights = {key: value.contiguous() for key, value in lenet.model.state_dict().items()}
    save_file(weights, folder / "mnist/lenet5.safetensors")

    return folder


@pytest.fixture
def run(folder, monkeypatch, tmp_path, capsys):
    """Gives what a command prints, and how many cases it had to measure."""
    monkeypatch.setattr(data, "DATA", folder)

    def run(*arguments):
        main([*arguments, f"--out={tmp_path}"])
        printed, log = capsys.readouterr()
        return printed, log.count("CPU s")

    return run


@pytest.fixture
def cells():
    def cells(printed, label):
        """Of the first table row that starts with the label."""
        line = next(line for line in printed.splitlines() if line.startswith(f"| {label} |"))
        return line.strip("| ").split(" | ")[1:]

    return cells
