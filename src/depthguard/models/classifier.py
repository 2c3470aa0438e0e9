"""The user's model, behind one interface: images in [0, 1] to logits."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError, first_line
from depthguard.models.borrowing import borrow
from depthguard.models.function_models import FunctionModel
from depthguard.models.gradients import NoGradients, input_gradient, no_gradients, with_gradient_of
from depthguard.models.layers import Tap
from depthguard.models.outputs import Outputs, as_logits, class_count, find_candidates
from depthguard.models.picture_functions import OwnFunction, PictureFunction
from depthguard.models.preprocessing import Preprocessing, Shape
from depthguard.models.profiling import Profile, measure_profile
from depthguard.models.resizing import Interpolation, Mode
from depthguard.models.runtime import Runtime, run_with_taps
from depthguard.numerics.noise import generator

__all__ = ["Classifier", "Source", "input_gradient", "no_gradients"]

_MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class Source:
    """How to build the model again: the ``--model`` and ``--weights`` that made it."""

    name: str
    weights: str | None = None


class Classifier:
    """A model that returns logits, together with the preprocessing that it needs.

    The module is used on the device where it is, and is left as it was found.

    Args:
        model: A ``torch.nn.Module`` from N×C×H×W images to logits. Or a plain function, such as a Keras or
            JAX model or an HTTP client, which gets the normalised images as a float32 NumPy array and
            returns an array, a list of rows or a tensor.
        mean: Subtracted from pixels in [0, 1]: one number, or one for each channel.
        std: Divides the pixels after that. Leave both out if the model normalises its own input.
        size: The model's input: a side, or ``(height, width)``.
        resize: How your service gives an image that size: ``"crop"``, ``"stretch"`` or ``"letterbox"``.
            Without this or ``preprocess``, images of another size are refused.
        interpolation: For ``resize``: ``"nearest"``, ``"bilinear"`` (the default), ``"bicubic"`` or
            ``"lanczos"``, as in Pillow.
        preprocess: In place of those three, your own function from a PIL picture to the model's pixels: a
            picture, a uint8 H×W×C array, or a float C×H×W tensor. If it normalises, leave out ``mean`` and
            ``std``. Files go through it, and an array of the model's size does not.
        classes: A name for each class.
        bits: The depth of the sensor, such as 12, for images that are stored in 16 bits.
        bgr: The model takes blue, green, red. Images, ``mean`` and ``std`` are still given as RGB.
        output: The position or key of the logits, if the model returns several tensors.
        probabilities: True if the model ends in a softmax, or in one sigmoid. False if its outputs are
            logits, however they look. By default, outputs that look like probabilities are refused.
        channels_last: True gives a function N×H×W×C, and False N×C×H×W. By default it gets N×C×H×W, unless
            it raises an error on the first batch and takes the other.
        stand_in: For a model that gives no gradients, a similar one for the same classes. Attacks take their
            gradients from it, and scores never do. It takes the model's normalisation if it has none.

    Raises:
        DepthguardError: If ``model`` is neither a module nor a function, or another argument is not valid.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
        >>> classifier = Classifier(model, mean=0.5, std=0.25, classes=["cat", "dog"])
        >>> classifier(torch.rand(8, 3, 32, 32)).shape
        torch.Size([8, 2])
        >>> wrapped = Classifier(keras_model.predict_on_batch, probabilities=True, stand_in=classifier)
    """

    def __init__(
        self,
        model: nn.Module | Callable[[np.ndarray], Any],
        mean: Any = None,
        std: Any = None,
        *,
        size: int | tuple[int, int] | None = None,
        resize: Mode | None = None,
        interpolation: Interpolation | None = None,
        preprocess: PictureFunction | None = None,
        classes: Sequence[str] | None = None,
        bits: int | None = None,
        bgr: bool = False,
        output: int | str | None = None,
        probabilities: bool | None = None,
        channels_last: bool | None = None,
        stand_in: "Classifier | None" = None,
    ) -> None:
        self.model = _as_module(model, channels_last)
        self.classes = None if classes is None else tuple(map(str, classes))
        self.preprocessing = Preprocessing().overridden(
            mean,
            std,
            size,
            resize=resize,
            interpolation=interpolation,
            preprocess=preprocess,
            bits=bits,
            bgr=bgr,
        )
        self.outputs = self.outputs_given(output, probabilities)
        self.stand_in = checked_stand_in(stand_in)
        self.source: Source | None = None
        # A second model for the same classes. It sees the same [0, 1] pixels, under its own normalisation.
        self.witness: Classifier | None = None
        self.protected: tuple[int, ...] = ()  # the classes that attacks must lead out of, if not any
        self._profiles: dict[tuple[Shape, torch.device, Outputs], Profile] = {}
        self._has_gradients: dict[torch.Size, bool] = {}

    @property
    def device(self) -> torch.device:
        """Where the model's weights are, and so where all work runs."""
        return self._first_weight().device

    def __call__(self, x: Tensor) -> Tensor:
        """Normalise a batch and run the model on it, in evaluation mode.

        Args:
            x: Float N×C×H×W images in [0, 1], at the model's size and on its device.

        Returns:
            Float32 N×classes logits, which are differentiable if ``x`` requires a gradient.

        Example:
            >>> labels = classifier(x).argmax(1)
        """
        return self.run(x, {})[0]

    def run(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        """Run the model once, and read some of its layers on the way.

        Args:
            x: Images, as for calling the classifier.
            taps: For each layer's name, a function that makes new tensors of its output.

        Returns:
            The logits, and what each tap returned, under its layer's name.

        Example:
            >>> logits, tapped = classifier.run(x, {"layer3": lambda output: output.mean((2, 3))})
        """
        if x.requires_grad:
            lender = self._converted(x) or self.stand_in_for(x)
            if lender is not None:
                return self._run_with_gradients_of(lender, x, taps)

        return self._run(x, taps)

    def profile(self, shape: Sequence[int]) -> Profile:
        """The model's class count, layers and batch size, from a dry run that is made once for each shape.

        Args:
            shape: The channels, height and width of one image.

        Example:
            >>> [layer.name for layer in classifier.profile((3, 32, 32)).layers]
        """
        channels, height, width = shape
        key = ((channels, height, width), self.device, self.outputs)
        if key not in self._profiles:
            self._profiles[key] = self._measure((channels, height, width))

        return self._profiles[key]

    # The members from here on serve the rest of the package, and may change between releases.

    @property
    def dtype(self) -> torch.dtype:
        return self._first_weight().dtype

    @property
    def is_coarse(self) -> bool:
        """Whether the model works in 16 bits or fewer, so that rounding moves its logits far more."""
        return self.model.is_coarse if isinstance(self.model, Runtime) else self.dtype.itemsize <= 2

    @property
    def input_channels(self) -> int:
        """For files, which can be read as grey or as colour: what the model seems to take."""
        if self.preprocessing.channels:
            return self.preprocessing.channels
        if isinstance(self.model, Runtime) and self.model.channels:
            return self.model.channels

        for module in self.model.modules():
            if isinstance(module, nn.Conv2d):
                return module.in_channels

        if isinstance(self.preprocessing.resize, OwnFunction):
            return self.preprocessing.resize.channels

        return len(self.preprocessing.mean) if self.preprocessing.mean else 3

    def for_shape(self, shape: Shape) -> Self:
        """A wrapper around the same model, which reads every image at this shape."""
        settled = copy.copy(self)
        settled.preprocessing = self.preprocessing.for_shape(shape)
        if self.witness is not None and not self.witness.outputs.features:  # a backbone has a size of its own
            settled.witness = self.witness.for_shape(shape)

        return settled

    def with_witness(self, witness: "Classifier | None") -> Self:
        """A wrapper around the same model, which carries this witness."""
        paired = copy.copy(self)
        paired.witness = witness

        return paired

    def with_protected(self, classes: Sequence[int]) -> Self:
        """A wrapper around the same model, whose attacks lead out of these classes."""
        directed = copy.copy(self)
        directed.protected = tuple(classes)

        return directed

    def as_backbone(self) -> Self:
        """A wrapper around the same model, which gives its features."""
        backbone = self.with_outputs(replace(self.outputs, features=True))
        backbone.classes = None

        return backbone

    def require_head(self) -> None:
        if self.outputs.features:
            name = self.source.name if self.source else "the model"
            raise DepthguardError(
                f"{name} has no trained classification head: choose a fine-tuned one, or make it --witness"
            )

    def with_outputs(self, outputs: Outputs) -> Self:
        """A wrapper around the same model, which reads its outputs in this way."""
        reading = copy.copy(self)
        reading.outputs = outputs

        return reading

    def with_stand_in(self, stand_in: "Classifier | None") -> Self:
        """A wrapper around the same model, whose attacks take their gradients from this one."""
        helped = copy.copy(self)
        helped.stand_in = stand_in

        return helped

    def normalised_like(self, model: "Classifier") -> Self:
        """A wrapper around the same model. If it has no normalisation of its own, it takes this model's."""
        second = copy.copy(self)
        if self.preprocessing.mean is None:
            given = model.preprocessing
            second.preprocessing = replace(self.preprocessing, mean=given.mean, std=given.std)

        return second

    def outputs_given(self, output: Any, probabilities: Any) -> Outputs:
        """How to read this model, from a user's arguments."""
        outputs = Outputs.given(output, probabilities)
        has_lost_its_softmax = isinstance(self.model, Runtime) and self.model.gives_logits

        return replace(outputs, probabilities=None) if has_lost_its_softmax else outputs

    def stand_in_for(self, x: Tensor) -> "Classifier | None":
        """The named stand-in, if images like these need it.

        A model that has gradients keeps to its own, so a stand-in never changes a score.
        """
        if self.stand_in is None or self._gives_gradients(x):
            return None

        stand_in = self.stand_in.normalised_like(self)
        n_classes = self.profile(x.shape[1:]).n_classes
        try:
            n_guessed = stand_in.profile(x.shape[1:]).n_classes
        except DepthguardError as error:
            raise DepthguardError(f"the stand-in cannot take the model's images: {error}") from error

        if n_guessed != n_classes:
            raise DepthguardError(
                f"the stand-in has {n_guessed} classes and the model has {n_classes}: "
                "give a stand-in for the same classes"
            )
        if not stand_in._gives_gradients(x):
            raise DepthguardError("the stand-in gives no gradients either: give a PyTorch model that does")

        return stand_in

    def inputs(self, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """What the model is fed. It is always a copy, since a model may change its input in place."""
        preprocessing = self.preprocessing
        if isinstance(self.model, Runtime) and self.model.takes_levels:
            preprocessing = replace(preprocessing, mean=None, std=None)

        return preprocessing.normalise(x).to(self.dtype, memory_format=memory_format, copy=True)

    def in_use(self) -> AbstractContextManager[None]:
        """Hold the model and its helpers for a piece of work: in evaluation mode, with gradients on offer."""
        devices = {self.model: self.device}
        for helper in (self.witness, self.stand_in):
            if helper is not None:
                devices[helper.model] = helper.device

        return borrow(devices)

    def _first_weight(self) -> Tensor:
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            if tensor.is_floating_point():
                return tensor

        return torch.empty(0)

    def _forward(self, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
        return self.model(self.inputs(x, memory_format))

    def _run(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        profile = self.profile(x.shape[1:])
        if profile.runs_alone and len(x) > 1:
            return self._run_one_by_one(x, taps)
        if x.requires_grad and isinstance(self.model, Runtime) and self.model.why_no_gradients:
            raise no_gradients(self.model.why_no_gradients)

        with self.in_use(), torch.set_grad_enabled(x.requires_grad):
            try:
                inputs = self.inputs(x, profile.memory_format)
                returned, tapped = run_with_taps(self.model, inputs, taps, profile.last_shapes)
            except RuntimeError as error:
                # The dry run took this shape, so what the model refuses is the gradient.
                if x.requires_grad and not isinstance(error, torch.OutOfMemoryError):
                    raise no_gradients(first_line(error)) from error
                raise

        outputs, *_ = find_candidates(
            returned, len(x), profile.output, features=self.outputs.features
        ).values()

        skipped = taps.keys() - tapped.keys()
        if skipped:
            raise DepthguardError(
                f"layer {min(skipped)!r} did not run: choose layers that every image passes"
            )
        if x.requires_grad and not outputs.requires_grad:
            raise no_gradients("its output is detached from its input")
        if class_count(outputs) != profile.n_classes:
            raise DepthguardError(
                f"the model now gives {class_count(outputs)} classes, where it gave {profile.n_classes}: "
                "keep it the same while it is in use"
            )

        if profile.masked:  # any other infinity means that the image broke the model
            outputs = outputs.index_fill(
                1, torch.tensor(profile.masked, device=outputs.device), _MASKED_LOGIT
            )

        return as_logits(outputs, self.outputs.probabilities), tapped

    def _run_one_by_one(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        with self.in_use(), torch.set_grad_enabled(x.requires_grad):
            runs = [self._run(image, dict.fromkeys(taps, torch.clone)) for image in x.split(1)]
            tapped = {
                name: tap(torch.cat([layers[name] for _, layers in runs])) for name, tap in taps.items()
            }

            return torch.cat([logits for logits, _ in runs]), tapped

    def _run_with_gradients_of(
        self, lender: "Classifier", x: Tensor, taps: Mapping[str, Tap]
    ) -> tuple[Tensor, dict[str, Any]]:
        """The values are the model's own. Only a converted copy has gradients for its layers too."""
        is_named = self.stand_in is not None and lender.model is self.stand_in.model
        whole = dict.fromkeys(taps, torch.clone)

        with self.in_use(), torch.enable_grad():
            logits, layers = self._run(x.detach(), whole)
            lent_logits, lent_layers = lender.run(x.to(lender.device), {} if is_named else whole)

            for name, lent in lent_layers.items():
                layers[name] = with_gradient_of(layers[name], lent.to(x.device))
            tapped = {name: tap(layers[name]) for name, tap in taps.items()}

            return with_gradient_of(logits, lent_logits.to(x.device)), tapped

    def _converted(self, x: Tensor) -> Self | None:
        """A wrapper around the model's copy in torch, if it has one. It shares the model's dry runs."""
        if not isinstance(self.model, Runtime):
            return None

        with self.in_use():
            module = self.model.converted(x, self.profile(x.shape[1:]).chosen)
        if module is None:
            return None

        converted = self.with_stand_in(None)
        converted.model = module

        return converted

    def _gives_gradients(self, x: Tensor) -> bool:
        """Whether it does without a stand-in, for images of this shape."""
        if isinstance(self.model, Runtime):
            return self._converted(x) is not None

        shape = x.shape[1:]
        if shape not in self._has_gradients:
            with self.in_use(), torch.enable_grad():
                trial = torch.rand(4, *shape, generator=generator("trial")).to(self.device).requires_grad_()
                try:
                    self._has_gradients[shape] = bool(
                        input_gradient(self._run(trial, {})[0][:, 0], trial).any()
                    )
                except NoGradients:
                    self._has_gradients[shape] = False

        return self._has_gradients[shape]

    def _measure(self, shape: Shape) -> Profile:
        self.preprocessing.check_normalisation(channels=shape[0])
        with self.in_use(), torch.no_grad():
            profile = measure_profile(
                self.model, self._forward, shape, self.device, self.outputs, len(self.classes or ())
            )

        if self.classes and len(self.classes) != profile.n_classes:
            raise DepthguardError(
                f"{len(self.classes)} class names for {profile.n_classes} outputs: give one for each"
            )

        return profile


def checked_stand_in(stand_in: Any) -> Classifier | None:
    if not isinstance(stand_in, Classifier | None):
        raise DepthguardError(f"got a {type(stand_in).__name__}: wrap the stand-in in depthguard.Classifier")

    return stand_in


def _as_module(model: Any, channels_last: Any) -> nn.Module:
    if not isinstance(channels_last, bool | np.bool_ | None):
        raise DepthguardError(f"channels_last={channels_last!r}: give True or False")

    if isinstance(model, nn.Module):
        if channels_last:
            raise DepthguardError("a torch.nn.Module always gets N×C×H×W: leave out channels_last")
        return _unwrap(model)

    if not is_function(model):
        raise DepthguardError(
            f"the model is a {type(model).__name__}: give a torch.nn.Module or a function, "
            "or name a file or an address to load_classifier"
        )

    return FunctionModel(model, None if channels_last is None else bool(channels_last))


def is_function(model: Any) -> bool:
    """A class or a Classifier can be called too, but is a mistake."""
    return callable(model) and not isinstance(model, type | Classifier)


def _unwrap(model: nn.Module) -> nn.Module:
    """Hooks do not fire inside ``torch.compile``, and fire in other threads under ``DataParallel``."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    if "_orig_mod" in model._modules:
        return _unwrap(model.get_submodule("_orig_mod"))

    return model
