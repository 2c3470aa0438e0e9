import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import depthguard as dg
from benchmarks.__main__ import main
from benchmarks.tools import train


@pytest.fixture
def run(digits, tmp_path):
    data = tmp_path / "train.npz"
    np.savez(data, x=digits[0][:1000], y=digits[1][:1000])

    def run(name, epochs, *options):
        out = tmp_path / name
        with torch.random.fork_rng():
            main(["train", "lenet5", f"--data={data}", f"--out={out}", f"--epochs={epochs}", *options])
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


def test_adversarial_fine_tuning_makes_a_copy_more_robust(run, lenet, lenet_weights, digits):
    def robust_accuracy(classifier):
        x, y = digits[0][1000:1200], digits[1][1000:1200]
        attacked = dg.attack(classifier, (x, y), "pgd:eps=32/255,steps=10")
        labels = classifier(torch.from_numpy(attacked.x).permute(0, 3, 1, 2) / 255).argmax(1)
        return (labels.numpy() == y).mean()

    out = run("robust.safetensors", 3, f"--weights={lenet_weights}", "--adversarial=32")
    assert robust_accuracy(dg.load_classifier("zoo:lenet5", out)) > robust_accuracy(lenet) + 0.1


def test_the_training_attack_keeps_its_budget_and_spares_the_clean_share(lenet, digits):
    x = torch.from_numpy(digits[0][:8]).permute(0, 3, 1, 2) / 255
    recipe = train.Recipe(1, 0.1, eps=0.1, clean_share=0.25)
    made = train.perturbed(lenet.model, x, torch.from_numpy(digits[1][:8]), recipe)

    assert (made - x).abs().amax((1, 2, 3)).tolist() == pytest.approx([0, 0] + [0.1] * 6)
    assert made.min() >= 0 and made.max() <= 1


def test_fine_tuning_normalises_as_the_classifier_does(lenet, digits):
    x = torch.from_numpy(digits[0][:8]).permute(0, 3, 1, 2) / 255
    expected = dg.Classifier(lenet.model, mean=0.2, std=0.4)(x)

    torch.testing.assert_close(train.Normalised(lenet.model, [0.2], [0.4])(x), expected)


def test_a_hub_model_gets_a_new_head_and_loads_from_its_folder(digits, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=3)
    x, y = digits[0][:600].repeat(3, 3), digits[1][:600]
    np.savez(tmp_path / "train.npz", x=x, y=y)

    options = [f"--{name}={tmp_path / 'train.npz'}" for name in ("data", "test")] + [
        "--mean=0.1",
        "--std=0.3",
    ]
    with torch.random.fork_rng():
        transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "base")
        main(["train", f"hf:{tmp_path / 'base'}", *options, f"--out={tmp_path / 'tuned'}"])

    logits = dg.load_classifier(f"hf:{tmp_path / 'tuned'}")(torch.from_numpy(x).permute(0, 3, 1, 2) / 255)
    assert logits.shape == (600, 10)
    assert f"600 test images: {(logits.argmax(1).numpy() == y).mean():.2%}" in capsys.readouterr().out
