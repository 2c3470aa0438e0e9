"""The user's model, behind one interface: images in [0, 1] to logits."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from depthguard.errors import DepthguardError
from depthguard.models.backend import Backend, as_module
from depthguard.models.borrowing import borrow
from depthguard.models.gradients import no_gradients
from depthguard.models.layers import Tap
from depthguard.models.options import ModelOptions, resolve_options
from depthguard.models.outputs import Outputs, as_logits, class_count, find_candidates
from depthguard.models.picture_functions import OwnFunction, PictureFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.profiling import Profile, measure_profile
from depthguard.models.resizing import Interpolation, Mode
from depthguard.models.stand_ins import AnyClassifier, gradient_source, run_with_gradients_of

_MASKED_LOGIT = -1e4


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Classifier:
    """A model that returns logits, together with the preprocessing that it needs.

    It cannot be changed once it is made. The module is used where it is, and is left as it was found.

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

    backend: Backend
    preprocessing: Preprocessing
    outputs: Outputs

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
        if stand_in is not None:
            require_classifier(stand_in, "stand-in")

        backend = Backend(as_module(model, channels_last), stand_in=stand_in)
        options = ModelOptions(
            mean, std, size, resize, interpolation, preprocess, bits, bgr, output, probabilities, classes
        )
        preprocessing, outputs = resolve_options(backend, Preprocessing(), Outputs(), options)

        vars(self).update(backend=backend, preprocessing=preprocessing, outputs=outputs)

    @property
    def model(self) -> nn.Module:
        """The module that was wrapped."""
        return self.backend.module

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each class, if they have names."""
        return self.outputs.classes

    @property
    def device(self) -> torch.device:
        """Where the model's weights are, and so where all work runs."""
        return self.backend.device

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
        source = gradient_source(self, x) if x.requires_grad else None

        return self.run_itself(x, taps) if source is None else run_with_gradients_of(source, self, x, taps)

    def profile(self, shape: Sequence[int]) -> Profile:
        """The model's class count, layers and batch size, from a dry run that is made once for each shape.

        Args:
            shape: The channels, height and width of one image.

        Example:
            >>> [layer.name for layer in classifier.profile((3, 32, 32)).layers]
        """
        channels, height, width = shape
        key = ((channels, height, width), self.device, self.outputs)
        if key not in self.backend.profiles:
            with self.in_use(), torch.no_grad():
                self.backend.profiles[key] = measure_profile(self, (channels, height, width))

        return self.backend.profiles[key]

    # The members from here on serve the rest of the package, and may change between releases.

    def replace(self, **parts: Any) -> Self:
        """A classifier around the same model, with other parts. This is the one way to copy it."""
        other = copy.copy(self)
        vars(other).update(parts)

        return other

    def in_use(self) -> AbstractContextManager[None]:
        """Hold the model for a piece of work: in evaluation mode, with gradients on offer."""
        return borrow(self.backend.devices)

    @property
    def input_channels(self) -> int:
        """For files, which can be read as grey or as colour: what the model seems to take."""
        preprocessing = self.preprocessing
        if channels := preprocessing.channels or self.backend.channels:
            return channels
        if isinstance(preprocessing.resize, OwnFunction):
            return preprocessing.resize.channels

        return len(preprocessing.mean) if preprocessing.mean else 3

    def inputs(self, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """What the model is fed. It is always a copy, since a model may change its input in place."""
        preprocessing = self.preprocessing
        if self.backend.traits.takes_levels:
            preprocessing = replace(preprocessing, mean=None, std=None)

        return preprocessing.normalise(x).to(self.backend.dtype, memory_format=memory_format, copy=True)

    def run_itself(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        """As ``run``, with no gradients but the model's own."""
        profile = self.profile(x.shape[1:])

        with self.in_use(), torch.set_grad_enabled(x.requires_grad):
            if profile.runs_alone and len(x) > 1:
                return self._run_one_by_one(x, taps)

            inputs = self.inputs(x, profile.memory_format)
            returned, tapped = self.backend.run(inputs, taps, profile.last_shapes)

        outputs, *_ = find_candidates(
            returned, len(x), profile.output, features=self.outputs.features
        ).values()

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
        runs = [self.run_itself(image, dict.fromkeys(taps, torch.clone)) for image in x.split(1)]
        tapped = {name: tap(torch.cat([layers[name] for _, layers in runs])) for name, tap in taps.items()}

        return torch.cat([logits for logits, _ in runs]), tapped


def require_classifier(model: object, role: str) -> None:
    if not isinstance(model, Classifier):
        raise DepthguardError(f"got a {type(model).__name__}: wrap the {role} in depthguard.Classifier")


def require_head(classifier: Classifier) -> None:
    if classifier.outputs.features:
        source = classifier.backend.source
        raise DepthguardError(
            f"{source.name if source else 'the model'} has no trained classification head: "
            "choose a fine-tuned one, or make it --witness"
        )


def for_shape(classifier: AnyClassifier, shape: Sequence[int]) -> AnyClassifier:
    """The same model, which reads every image at this shape."""
    return classifier.replace(preprocessing=classifier.preprocessing.for_shape(shape))
