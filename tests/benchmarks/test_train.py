import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import depthguard as dg
from benchmarks import train


@pytest.fixture
def run(digits, tmp_path):
    np.savez(tmp_path / "train.npz", x=digits[0][:1000], y=digits[1][:1000])

    def run(name, epochs):
        out = tmp_path / name
        with torch.random.fork_rng():
            train.main(["lenet5", f"--data={tmp_path / 'train.npz'}", f"--out={out}", f"--epochs={epochs}"])
        return out

    return run


def test_the_weights_load_from_the_zoo_and_have_learnt(run, digits):
    classifier = dg.load_classifier("zoo:lenet5", run("lenet5.safetensors", 5))
    labels = classifier(torch.from_numpy(digits[0][1000:]).permute(0, 3, 1, 2) / 255).argmax(1)
    assert (labels.numpy() == digits[1][1000:]).mean() > 0.3  # three times chance, in 40 steps


def test_a_killed_run_resumes_to_the_same_weights(run, monkeypatch, capsys):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    whole = load_file(run("whole.safetensors", 2))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "print", interrupt, raising=False)
        run("resumed.safetensors", 2)
    capsys.readouterr()
    torch.testing.assert_close(load_file(run("resumed.safetensors", 2)), whole)
    assert "epoch 1 " not in capsys.readouterr().out


def test_augmentation_takes_windows_of_the_padded_image():
    x = torch.arange(1.0, 49).view(1, 3, 4, 4)
    padded = [torch.nn.functional.pad(image, [1] * 4)[0] for image in (x, x.flip(3))]
    windows = {
        str(p[:, top : top + 4, left : left + 4]) for p in padded for top in range(3) for left in range(3)
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = train.augmented(x.expand(150, -1, -1, -1), train.Recipe(1, 0.1, shift=1, flip=True))
    assert set(map(str, made)) == windows
