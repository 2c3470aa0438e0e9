"""The attacks by name, and a spec read into something that can run."""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from torch import Tensor

from depthguard import specs
from depthguard.attacks.apgd import apgd
from depthguard.attacks.brendel_bethge import brendel_bethge
from depthguard.attacks.colour import colour
from depthguard.attacks.cw import cw
from depthguard.attacks.deepfool import deepfool
from depthguard.attacks.diverse import diverse
from depthguard.attacks.edits import edits
from depthguard.attacks.flow import flow
from depthguard.attacks.hopskipjump import hopskipjump
from depthguard.attacks.nes import nes
from depthguard.attacks.patch import patch, within_patch
from depthguard.attacks.pgd import bim, fgsm, pgd
from depthguard.attacks.problem import Problem
from depthguard.attacks.smooth import smooth
from depthguard.attacks.sparse import sparse, within_pixels
from depthguard.attacks.spatial import spatial
from depthguard.attacks.square import square
from depthguard.attacks.substitute import substitute
from depthguard.attacks.survival import Survival, survival_options
from depthguard.attacks.transfer import second_model_digest, transfer
from depthguard.attacks.universal import universal
from depthguard.attacks.upload import Upload, upload_options
from depthguard.data.hand_edits import EDITS
from depthguard.errors import DepthguardError
from depthguard.models.preprocessing import Shape
from depthguard.numerics.norms import INF
from depthguard.plugins import Registry

Kind = Literal["budget", "minimal", "free"]

_SURVIVAL_OPTIONS = ("survive", "views")
_UPLOAD_OPTIONS = ("upload", "file_side")


@dataclass(frozen=True)
class Method:
    """An attack's function, and what the framework must know to run it."""

    function: Callable[..., Any]
    # Attacks that work alike. `compare --setting unseen` leaves out a whole family at a time.
    family: str
    # budget: does its worst within eps. minimal: seeks the smallest change, and eps, if given, clips it.
    # free: is bounded by something other than a norm.
    kind: Kind
    norms: tuple[float, ...] = ()
    needs: Literal["gradients", "outputs", "a second model"] = "gradients"
    # For an attack that reads files: a digest of what its options point to.
    digest: Callable[[dict[str, Any]], str] | None = None
    # For a free attack: brings a candidate within the budget that its options set.
    confine: Callable[[Problem, Tensor, dict[str, Any]], Tensor] | None = None
    # A pooled attack learns from a sample of all the images. Its function returns the attack on a batch.
    pooled: bool = False

    @property
    def needs_gradients(self) -> bool:
        """Whether the model under attack must give gradients."""
        return self.needs == "gradients"


_BUILT_IN = {
    "fgsm": Method(fgsm, "one-step", "budget", (1, 2, INF)),
    "bim": Method(bim, "iterated", "budget", (1, 2, INF)),
    "pgd": Method(pgd, "iterated", "budget", (1, 2, INF)),
    "apgd": Method(apgd, "iterated", "budget", (2, INF)),
    "deepfool": Method(deepfool, "minimal", "minimal", (2, INF)),
    "cw": Method(cw, "minimal", "minimal", (2, INF)),
    "brendel-bethge": Method(brendel_bethge, "minimal", "minimal", (2, INF)),
    "square": Method(square, "query", "budget", (2, INF), needs="outputs"),
    "nes": Method(nes, "query", "budget", (2, INF), needs="outputs"),
    "hopskipjump": Method(hopskipjump, "query", "minimal", (2, INF), needs="outputs"),
    "spatial": Method(spatial, "spatial", "free", needs="outputs"),
    "edits": Method(edits, "edits", "free", needs="outputs"),
    "diverse": Method(diverse, "diverse", "budget", (1, 2, INF)),
    "transfer": Method(
        transfer, "transfer", "budget", (1, 2, INF), needs="a second model", digest=second_model_digest
    ),
    "substitute": Method(substitute, "transfer", "budget", (INF,), needs="a second model", pooled=True),
    "smooth": Method(smooth, "smooth", "budget", (INF,)),
    "flow": Method(flow, "flow", "free"),
    "colour": Method(colour, "colour", "budget", (INF,)),
    "patch": Method(patch, "patch", "free", confine=within_patch),
    "sparse": Method(sparse, "sparse", "free", confine=within_pixels),
    "universal": Method(universal, "universal", "budget", (INF,), pooled=True),
}

ATTACKS = Registry("attack", _BUILT_IN)


def register_attack(
    name: str,
    function: Callable[..., Tensor],
    *,
    family: str,
    kind: Kind,
    norms: Iterable[float] = (),
    needs_gradients: bool = True,
) -> None:
    """Add an attack, so that every spec can name it.

    Args:
        name: The name in a spec: lower-case letters, digits, ``-``, ``_`` and ``.``.
        function: Takes a `Problem` and returns one image for each of its rows. Its keyword-only parameters
            are the spec's options, and need annotations. Clipping, rounding, the budget and the verdict
            are applied to what it returns.
        family: The group of attacks that work like it: an existing one, or a new one.
        kind: ``"budget"`` does its worst within ``eps``. ``"minimal"`` seeks the smallest change.
            ``"free"`` is bounded by something other than a norm. The first two must take the options
            ``norm`` and ``eps``. A budget attack whose ``eps`` defaults to None gets the customary one.
        norms: Those of 1, 2 and ``math.inf`` that it works in. A free attack has none.
        needs_gradients: False if it only reads the model's outputs.

    Raises:
        DepthguardError: If the name is taken, or the function does not fit this description.

    Example:
        >>> def speckle(problem: dg.Problem, *, norm: float = math.inf, eps: float | None = None):
        ...     return problem.x + eps * problem.noise.normal(problem.x.shape[1:], "speckle").sign()
        >>> dg.register_attack(
        ...     "speckle", speckle, family="noise", kind="budget", norms=[math.inf], needs_gradients=False
        ... )
        >>> result = dg.attack(classifier, images, "speckle:eps=16/255")
    """
    if name == "adaptive":
        raise DepthguardError("the attack name 'adaptive' is taken: choose another")
    if not isinstance(family, str) or not family.strip():
        raise DepthguardError(f"{name}: family={family!r} is not valid; give a name, such as 'iterated'")
    if kind not in get_args(Kind):
        raise DepthguardError(f"{name}: kind={kind!r} is not valid; give 'budget', 'minimal' or 'free'")

    norms = tuple(norms) if isinstance(norms, Iterable) else (norms,)
    options = _options_of(name, function)
    if kind != "free":
        _check_budget(name, options, norms)
    elif norms or options.keys() & {"norm", "eps"}:
        raise DepthguardError(f"{name}: a free attack has no norms, norm or eps; drop them, or change kind")

    needs: Literal["gradients", "outputs"] = "gradients" if needs_gradients else "outputs"
    ATTACKS.register(name, Method(function, family, kind, norms, needs))


def _options_of(name: str, function: Callable[..., Tensor]) -> dict[str, Any]:
    """The default of each option of a plug-in's function, which must be one that a spec can call."""
    form = "write function(problem, *, option: int = 10)"
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        raise DepthguardError(f"{name}: got a {type(function).__name__}, not a function; {form}")

    parameters = inspect.signature(function).parameters.values()
    options = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    others = [parameter for parameter in parameters if parameter not in options]
    if len(others) != 1 or others[0].kind is inspect.Parameter.VAR_KEYWORD:
        raise DepthguardError(f"{name}: the function must take a Problem, and then only keywords; {form}")

    for option in options:
        if option.name in _SURVIVAL_OPTIONS + _UPLOAD_OPTIONS:
            raise DepthguardError(f"{name}: the option {option.name} belongs to depthguard; rename yours")
    specs.check_options(name, function)

    return {option.name: option.default for option in options}


def _check_budget(name: str, options: dict[str, Any], norms: tuple[float, ...]) -> None:
    if not norms or any(norm not in (1, 2, INF) for norm in norms):
        raise DepthguardError(f"{name}: norms={norms!r} is not valid; give some of 1, 2 and math.inf")
    if not options.keys() >= {"norm", "eps"}:
        raise DepthguardError(f"{name}: the function must take the options norm and eps, or have kind='free'")
    if options["norm"] not in norms:
        raise DepthguardError(f"{name}: the option norm must default to one of norms={norms!r}")


@dataclass(frozen=True)
class Attack:
    """A method with a value for each of its options."""

    name: str
    method: Method
    options: dict[str, Any]
    survival: Survival | None = None
    upload: Upload | None = None

    @classmethod
    def parse(cls, spec: str) -> "Attack":
        name, given = specs.split(spec)
        if name == "adaptive":
            raise DepthguardError("the adaptive attack aims at one guard: it needs --against GUARD")

        method = specs.lookup(name, ATTACKS, "attack")
        survival = _take_survival(name, method, given)
        upload = _take_upload(name, given)
        attack = cls(name, method, specs.bind(name, given, method.function), survival, upload)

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
    def needs_gradients(self) -> bool:
        return self.method.needs_gradients

    @property
    def canonical(self) -> str:
        """A cache key: the same for every spelling of a spec, and different if a file behind it changes."""
        options = dict(self.options)
        if self.method.digest:
            options["digest"] = self.method.digest(self.options)
        if self.survival:
            options["survive"] = "+".join(self.survival.changes)
            options["views"] = self.survival.views
        if self.upload:
            options["upload"] = self.upload.encoder
            options["file_side"] = self.upload.side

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


def _take_survival(name: str, method: Method, given: dict[str, str]) -> Survival | None:
    """Read the framework's options, and remove them from ``given``."""
    taken = {key: given.pop(key) for key in _SURVIVAL_OPTIONS if key in given}
    if not taken:
        return None
    if method.needs == "outputs":
        raise DepthguardError(f"{name} follows no gradient, so it cannot take {min(taken)}: leave that out")
    return survival_options(**specs.bind(name, taken, survival_options))


def _take_upload(name: str, given: dict[str, str]) -> Upload | None:
    taken = {key: given.pop(key) for key in _UPLOAD_OPTIONS if key in given}

    return upload_options(**specs.bind(name, taken, upload_options)) if taken else None


def customary_budget(norm: float, shape: Shape) -> float:
    """CIFAR-10's usual budgets (8/255, 0.5 and 10), scaled to give each pixel the same change."""
    on_cifar = {INF: 8 / 255, 2: 0.5, 1: 10.0}[norm]
    return on_cifar * (math.prod(shape) / 3072) ** (1 / norm)


def known_families(names: Iterable[str]) -> frozenset[str]:
    """A kind of edit by hand counts as a family of its own, such as "edits:text"."""
    families = {method.family: method.family for method in ATTACKS.values()}
    families |= {f"edits:{kind}": f"edits:{kind}" for kind in EDITS}

    given = [names] if isinstance(names, str) else names
    return frozenset(specs.lookup(name, families, "attack family") for name in given)
