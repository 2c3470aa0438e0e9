"""``attack --against``: success means the wrong label and neither verdict."""

from dataclasses import replace
from typing import Any, Literal

from torch import Tensor

from depthguard import specs
from depthguard.adaptive.attempts import THOROUGH, Attempt
from depthguard.adaptive.blackbox import adaptive_square
from depthguard.adaptive.defence import Defence
from depthguard.adaptive.search import judge, search
from depthguard.adaptive.whitebox import LEVEL
from depthguard.api.guard import Guard, fitted
from depthguard.attacks.attacked import Attacked
from depthguard.attacks.direction import merged_labels
from depthguard.attacks.registry import Attack, Method
from depthguard.attacks.run import attack_images
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_labels
from depthguard.errors import DepthguardError
from depthguard.guard.verdicts import passes
from depthguard.models.guarded import is_among
from depthguard.models.stand_ins import SAMPLE_SIZE, check_gradient_source
from depthguard.numerics.norms import INF, to_8_bit
from depthguard.specs import Count, NonNegative, Norm, Positive


def attack_guard(
    guard: Guard, data: Any, spec: str = "adaptive", *, seed: int = 0, rounded: bool = True
) -> Attacked:
    """Like ``attack``, but a row succeeds only if the guard neither flags nor disputes it.

    Args:
        guard: A fitted guard.
        data: The clean images, in any form that ``Guard.fit`` takes. Without labels, the model's stand in.
        spec: ``adaptive[:key=value,...]`` works against the guard itself, with its witness and the threshold
            of the class that it lands in. Any other attack sees only the model.
        seed: The same seed and data give the same result.
        rounded: False keeps float pixels, which ``adaptive`` does not allow.

    Example:
        >>> attacked = attack_guard(guard, (images, labels), "adaptive:eps=8/255")
        >>> attacked.success.mean()
    """
    if not isinstance(guard, Guard):
        raise DepthguardError(f"got a {type(guard).__name__}: give a fitted depthguard.Guard")

    name, _ = specs.split(spec)
    attack = _parse(spec, rounded) if name == "adaptive" else Attack.parse(spec)
    classifier = fitted(guard).classifier

    with classifier.in_use():
        images = with_labels(open_images(data, classifier), classifier)
        check_gradient_source(classifier, images[:SAMPLE_SIZE].batches(classifier))

        if name == "adaptive":
            return _attack_images(guard, images, attack.for_images(images.shape), seed)

        attacked = attack_images(classifier, images, attack, seed, rounded)
        return replace(attacked, success=attacked.success & passes(guard.check(attacked.x)))


def _attack_images(guard: Guard, images: ImageSet, attack: Attack, seed: int) -> Attacked:
    defence = Defence.of(guard)
    classifier = defence.classifier
    parts = []

    for chunk in images.chunks(classifier.profile(images.shape).batch_size, "Attacking the guard"):
        x = chunk.load(classifier.device)
        y = chunk.y.to(classifier.device)

        result = to_8_bit(x)
        right = classifier(result).argmax(1) == y
        if classifier.protected:
            right &= is_among(y, classifier.protected)
        if right.any():
            labels = merged_labels(y[right], classifier.protected)
            result[right] = _adaptive(defence, result[right], labels, seed, **attack.options)

        success = right & judge(guard, result, y)
        parts.append(Attacked.of(result, y, success, x, discrete=True))

    return Attacked.join(parts)


def _adaptive(
    defence: Defence,
    x: Tensor,
    y: Tensor,
    seed: int,
    *,
    norm: Norm = INF,
    eps: Positive | None = None,
    steps: Count | None = None,
    method: Literal["all", "penalty", "selective", "orthogonal", "square"] = "all",
    alpha: NonNegative | None = None,
) -> Tensor:
    assert eps is not None
    if method == "square":
        return adaptive_square(defence, x, y, norm=norm, eps=eps, steps=steps or 1000, alpha=alpha, seed=seed)

    rounds = THOROUGH if method == "all" else [[Attempt(method)]]
    return search(defence, x, y, rounds, norm=norm, eps=eps, steps=steps or 100, seed=seed).images


def _parse(spec: str, rounded: bool) -> Attack:
    _, given = specs.split(spec)
    options = specs.bind("adaptive", given, _adaptive)
    norm = options["norm"]
    eps = options["eps"]

    if not rounded:
        raise DepthguardError("adaptive is judged on 8-bit images only: leave --float out")
    if norm == 1:
        raise DepthguardError("adaptive does not work in norm=1: choose norm=2 or norm=inf")
    if options["alpha"] is not None and options["method"] != "square":
        raise DepthguardError("adaptive: alpha belongs to the Square attack; add method=square")
    if eps is not None and eps < LEVEL * 0.999:
        raise DepthguardError(f"eps={eps:g} cannot change an 8-bit image: give at least 1/255")
    if eps is not None and eps > 1 and norm == INF:
        raise DepthguardError(
            f"adaptive: eps={eps:g} is more than the range of a pixel, [0, 1]; "
            f"write eps={eps:g}/255 for levels"
        )

    return Attack("adaptive", Method(_adaptive, "adaptive", "budget", (2, INF)), options)
