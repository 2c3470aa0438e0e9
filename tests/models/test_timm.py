"""timm: sources, against timm's own pipeline. `make test-timm` runs these in an environment that has it."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import depthguard as dg
from depthguard.data.loading import open_images
from depthguard.models import layers

timm = pytest.importorskip("timm", reason="needs timm: run `make test-timm`")
transforms = pytest.importorskip("torchvision.transforms")

NAME = "resnet18.a1_in1k"


@pytest.fixture(scope="module")
def folder(hub_folder):
    return hub_folder(f"timm/{NAME}")


@pytest.fixture(scope="module")
def resnet18(folder):
    return dg.load_classifier(f"timm:{NAME}")


def test_pixels_logits_and_names_match_the_library(resnet18, sample_photos):
    model = timm.create_model(NAME, pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model)
    theirs = torch.stack([timm.data.create_transform(**config)(Image.open(path)) for path in sample_photos])
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    ours = torch.cat([open_images(path, resnet18).load() for path in sample_photos])
    assert (ours - (theirs * std + mean)).abs().max() < 0.01 / 255
    with torch.no_grad():
        expected, logits = model(theirs), resnet18(ours)
    assert (logits - expected).abs().mean() < 0.05 * expected.std()
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()
    assert (resnet18.classes[0], resnet18.classes[985]) == ("tench, Tinca tinca", "daisy")


def test_a_repository_and_a_folder_give_the_same_model(resnet18, folder):
    x = torch.rand(1, 3, 224, 224)
    for source in (f"timm:timm/{NAME}", f"timm:{folder}"):
        other = dg.load_classifier(source)
        assert (other.preprocessing, other.classes) == (resnet18.preprocessing, resnet18.classes)
        assert torch.equal(other(x), resnet18(x))


def test_a_folder_brings_its_own_names_and_preprocessing(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2)
    settings = {"input_size": [3, 40, 40], "mean": [0.1] * 3, "crop_pct": 1.0, "crop_mode": "squash"}
    config = {"architecture": "test_resnet", "num_classes": 2, "label_names": {"1": "dog", "0": "cat"}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    classifier = dg.load_classifier(f"timm:{tmp_path}")
    found = classifier.preprocessing
    assert classifier.classes == ("cat", "dog")
    assert (found.shape, found.mean) == ((3, 40, 40), (0.1, 0.1, 0.1))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_a_saved_guard_gives_each_file_the_librarys_pixels(crop_mode, sample_photos, tmp_path):
    settings = {"input_size": [3, 40, 40], "crop_pct": 0.8, "crop_mode": crop_mode}
    config = {"architecture": "test_resnet", "num_classes": 2, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "model.safetensors")

    finals = np.random.default_rng(0).integers(256, size=(60, 40, 40, 3), dtype=np.uint8)
    dg.Guard(dg.load_classifier(f"timm:{tmp_path}"), "softmax").fit(finals).save(tmp_path / "guard")
    classifier = dg.Guard.load(tmp_path / "guard").classifier

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier.model))
    photo = Image.open(sample_photos[0])
    for picture in (photo, photo.resize((45, 131)), photo.resize((40, 40))):
        ours = classifier.inputs(open_images(picture, classifier).load())
        assert torch.allclose(ours[0], transform(picture), atol=1e-4)


@pytest.mark.parametrize("size", [(224, 299), (301, 224), (37, 40), (1001, 333)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_the_built_in_crop_is_torchvisions(size, interpolation, sample_photos):
    picture = Image.open(sample_photos[0]).resize(size)
    resize = transforms.Resize(64, transforms.InterpolationMode(interpolation))
    theirs = transforms.Compose([resize, transforms.CenterCrop(64), transforms.ToTensor()])

    classifier = dg.Classifier(torch.nn.Flatten(), size=64, resize="crop", interpolation=interpolation)
    assert torch.equal(classifier.preprocessing.fit_picture(picture), theirs(picture))


def test_a_torchvision_pipeline_that_normalises(sample_photos):
    steps = [transforms.ToTensor(), transforms.Resize((40, 40)), transforms.Normalize(0.4, (0.2, 0.3, 0.25))]
    classifier = dg.Classifier(timm.create_model("test_resnet"), preprocess=transforms.Compose(steps))

    ours = classifier.inputs(open_images(sample_photos[0], classifier).load())
    assert torch.allclose(ours[0], transforms.Compose(steps)(Image.open(sample_photos[0])), atol=1e-4)

    with pytest.raises(dg.DepthguardError, match="random augmentation"):
        dg.Classifier(classifier.model, preprocess=transforms.RandomHorizontalFlip())


def test_fine_tuned_weights_bring_their_own_head(tmp_path):
    model = timm.create_model("test_resnet", num_classes=7).eval()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "best.pth")
    classifier = dg.load_classifier("timm:test_resnet", tmp_path / "best.pth", mean=0, std=1, size=32)
    x = torch.rand(2, 3, 32, 32)
    assert classifier.classes is None
    assert torch.allclose(classifier(x), model(x), atol=1e-5)


def test_an_unknown_name_is_refused():
    with pytest.raises(dg.DepthguardError, match="cannot load timm:resnet19"):
        dg.load_classifier("timm:resnet19")


def test_the_chosen_layers_span_the_model(resnet18):
    found = resnet18.profile((3, 224, 224)).layers
    assert {x.shape[0] for x in layers.blocks(found)} == {64, 128, 256, 512}
    assert [x.name for x in layers.last_layers(found)[-3:]] == ["layer4", "global_pool", "fc"]


def test_channels_are_found_in_a_channels_last_grid():
    model = timm.create_model("swin_tiny_patch4_window7_224", embed_dim=12, depths=(2, 2), num_heads=(1, 2))
    blocks = layers.blocks(dg.Classifier(model).profile((3, 224, 224)).layers)
    assert {layers.channels_first(torch.empty(1, *x.shape)).shape[1] for x in blocks} <= {12, 24, 48, 96}


def test_a_guard_needs_no_flags_to_scan(folder, sample_photos, cli, tmp_path):
    photo = np.asarray(Image.open(sample_photos[0]))
    np.save(tmp_path / "crops.npy", np.stack([photo[i : i + 256, i : i + 256] for i in range(0, 160, 4)]))
    guard, rows = tmp_path / "guard.safetensors", tmp_path / "rows.csv"
    fit = ("fit", "--model", f"timm:{NAME}", "--data", tmp_path / "crops.npy", "--detector", "softmax")
    assert cli(*fit, "--out", guard)[0] == 0
    assert cli("scan", guard, sample_photos[2], "--names", "--out", rows)[0] == 0
    (row,) = csv.DictReader(rows.read_text("utf-8-sig").splitlines())
    # timm's own pipeline takes this dahlia for the same thing.
    assert (row["label"], row["class_name"]) == ("108", "sea anemone, anemone")


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s"])
def test_a_checkpoint_with_two_new_heads(name, tmp_path):
    tuned = timm.create_model(name, num_classes=3).eval()
    torch.save({f"model.{key}": value for key, value in tuned.state_dict().items()}, tmp_path / "tuned.pt")

    classifier = dg.load_classifier(f"timm:{name}", tmp_path / "tuned.pt")
    x = torch.rand(2, 3, 224, 224)
    assert torch.allclose(classifier(x), tuned(classifier.preprocessing.normalise(x)), atol=1e-4)


@pytest.mark.parametrize("architecture", ["resnet10t", "vit_tiny_patch16_224"])
def test_a_model_without_a_head_is_a_backbone(architecture, tmp_path):
    model = timm.create_model(architecture, num_classes=0).eval()
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    backbone = dg.load_classifier(f"timm:{tmp_path}")
    x = torch.rand(2, 3, 224, 224)

    assert torch.allclose(backbone(x), model(backbone.inputs(x)), atol=1e-4)
    assert backbone(x[..., :112, :112]).shape == (2, model.num_features)
    with pytest.raises(dg.DepthguardError, match="no trained classification head"):
        dg.Guard(backbone, "softmax").fit(x)
