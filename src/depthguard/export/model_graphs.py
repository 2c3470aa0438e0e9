"""A classifier's model as ONNX graphs with a free batch size: the user's own file, or a converted module."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import torch
from onnx import ModelProto
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.export.adapters import batched, with_free_batch
from depthguard.export.runtime import Session
from depthguard.export.tracing import EXAMPLE_BATCH, OPSET, root_cause, trace, trace_scripted
from depthguard.models.classifier import Classifier
from depthguard.models.feeding import Feed
from depthguard.models.layers import tapping
from depthguard.models.outputs import as_logits, find_candidates, pooled
from depthguard.models.patterns import pattern_images
from depthguard.models.runtime import Runtime

if TYPE_CHECKING:
    from depthguard.models.onnx.model import OnnxModel

_TOLERANCE = 0.05  # of the largest logit; it only has to catch a graph that mishandles some batch size


@dataclass(frozen=True)
class ModelGraphs:
    """Each graph takes what ``feed`` makes of the model's inputs, and gives floats."""

    plain: ModelProto  # gives the model's N×k outputs
    tapped: ModelProto  # and then the layers
    layers: Sequence[str]
    feed: Feed
    # In few bits, the nodes that a tap keeps from being fused round otherwise. Only `plain` has the scores.
    taps_change_outputs: bool = False


def model_graphs(classifier: Classifier, layers: Sequence[str], role: str = "model") -> ModelGraphs:
    """A model whose code or graph depends on the batch size is run on one image at a time."""
    build = _from_file if isinstance(classifier.model, Runtime) else _from_module

    for one_at_a_time in (False, True):
        try:
            found = build(classifier, layers, one_at_a_time)
            _check_outputs(found, classifier)
        except Exception as error:  # the user's code runs here, and so do three libraries
            failure = error
        else:
            return found

    raise DepthguardError(
        f"the {role} cannot be exported ({root_cause(failure)}): "
        f"convert it to ONNX of opset {OPSET} or later yourself, and fit a guard on that file"
    ) from failure


def read_outputs(outputs: Tensor, classifier: Classifier) -> Tensor:
    """What the classifier makes of its graph's first output."""
    how = classifier.outputs

    return pooled(outputs) if how.features else as_logits(outputs, how.probabilities)


def weight_bytes(classifier: Classifier) -> int:
    model = classifier.model
    if isinstance(model, Runtime):
        return cast("OnnxModel", model).graph.proto.ByteSize()

    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _from_file(classifier: Classifier, layers: Sequence[str], one_at_a_time: bool) -> ModelGraphs:
    model = cast("OnnxModel", classifier.model)
    x = pattern_images(classifier.preprocessing.shape)
    feed = replace(model.feed(x), most_images=1) if one_at_a_time else model.feed(x)

    # A name that holds a dot is given as a position.
    name = classifier.profile(x.shape[1:]).chosen

    tensors = [model.graph.tensor_of(name), *(model.graph.tensors[layer] for layer in layers)]
    plain = with_free_batch(model.graph.giving(tensors[:1]), tensors[:1], feed, x)
    tapped = with_free_batch(model.graph.giving(tensors), tensors, feed, x) if layers else plain

    return ModelGraphs(plain, tapped, layers, batched(feed), taps_change_outputs=model.is_coarse)


def _from_module(classifier: Classifier, layers: Sequence[str], one_at_a_time: bool) -> ModelGraphs:
    x = pattern_images(classifier.preprocessing.shape)
    feed = Feed(classifier.backend.dtype, "NCHW", 1 if one_at_a_time else None, *x.shape[1:])
    profile = classifier.profile(x.shape[1:])

    def forward(inputs: Tensor) -> list[Tensor]:
        with tapping(classifier.model, dict.fromkeys(layers, torch.clone), profile.last_shapes) as tapped:
            returned = classifier.model(inputs.clone())

        outputs, *_ = find_candidates(
            returned, inputs.shape[0], profile.output, features=classifier.outputs.features
        ).values()
        return [outputs, *(tapped[name] for name in layers)]

    example = {"inputs": feed.as_input(x[: feed.batch or EXAMPLE_BATCH])}
    tensors = ["outputs", *(f"layer_{index}" for index in range(len(layers)))]
    is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in classifier.model.modules())
    tracer = trace_scripted if is_scripted else trace
    with classifier.in_use():
        proto = tracer(forward, example, tensors, free_batch=not one_at_a_time, weights=classifier.model)

    plain = with_free_batch(proto, tensors[:1], feed, x)
    tapped = with_free_batch(proto, tensors, feed, x) if layers else plain

    return ModelGraphs(plain, tapped, layers, feed)


def _check_outputs(found: ModelGraphs, classifier: Classifier) -> None:
    session = Session(found.plain.SerializeToString())
    images = pattern_images(classifier.preprocessing.shape)

    for x in (images[:1], images):
        (outputs,) = session(found.feed.as_input(classifier.inputs(x)))
        logits = read_outputs(outputs, classifier)
        expected = classifier.run_itself(x, {})[0]

        tolerance = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
        is_close = logits.isclose(expected, rtol=0, atol=tolerance, equal_nan=True)
        if logits.shape != expected.shape or not is_close.all():
            raise ValueError("its graph gives other outputs than it does")
