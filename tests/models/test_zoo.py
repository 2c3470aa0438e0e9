import numpy as np
import pytest
import torch

import depthguard as dg
from depthguard.models.zoo import ZOO

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CIFAR100 = {"mean": (0.507, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2761)}


@pytest.mark.parametrize(
    ("data", "name", "normalisation", "stated"),
    [
        ("cifar10", "resnet20", IMAGENET, 0.9173),
        ("cifar10", "resnet56", IMAGENET, 0.9339),
        ("cifar100", "resnet56", CIFAR100, 0.7253),
    ],
)
def test_checkpoints_reach_their_stated_accuracy(data_folder, data, name, normalisation, stated):
    classifier = dg.load_classifier(
        f"zoo:{name}", data_folder / data / f"{name}.safetensors", **normalisation
    )
    with np.load(data_folder / data / "test.npz") as file:
        x, y = torch.from_numpy(file["x"][:200]).permute(0, 3, 1, 2) / 255, file["y"][:200]
    accuracy = (torch.cat([classifier(part) for part in x.split(50)]).argmax(1).numpy() == y).mean()
    assert abs(accuracy - stated) < 3 * np.sqrt(stated * (1 - stated) / len(y))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("lenet5", 156 + 2416 + 401 * 128 + 129 * 80 + 81 * 10),
        ("convnet", 28 * 64 + 577 * 64 + 577 * 128 + 1153 * 128 + 3201 * 128 + 129 * 128 + 129 * 10),
        ("resnet18", 11_173_962),
        ("resnet20", 269_722),
        ("resnet110", 1_727_962),
    ],
)
def test_networks_have_their_known_sizes(name, parameters):
    model = ZOO[name].build({})
    assert sum(p.numel() for p in model.parameters()) == parameters
    assert model(torch.zeros(2, *ZOO[name].shape)).shape == (2, 10)


@pytest.mark.parametrize("name", ["convnet", "resnet18", "resnet110"])
def test_a_checkpoint_settles_the_class_count(name, tmp_path):
    model = ZOO[name].build({"linear.bias": torch.empty(7)}).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    x = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    logits = dg.load_classifier(f"zoo:{name}", tmp_path / "weights.pt", mean=0, std=1)(x)
    torch.testing.assert_close(logits, model(x), atol=1e-4, rtol=1e-4)
    assert logits.shape == (2, 7)
