"""Running an attack. The budget is enforced and success is judged here, not by the attack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from depthguard.attacks.attacked import Attacked
from depthguard.attacks.budgets import round_outwards, round_within, whole_levels, within
from depthguard.attacks.direction import class_names, protecting, worth_attacking
from depthguard.attacks.problem import Problem
from depthguard.attacks.registry import Attack
from depthguard.attacks.survival import ViewedModel
from depthguard.attacks.targets import aimed
from depthguard.attacks.upload import Route, UploadedModel
from depthguard.attacks.wrappers import directed, victim_of
from depthguard.data.imageset import ImageSet
from depthguard.data.loading import open_images, with_labels
from depthguard.data.uploads import file_preprocessing, open_files
from depthguard.errors import DepthguardError
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import is_among
from depthguard.models.linear_resize import LinearResize
from depthguard.models.stand_ins import SAMPLE_SIZE, check_gradient_source
from depthguard.numerics.noise import Noise, image_ids
from depthguard.numerics.norms import INF, to_8_bit

_POOL_SIZE = 256  # the most images that a pooled attack learns from
_FILES_AT_ONCE = 48
_PIXELS_IN_A_BATCH = 2**20  # of files


def attack(
    classifier: Classifier,
    data: Any,
    spec: str,
    *,
    seed: int = 0,
    rounded: bool = True,
    protect: Any = (),
    cutoff: float | None = None,
) -> Attacked:
    """Attack each image that the model has right. The others come back unchanged, as failures.

    Args:
        classifier: The model to fool.
        data: Clean images, in any form that `Guard.fit` takes. Without labels, the model's own are used.
        spec: The attack and its options, such as ``"pgd:norm=2,eps=0.5"`` or ``"patch:survive=jpeg"``.
            With ``upload=png`` or ``upload=jpeg75``, it changes each file at its own size, and succeeds only
            if the saved file fools the model.
        seed: Sets the random draws, together with each image.
        rounded: False keeps float pixels, as the papers do. Many such images stop fooling once saved.
        protect: Classes, by name or index. Only their images are attacked, and must end in none of them.
        cutoff: The answer is a protected class when their probabilities sum to at least this.

    Returns:
        NumPy arrays with one row for each input: the images ``x``, their original labels ``y``, ``success``,
        and the clean images' identities, ``source``. ``save(path)`` writes them as an .npz file.
        With ``upload=``, ``files`` holds the saved files, and ``save_files(folder)`` writes those that work.

    Raises:
        DepthguardError: If the spec or the data cannot be used.

    Example:
        >>> result = dg.attack(classifier, (images, labels), "apgd:eps=4/255")
        >>> fooling = result.x[result.success]
    """
    parsed = Attack.parse(spec)
    with classifier.in_use():
        images = open_images(data, classifier)
        check_gradient_source(classifier, images[:SAMPLE_SIZE].batches(classifier))
        victim = protecting(classifier, class_names(protect), cutoff, images.shape)

        return attack_images(victim, with_labels(images, victim), parsed, seed, rounded)


def attack_images(
    classifier: Classifier, images: ImageSet, attack: Attack, seed: int, discrete: bool = True
) -> Attacked:
    if attack.upload and not discrete:
        raise DepthguardError("a file holds 8-bit pixels: leave out --float (rounded=False), or upload=")
    if attack.method.pooled:
        attack = learn_from(classifier, images, attack.for_images(images.shape), seed, discrete)

    parts = []
    for chunk in images.chunks(images_at_once(classifier, images, attack), f"Attacking with {attack.name}"):
        if attack.upload:
            parts.append(_attack_files(classifier, chunk, attack, seed))
            continue

        x = chunk.load(classifier.device)
        y = chunk.y.to(classifier.device)
        result, success = attack_batch(classifier, x, y, attack.for_images(images.shape), seed, discrete)
        parts.append(Attacked.of(result, y, success, x, discrete))

    return Attacked.join(parts)


def images_at_once(classifier: Classifier, images: ImageSet, attack: Attack) -> int:
    """Files are attacked in groups of one size, so it takes more of them to fill a batch."""
    batch_size = classifier.profile(images.shape).batch_size
    if attack.upload:
        batch_size = max(batch_size, _FILES_AT_ONCE)

    return max(batch_size // attack.survival.views, 1) if attack.survival else batch_size


def _attack_files(classifier: Classifier, images: ImageSet, attack: Attack, seed: int) -> Attacked:
    """Files of one size are attacked together."""
    assert attack.upload is not None
    encoder = attack.upload.encoder
    preprocessing = file_preprocessing(classifier, images)

    clean = images.load(classifier.device)
    y = images.y.to(classifier.device)
    labels = images.map(lambda x: classifier(x).argmax(1), classifier)
    right = (labels == y).nonzero()[:, 0].cpu()

    result = clean.clone()
    success = torch.zeros_like(y, dtype=torch.bool)
    saved: list[bytes | None] = [None] * len(images)

    for positions, files in _of_one_size(open_files(images[right], preprocessing, attack.upload.side)):
        rows = right[positions]
        x = to_8_bit(files).to(classifier.device)
        channels, height, width = x.shape[1:]

        route = Route(encoder, preprocessing, LinearResize.near(preprocessing, (height, width)))
        model = UploadedModel(classifier, classifier, route)
        problem = Problem(model, x, y[rows], Noise.of(x, seed), discrete=True)
        sized = attack.for_images((channels, height, width))

        with classifier.in_use():
            attacked, success[rows] = _attempt(problem, labels[rows] == y[rows], sized, seed)

        result[rows] = route(attacked)
        for row, image in zip(rows.tolist(), attacked, strict=True):
            saved[row] = encoder.encode(image)

    return replace(Attacked.of(result, y, success, clean, preprocessing.gives_levels), files=saved)


def _of_one_size(files: Iterable[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Batches, with the position of each file."""
    waiting: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)

    for position, file in enumerate(files):
        group = waiting[file.shape]
        group[position] = file
        if len(group) * file[0].numel() >= _PIXELS_IN_A_BATCH:
            yield list(group), torch.stack([*waiting.pop(file.shape).values()])

    for group in waiting.values():
        yield list(group), torch.stack([*group.values()])


def learn_from(classifier: Classifier, images: ImageSet, attack: Attack, seed: int, discrete: bool) -> Attack:
    """A pooled attack that has learnt from ``images``, and can now take them in any batches.

    It learns from a sample of distinct images, chosen by their pixels, so their order does not matter.
    It learns at the model's size, even if it is to attack files, since those differ in size.
    """
    images = worth_attacking(images, classifier)
    ids = images.map(image_ids, classifier).cpu().numpy()
    _, first_rows = np.unique(ids, return_index=True)
    sample = images[torch.from_numpy(first_rows[:_POOL_SIZE])]

    x = sample.load(classifier.device)
    x = to_8_bit(x) if discrete else x
    problem = Problem(classifier, x, sample.y.to(classifier.device), Noise.of(x, seed), discrete)
    options = _with_usable_budget(attack, discrete).options
    with classifier.in_use():
        apply = attack.method.function(_as_attacked(directed(problem), attack, seed), **options)

    method = replace(attack.method, function=lambda batch, **_: apply(batch), pooled=False)
    return replace(attack, method=method)


def attack_batch(
    classifier: Classifier, x: Tensor, y: Tensor, attack: Attack, seed: int, discrete: bool
) -> tuple[Tensor, Tensor]:
    """The attacked images, and which of them succeed."""
    if attack.method.pooled:
        attack = learn_from(classifier, ImageSet.of(x, y.cpu()), attack, seed, discrete)

    with classifier.in_use():
        x = to_8_bit(x) if discrete else x
        problem = Problem(classifier, x, y, Noise.of(x, seed), discrete)

        return _attempt(problem, classifier(x).argmax(1) == y, attack, seed)


def _attempt(problem: Problem, is_right: Tensor, attack: Attack, seed: int) -> tuple[Tensor, Tensor]:
    """Attack the rows that the model has right, and judge them."""
    protected = victim_of(problem.model).protected
    if protected:
        is_right = is_right & is_among(problem.y, protected)

    options = attack.options
    problem = aimed(directed(problem), options.get("target"), options.get("confidence", 0.0), protected)
    tried = is_right if problem.target is None else is_right & (problem.target != problem.y)

    result = problem.x.clone()
    if tried.any():
        result[tried] = _solve(_as_attacked(problem[tried], attack, seed), attack)

    label = problem.model(result).argmax(1)
    reached = label != problem.y if problem.target is None else label == problem.target

    return result, tried & reached


def _as_attacked(problem: Problem, attack: Attack, seed: int) -> Problem:
    """The problem as the attack sees it: through the changes that it must survive, if there are any."""
    if attack.survival is None:
        return problem

    renews = attack.method.kind != "minimal"
    viewed = ViewedModel(problem.model, victim_of(problem.model), attack.survival, seed, renews)

    return replace(problem, model=viewed)


def _solve(problem: Problem, attack: Attack) -> Tensor:
    attack = _with_usable_budget(attack, problem.discrete)
    candidate = attack.method.function(problem, **attack.options)
    if not torch.is_tensor(candidate) or candidate.shape != problem.x.shape:
        raise DepthguardError(f"the attack {attack.name} must return a tensor with the shape of problem.x")

    candidate = candidate.detach().to(problem.x)
    candidate = torch.where(candidate.isfinite(), candidate, problem.x).clamp(0, 1)

    if attack.method.kind == "minimal":
        if isinstance(problem.model, ViewedModel):
            candidate = round_outwards(problem, candidate, problem.model.always_fooled)
        elif problem.discrete:
            candidate = round_outwards(problem, candidate)

    return _enforce_budget(problem, candidate, attack)


def _with_usable_budget(attack: Attack, discrete: bool) -> Attack:
    """An 8-bit image can use only whole levels of an L∞ budget."""
    if not discrete or attack.norm != INF or attack.eps is None:
        return attack
    if not whole_levels(attack.eps):
        raise DepthguardError(
            f"eps={attack.eps:g} cannot change an 8-bit image: give at least 1/255, or use --float"
        )
    return attack.with_options(eps=whole_levels(attack.eps))


def _enforce_budget(problem: Problem, candidate: Tensor, attack: Attack) -> Tensor:
    if attack.method.confine:
        candidate = attack.method.confine(problem, candidate, attack.options)

    if attack.norm is None or attack.eps is None:
        return problem.as_saved(candidate)
    if problem.discrete:
        return round_within(problem.x, candidate, attack.norm, attack.eps)
    return within(problem.x, candidate, attack.norm, attack.eps)
