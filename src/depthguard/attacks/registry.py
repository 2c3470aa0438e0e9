"""The attacks by name, and a spec read into something that can run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from depthguard import specs
from depthguard.attacks.brendel_bethge import brendel_bethge
from depthguard.attacks.cw import cw
from depthguard.attacks.deepfool import deepfool
from depthguard.attacks.diverse import diverse
from depthguard.attacks.hopskipjump import hopskipjump
from depthguard.attacks.pgd import bim, fgsm, pgd
from depthguard.attacks.spatial import spatial
from depthguard.attacks.square import square
from depthguard.attacks.transfer import second_model_digest, transfer
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Shape
from depthguard.numerics.norms import INF


@dataclass(frozen=True)
class Method:
    function: Callable[..., Tensor]
    # Attacks that work alike. `compare --setting unseen` leaves out a whole family at a time.
    family: str
    # budget: does its worst within eps. minimal: seeks the smallest change, and eps, if given, clips it.
    # free: is bounded by something other than a norm.
    kind: Literal["budget", "minimal", "free"]
    norms: tuple[float, ...] = ()
    # For an attack that reads files: a digest of what its options point to.
    digest: Callable[[dict[str, Any]], str] | None = None


ATTACKS = {
    "fgsm": Method(fgsm, "one-step", "budget", (1, 2, INF)),
    "bim": Method(bim, "iterated", "budget", (1, 2, INF)),
    "pgd": Method(pgd, "iterated", "budget", (1, 2, INF)),
    "deepfool": Method(deepfool, "minimal", "minimal", (2, INF)),
    "cw": Method(cw, "minimal", "minimal", (2, INF)),
    "brendel-bethge": Method(brendel_bethge, "minimal", "minimal", (2, INF)),
    "square": Method(square, "query", "budget", (2, INF)),
    "hopskipjump": Method(hopskipjump, "query", "minimal", (2, INF)),
    "spatial": Method(spatial, "spatial", "free"),
    "diverse": Method(diverse, "diverse", "budget", (1, 2, INF)),
    "transfer": Method(transfer, "transfer", "budget", (1, 2, INF), second_model_digest),
}


@dataclass(frozen=True)
class Attack:
    """A method with a value for each of its options."""

    name: str
    method: Method
    options: dict[str, Any]

    @classmethod
    def parse(cls, spec: str) -> "Attack":
        name, given = specs.split(spec)
        if name == "adaptive":
            raise DepthguardError("the adaptive attack aims at one guard: it needs --against GUARD")
        method = specs.lookup(name, ATTACKS, "attack")
        attack = cls(name, method, specs.bind(name, given, method.function))
        if attack.norm is not None and attack.norm not in method.norms:
            choices = " or ".join(f"norm={norm:g}" for norm in method.norms)
            raise DepthguardError(f"{name} does not work in norm={attack.norm:g}: choose {choices}")
        if attack.norm == INF and (attack.eps or 0) > 1:
            raise DepthguardError(
                f"{name}: eps={attack.eps:g} is more than the range of a pixel, [0, 1]; "
                f"write eps={attack.eps:g}/255 for levels"
            )
        return attack

    @property
    def norm(self) -> float | None:
        return self.options.get("norm")

    @property
    def eps(self) -> float | None:
        return self.options.get("eps")

    @property
    def canonical(self) -> str:
        """A cache key: the same for every spelling of a spec, and different if a file behind it changes."""
        options = self.options | {"digest": self.method.digest and self.method.digest(self.options)}
        given = sorted((key, value) for key, value in options.items() if value is not None)
        return self.name + ":" + ",".join(f"{key}={value}" for key, value in given)

    def with_options(self, **options: Any) -> "Attack":
        return replace(self, options=self.options | options)

    def for_images(self, shape: Shape) -> "Attack":
        """With the customary budget, if it needs one and has none."""
        if self.method.kind != "budget" or self.eps is not None:
            return self
        assert self.norm is not None
        return self.with_options(eps=customary_budget(self.norm, shape))


def customary_budget(norm: float, shape: Shape) -> float:
    """CIFAR-10's usual budgets (8/255, 0.5 and 10), scaled to give each pixel the same change."""
    return {INF: 8 / 255, 2: 0.5, 1: 10.0}[norm] * (math.prod(shape) / 3072) ** (1 / norm)


def known_families(names: Iterable[str]) -> frozenset[str]:
    families = {method.family: method.family for method in ATTACKS.values()}
    given = [names] if isinstance(names, str) else names
    return frozenset(specs.lookup(name, families, "attack family") for name in given)
