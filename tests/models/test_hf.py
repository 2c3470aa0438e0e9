"""hf: sources, against the transformers library's own pipeline."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import depthguard as dg
from depthguard.data.loading import open_images
from depthguard.models import layers

transformers = pytest.importorskip("transformers")

RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"


@pytest.fixture(scope="module", params=[RESNET, VIT])
def real(request, hub_folder):
    hub_folder(request.param)
    return request.param, dg.load_classifier(f"hf:{request.param}")


def test_pixels_logits_and_names_match_the_library(real, sample_photos):
    name, classifier = real
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    theirs = processor([Image.open(path) for path in sample_photos], return_tensors="pt")["pixel_values"]
    mean, std = (torch.tensor(v)[:, None, None] for v in (processor.image_mean, processor.image_std))
    ours = torch.cat([open_images(path, classifier).load() for path in sample_photos])

    assert classifier.preprocessing.mean == tuple(processor.image_mean)
    assert classifier.preprocessing.std == tuple(processor.image_std)
    assert (ours - (theirs * std + mean)).abs().max() < 0.01 / 255
    with torch.no_grad():
        expected, logits = model(theirs).logits, classifier(ours)
    assert (logits - expected).abs().max() < 1e-3
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()
    assert classifier.classes == tuple(model.config.id2label[index] for index in range(1000))


def test_the_chosen_layers_span_the_model(real):
    name, classifier = real
    found = classifier.profile((3, 224, 224)).layers
    blocks, last = layers.blocks(found), layers.last_layers(found)
    assert len(blocks) == 8 and len(last) == 11 and last[-1].shape == (1000,)
    if name == RESNET:
        assert {x.shape[0] for x in blocks} == {64, 256, 512, 1024, 2048}
        assert {x.kind for x in blocks[1:-1]} == {"ResNetBottleNeckLayer"}
    else:
        assert {x.shape for x in blocks} == {(197, 768)}
        assert {x.kind for x in blocks[1:-1]} == {"ViTLayer"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny ViT, saved in half precision as a user's fine-tuned model might be."""
    path = tmp_path_factory.mktemp("hf") / "my model"
    sizes = {"image_size": 16, "patch_size": 8, "hidden_size": 8, "intermediate_size": 8}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, id2label={0: "cat", 1: "dog", 2: "émeu"}
    )
    config.initializer_range = 0.3  # the default leaves the model almost blind to its input
    transformers.ViTForImageClassification(config).half().save_pretrained(path)
    settings = {"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.4, 0.5, 0.6]}
    (path / "preprocessor_config.json").write_text(json.dumps(settings))
    return path


def test_a_guard_finds_its_local_model_from_another_folder(folder, tmp_path, monkeypatch, capfd):
    images = np.random.default_rng(0).integers(256, size=(60, 20, 20, 3), dtype=np.uint8)
    monkeypatch.chdir(folder.parent)
    capfd.readouterr()
    guard = dg.Guard(dg.load_classifier("hf:my model"), "attackdist:steps=2").fit(images)
    guard.save(tmp_path / "guard")
    monkeypatch.chdir(tmp_path)
    loaded = dg.Guard.load("guard")
    assert loaded.classifier.classes == ("cat", "dog", "émeu")
    assert loaded.classifier.preprocessing.mean == (0.4, 0.5, 0.6)
    assert np.array_equal(loaded.check(images).score, guard.check(images).score)
    assert capfd.readouterr() == ("", "")


def test_the_users_options_override_the_config(folder):
    preprocessing = dg.load_classifier(f"hf:{folder}", mean=0.1, std=0.2).preprocessing
    assert (preprocessing.mean, preprocessing.std, preprocessing.size) == ((0.1,), (0.2,), (16, 16))


def test_code_in_a_model_folder_is_not_run(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "custom")
    (copy / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    own = {"AutoConfig": "own.Config", "AutoModelForImageClassification": "own.Model"}
    (copy / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": own}))
    with pytest.raises(dg.DepthguardError, match="no code of its own"):
        dg.load_classifier(f"hf:{copy}")
    assert not (tmp_path / "ran").exists()


def test_a_backbone_is_not_given_a_random_head(folder, tmp_path):
    transformers.AutoModelForImageClassification.from_pretrained(folder).vit.save_pretrained(tmp_path)
    shutil.copy(folder / "preprocessor_config.json", tmp_path)
    backbone = dg.load_classifier(f"hf:{tmp_path}")
    x = torch.rand(40, *backbone.preprocessing.shape)

    with pytest.raises(dg.DepthguardError, match="no trained classification head"):
        dg.Guard(backbone, "softmax").fit(x)

    tokens = transformers.AutoModel.from_pretrained(tmp_path).float()(backbone.inputs(x)).last_hidden_state
    assert torch.allclose(backbone(x), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-4)


def test_an_incomplete_or_missing_folder_is_named(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("preprocessor*"))
    with pytest.raises(dg.DepthguardError, match="saved model and processor"):
        dg.load_classifier(f"hf:{copy}")
    with pytest.raises(dg.DepthguardError, match="no model folder"):
        dg.load_classifier(f"hf:{tmp_path / 'gone'}")


def edited(folder, copy, name="config.json", **changes):
    shutil.copytree(folder, copy)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | changes))
    return f"hf:{copy}"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"problem_type": "multi_label_classification"}, "is multi-label"),
        ({"problem_type": "regression"}, "is a regression model"),
        ({"model_type": "timm_wrapper"}, "name it as timm:"),
        ({"pretrained_cfg": {}}, "name it as timm:"),
        ({"model_type": "bert"}, "give an image classifier"),
        ({"name": "preprocessor_config.json", "image_mean": [0.5, 0.5]}, "cannot use the ViTImage"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(changes, cause, folder, tmp_path):
    with pytest.raises(dg.DepthguardError, match=cause):
        dg.load_classifier(edited(folder, tmp_path / "copy", **changes))


def test_a_model_trained_on_soft_labels_can_be_declared_single_label(folder, tmp_path):
    source = edited(folder, tmp_path / "copy", problem_type="multi_label_classification")
    images = np.random.default_rng(0).integers(256, size=(60, 16, 16, 3), dtype=np.uint8)
    dg.Guard(dg.load_classifier(source, probabilities=False), "softmax").fit(images).save(tmp_path / "guard")

    assert dg.Guard.load(tmp_path / "guard").classifier.classes == ("cat", "dog", "émeu")


def model_with(processor, copy):
    """A small convolutional model, which takes any size, saved with this processor."""
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(copy)
    processor.save_pretrained(copy)
    return f"hf:{copy}"


def processor_of(family, **settings):
    kind = f"{family}ImageProcessor"
    return (getattr(transformers, kind + "Pil", None) or getattr(transformers, kind))(**settings)


def library_logits(source, picture, **settings):
    processor = transformers.AutoImageProcessor.from_pretrained(source[3:], **settings)
    model = transformers.AutoModelForImageClassification.from_pretrained(source[3:]).eval()
    with torch.no_grad():
        return model(processor(picture, return_tensors="pt")["pixel_values"].float()).logits.numpy()


def square(side):
    return {"height": side, "width": side}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}}),
        ("ViT", {"size": square(32), "do_normalize": False, "do_rescale": False}),
        ("DeiT", {"size": square(40), "crop_size": square(32)}),  # stretches, and then crops
        ("DeiT", {"size": square(24), "crop_size": square(32)}),  # pads
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": square(32)}),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": square(32)}),  # BGR
        ("EfficientNet", {"size": square(32), "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": square(32)}),
        ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": square(32)}),
    ],
)
def test_a_saved_guard_gives_each_file_the_librarys_pixels(family, settings, sample_photos, tmp_path):
    source = model_with(processor_of(family, **settings), tmp_path / "model")
    classifier = dg.load_classifier(source)
    height, width = classifier.preprocessing.size

    finals = np.random.default_rng(0).integers(256, size=(60, height, width, 3), dtype=np.uint8)
    dg.Guard(classifier, "softmax").fit(finals).save(tmp_path / "guard")
    guard = dg.Guard.load(tmp_path / "guard")

    photo = Image.open(sample_photos[0])
    processor = transformers.AutoImageProcessor.from_pretrained(source[3:])
    for picture in (photo, photo.resize((45, 131)), photo.resize((width, height))):
        theirs = torch.as_tensor(np.asarray(processor(picture)["pixel_values"])).float()
        theirs = theirs.flip(1) if family == "MobileViT" else theirs
        level = 1 / 255 / min(classifier.preprocessing.std)

        ours = guard.classifier.inputs(open_images(picture, guard.classifier).load())
        assert (ours - theirs).abs().max() < 0.01 * level
        assert np.allclose(guard.check(picture).logits, library_logits(source, picture), rtol=1e-3, atol=1e-4)

    assert torch.equal(
        open_images(finals, guard.classifier).load() * 255, torch.tensor(finals).permute(0, 3, 1, 2)
    )


def test_a_processor_that_keeps_the_aspect_ratio(sample_photos, tmp_path):
    processor = processor_of("Bit", size={"shortest_edge": 32}, do_center_crop=False)
    source = model_with(processor, tmp_path / "model")
    photo = Image.open(sample_photos[0])
    pictures = [photo.crop((left, 0, left + 300, 200)) for left in range(0, 240, 4)]

    guard = dg.Guard(dg.load_classifier(source), "softmax").fit(pictures)

    larger = photo.resize((600, 400))
    assert np.allclose(guard.check(larger).logits, library_logits(source, larger), atol=1e-4)
    with pytest.raises(dg.DepthguardError, match="48×32 pixels and the model takes 32×48"):
        guard.check(photo.resize((400, 600)))


def test_options_edit_the_librarys_settings(sample_photos, tmp_path):
    source = model_with(processor_of("DeiT", size=square(40), crop_size=square(32)), tmp_path / "model")
    photo = Image.open(sample_photos[0])

    def logits(**options):
        classifier = dg.load_classifier(source, **options)
        return classifier(open_images(photo, classifier).load()).numpy()

    assert np.allclose(
        logits(size=64), library_logits(source, photo, size=square(80), crop_size=square(64)), atol=1e-4
    )
    assert np.allclose(logits(interpolation="nearest"), library_logits(source, photo, resample=0), atol=1e-4)
    assert np.allclose(logits(resize="stretch"), library_logits(source, photo, size=square(32)), atol=1e-4)


def test_a_function_that_normalises_unlike_the_config_must_be_confirmed(folder):
    def halved(picture):
        return (np.asarray(picture.resize((16, 16))) / 255 - 0.5) / 0.25

    with pytest.raises(dg.DepthguardError, match="give those as --mean and --std"):
        dg.load_classifier(f"hf:{folder}", preprocess=halved)

    assert dg.load_classifier(f"hf:{folder}", preprocess=halved, mean=0.5, std=0.25).preprocessing.std == (
        0.25,
    )


@pytest.mark.parametrize("n_classes", [2, 7])
@pytest.mark.parametrize("has_config", [False, True])
def test_a_peft_adapter_with_a_new_head(n_classes, has_config, tmp_path):
    peft = pytest.importorskip("peft")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, id2label=dict(enumerate("abcdefg")), **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "base")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "base/preprocessor_config.json").write_text(json.dumps(settings))

    names = tuple("tuvwxyz"[:n_classes])
    base = transformers.AutoModelForImageClassification.from_pretrained(
        tmp_path / "base", id2label=dict(enumerate(names)), num_labels=n_classes, ignore_mismatched_sizes=True
    )
    torch.nn.init.normal_(base.classifier.weight)
    lora = peft.LoraConfig(
        target_modules="all-linear", modules_to_save=["classifier"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(base, lora).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    if has_config:
        base.config.save_pretrained(tmp_path / "adapter")

    classifier = dg.load_classifier(f"hf:{tmp_path / 'adapter'}")
    x = torch.rand(60, 3, 16, 16)
    assert torch.allclose(classifier(x), tuned(2 * x - 1).logits, atol=1e-3)
    assert classifier.classes == (names if has_config else None)

    dg.Guard(classifier, "softmax").fit(x).save(tmp_path / "guard")
    dg.Guard.load(tmp_path / "guard")


TINY = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_processor(folder):
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("fault", [None, "no head", "another key"])
def test_a_peft_adapter_without_a_head_is_applied_whole_or_refused(fault, tmp_path):
    peft = pytest.importorskip("peft")
    kind = transformers.ViTModel if fault == "no head" else transformers.ViTForImageClassification
    kind(transformers.ViTConfig(image_size=16, patch_size=8, **TINY)).save_pretrained(tmp_path / "base")
    save_processor(tmp_path / "base")

    base = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    layers = [name for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)][:2]
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=layers, init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path / "adapter")

    if fault == "another key":
        file = tmp_path / "adapter/adapter_model.safetensors"
        save_file(
            {key.replace(layers[0], "gone"): value.clone() for key, value in load_file(file).items()}, file
        )
    if fault:
        with pytest.raises(dg.DepthguardError, match=r"no trained weights|do not match"):
            dg.load_classifier(f"hf:{tmp_path / 'adapter'}")
    else:
        x = torch.rand(4, 3, 16, 16)
        assert torch.allclose(
            dg.load_classifier(f"hf:{tmp_path / 'adapter'}")(x), tuned(2 * x - 1).logits, atol=1e-4
        )


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ("DINOv3ViTModel", "DINOv3ViTConfig"),
        ("ViTMAEForPreTraining", "ViTMAEConfig"),
        ("CLIPVisionModel", "CLIPVisionConfig"),
        ("SiglipVisionModel", "SiglipVisionConfig"),
    ],
)
def test_a_backbone_that_has_no_classifier_gives_its_own_features(model, config, tmp_path):
    if not hasattr(transformers, model):
        pytest.skip("needs a later transformers")

    extra = (
        {"mask_ratio": 0.0, "decoder_hidden_size": 16, "decoder_num_hidden_layers": 1}
        if "MAE" in model
        else {}
    )
    network = getattr(transformers, model)(
        getattr(transformers, config)(image_size=16, patch_size=8, **TINY, **extra)
    )
    network.eval().save_pretrained(tmp_path)
    save_processor(tmp_path)

    x = torch.rand(120, 3, 16, 16)
    tokens = (network.vit if extra else network)(2 * x - 1).last_hidden_state
    classifier = dg.Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 2)))
    guard = dg.Guard(classifier, "fusion-clean:signals=witness,effort=quick", witness=f"hf:{tmp_path}").fit(x)

    assert torch.allclose(guard.witness(x), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1), atol=1e-4)
    assert guard.describe()["details"]["witness fine-tuned"]
