"""Train a network of the zoo, or fine-tune one, for `--model zoo:NAME --weights FILE`.

    python -m benchmarks train lenet5 --data train.npz --test test.npz --out runs/mnist/lenet5.safetensors

With hf:NAME, it fine-tunes that model with a new head, and --out is a folder for `--model hf:FOLDER`.
Use the result with the --mean and --std that it was trained with. A killed run resumes at its last epoch.
"""

import argparse
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

import depthguard as dg
from benchmarks import common
from benchmarks.common.options import count
from depthguard.atomic import replacing
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, predictions
from depthguard.models.classifier import for_shape
from depthguard.models.fingerprint import fingerprint
from depthguard.models.zoo import ZOO
from depthguard.numerics.noise import derive_key

BATCH_SIZE = 128
MOMENTUM = 0.9
MOST_CLASSES = 1000
FINE_TUNING_RATE = 0.01
HUB = "hf:"
ATTACKED_IMAGES = 200  # for the robust accuracy


@dataclass(frozen=True)
class Recipe:
    epochs: int
    rate: float
    weight_decay: float = 0.0
    shift: int = 0  # pixels of random translation
    flip: bool = False
    eps: float = 0.0  # the L∞ budget of adversarial training
    clean_share: float = 0.0  # of each batch, which adversarial training leaves as it is


# AttackDist's Appendix A gives the rate and momentum. HAMPER's §4.1 also gives the weight decay, and the
# epochs of ResNet-18. Neither gives the batch size, the schedule (a cosine here) or the augmentation.
_RESNET = Recipe(100, 0.1, 1e-5, shift=4, flip=True)
RECIPES = dict.fromkeys(ZOO, _RESNET) | {
    "lenet5": Recipe(12, 0.01),
    "convnet": Recipe(100, 0.01, shift=4, flip=True),
    "resnet110": replace(_RESNET, epochs=164),
}
PRETRAINED = Recipe(1, 0.02, 1e-4, flip=True)


class Normalised(nn.Module):
    """A network that takes pixels in [0, 1]."""

    def __init__(self, network: nn.Module, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        output = self.network(((x - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

        return getattr(output, "logits", output)


def build(name: str, n_classes: int) -> nn.Module:
    """A network of the zoo with He et al.'s initial weights, or one of the hub with a new head."""
    if name.startswith(HUB):
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained(
            name.removeprefix(HUB), num_labels=n_classes, ignore_mismatched_sizes=True
        )

    network = ZOO[name].build({"linear.bias": torch.empty(n_classes)})

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    return network


def augmented(x: Tensor, recipe: Recipe) -> Tensor:
    n_images, _, height, width = x.shape

    if recipe.flip:
        x = torch.where(torch.rand(n_images, 1, 1, 1, device=x.device) < 0.5, x.flip(3), x)

    if recipe.shift:
        windows = F.pad(x, [recipe.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * recipe.shift + 1, (2, n_images), device=x.device)
        x = windows[torch.arange(n_images, device=x.device), :, top, left]

    return x


def perturbed(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe) -> Tensor:
    """One signed gradient step of 1.25 ε, from a random start in the budget (Wong et al. 2020)."""
    kept = round(recipe.clean_share * len(x))
    clean = x[kept:]
    if not recipe.eps or not len(clean):
        return x

    start = (clean + recipe.eps * (2 * torch.rand_like(clean) - 1)).clamp(0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(start), y[kept:]), start)

    stepped = start.detach() + 1.25 * recipe.eps * gradient.sign()
    attacked = stepped.clamp(clean - recipe.eps, clean + recipe.eps).clamp(0, 1)

    return torch.cat([x[:kept], attacked])


def learning_rate(recipe: Recipe, epoch: int, step: int, steps: int) -> float:
    """A cosine, after half an epoch of warm-up, without which ResNet-110 stalls (He et al. 2016, §4.2)."""
    warm_up = min(2 * (epoch + (step + 1) / steps), 1)
    progress = (epoch + step / steps) / recipe.epochs

    return recipe.rate * warm_up * (1 + math.cos(math.pi * progress)) / 2


def train(model: nn.Module, x: Tensor, y: Tensor, recipe: Recipe, seed: int, checkpoint: Path) -> None:
    optimiser = torch.optim.SGD(model.parameters(), recipe.rate, MOMENTUM, weight_decay=recipe.weight_decay)
    run = derive_key(recipe, seed, fingerprint(model), x.shape, y.tolist())

    done = 0
    state = torch.load(checkpoint, x.device, weights_only=True) if checkpoint.exists() else None
    if state and state["run"] == run:
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        done = state["epochs"]

    model.train()
    for epoch in range(done, recipe.epochs):
        torch.manual_seed(derive_key(seed, epoch))
        batches = torch.randperm(len(x), device=x.device).split(BATCH_SIZE)
        total = x.new_zeros(())

        for step, rows in enumerate(batches):
            optimiser.param_groups[0]["lr"] = learning_rate(recipe, epoch, step, len(batches))
            images = perturbed(model, augmented(x[rows], recipe), y[rows], recipe)
            loss = F.cross_entropy(model(images), y[rows])

            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach()

        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        with replacing(checkpoint) as file:
            torch.save(state | {"run": run, "epochs": epoch + 1}, file)
        print(f"epoch {epoch + 1} of {recipe.epochs}: loss {float(total) / len(batches):.4f}", flush=True)


def labelled(path: Path, name: str) -> ImageSet:
    """At the size of a network of the zoo. One of the hub takes the images at their own."""
    if name in ZOO:
        shape = ZOO[name].shape
        reader = for_shape(dg.Classifier(build(name, MOST_CLASSES), size=shape[1:], resize="crop"), shape)
    else:
        reader = dg.Classifier(Normalised(build(name, MOST_CLASSES), [0.0], [1.0]))

    images = open_images(path, reader)
    if images.labels is None:
        raise dg.DepthguardError(f"{path} has no labels: give labelled images")

    return images


def print_accuracy(model: nn.Module, test: ImageSet, eps: float) -> None:
    classifier = dg.Classifier(model)
    right = predictions(test, classifier) == test.y
    print(f"accuracy on {len(test):,} test images: {right.float().mean():.2%}")

    if eps:
        some = test[:ATTACKED_IMAGES]
        attacked = dg.attack(classifier, some, f"pgd:eps={eps},steps=10", rounded=False)
        robust = right[: len(some)].numpy() & ~attacked.success
        print(f"accuracy on {len(some)} of them after 10 steps of PGD: {robust.mean():.1%}")


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("network", help=f"hf:NAME, or one of {', '.join(ZOO)}")
    parser.add_argument("--data", type=Path, required=True, help="labelled images to train on")
    parser.add_argument("--test", type=Path, help="labelled images; the first 4,000 measure the accuracy")
    parser.add_argument(
        "--out", type=Path, required=True, help="a .safetensors file, or a folder for hf:NAME"
    )
    parser.add_argument("--weights", type=Path, help="fine-tune a copy of these")
    parser.add_argument("--mean", type=float, nargs="+", default=[0.0], help="one, or one for each channel")
    parser.add_argument("--std", type=float, nargs="+", default=[1.0], help="likewise")
    parser.add_argument(
        "--adversarial", type=float, default=0, metavar="LEVELS", help="train at L∞ LEVELS/255"
    )
    parser.add_argument("--clean-share", type=float, default=0, help="of each batch, to leave unattacked")
    parser.add_argument("--epochs", type=count, help="instead of the recipe's")
    parser.add_argument(
        "--rate", type=float, help=f"instead of the recipe's, or {FINE_TUNING_RATE} to fine-tune"
    )
    parser.add_argument("--images", type=count, help="use only the first so many, of --data and of --test")
    parser.add_argument("--no-flip", action="store_true", help="for digits, such as SVHN's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    if options.network not in ZOO and (options.weights or not options.network.startswith(HUB)):
        parser.error(f"name one of {', '.join(ZOO)}, or hf:NAME without --weights")

    channels = ZOO[options.network].shape[0] if options.network in ZOO else 3
    if not {len(options.mean), len(options.std)} <= {1, channels}:
        parser.error(f"give --mean and --std one value, or one for each of the {channels} channels")
    if not 0 <= options.adversarial <= 255 or not 0 <= options.clean_share <= 1:
        parser.error("give --adversarial from 0 to 255, and --clean-share from 0 to 1")
    if options.weights and options.weights.resolve() == options.out.resolve():
        parser.error("--out would replace --weights: name a new file")

    return options


def chosen_recipe(options: argparse.Namespace) -> Recipe:
    recipe = RECIPES.get(options.network, PRETRAINED)

    return replace(
        recipe,
        epochs=options.epochs or recipe.epochs,
        rate=options.rate or (FINE_TUNING_RATE if options.weights else recipe.rate),
        flip=recipe.flip and not options.no_flip,
        eps=options.adversarial / 255,
        clean_share=options.clean_share,
    )


def write(network: nn.Module, size: tuple[int, ...], options: argparse.Namespace) -> None:
    if options.network.startswith(HUB):
        processor = {
            "image_processor_type": "ViTImageProcessor",
            "size": dict(zip(("height", "width"), size, strict=True)),
            "image_mean": options.mean * (3 // len(options.mean)),
            "image_std": options.std * (3 // len(options.std)),
        }
        network.save_pretrained(options.out)
        (options.out / "preprocessor_config.json").write_text(json.dumps(processor), "utf-8")
        return

    with replacing(options.out) as file:
        file.write(save({key: value.cpu().contiguous() for key, value in network.state_dict().items()}))


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    recipe = chosen_recipe(options)
    images = labelled(options.data, options.network)[: options.images]
    test = labelled(options.test, options.network)[: options.images] if options.test else None

    torch.manual_seed(options.seed)
    if options.weights:
        trained = dg.load_classifier(f"zoo:{options.network}", options.weights, mean=0, std=1)
        network = trained.model.requires_grad_()
    else:
        network = build(options.network, int(images.y.max()) + 1)
    model = Normalised(network, options.mean, options.std).to(options.device)

    checkpoint = options.out.with_suffix(".resume")
    train(model, images.load(options.device), images.y.to(options.device), recipe, options.seed, checkpoint)

    write(network, images.shape[1:], options)
    checkpoint.unlink()

    if test is not None:
        print_accuracy(model, test[: common.FITTING_ROWS], recipe.eps)
