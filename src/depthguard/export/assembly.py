"""One graph from images to verdicts: the traced guard, with its models' graphs put in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from onnx import ModelProto, helper
from torch import Tensor

from depthguard.errors import DepthguardError
from depthguard.export import graphs
from depthguard.export.chunks import in_chunks
from depthguard.export.folding import folded, tuned_witness
from depthguard.export.model_graphs import ModelGraphs, model_graphs, read_outputs
from depthguard.export.runtime import Session
from depthguard.export.substitutes import Substitutes
from depthguard.export.tracing import EXAMPLE_BATCH, root_cause, trace
from depthguard.export.verdicts import INPUT, CalibrationTable, output_names, verdicts
from depthguard.guard.fitted import FittedGuard
from depthguard.models.backend import Backend
from depthguard.models.classifier import Classifier
from depthguard.models.guarded import guarded
from depthguard.models.layers import Tap

# From the owner of a graph's weights, the graph and its input, to its outputs.
Ask = Callable[[str, ModelProto, Tensor], list[Tensor]]

# From images, and a way to run the models on them, to the verdicts.
Check = Callable[[Tensor, Ask], tuple[Tensor, ...]]


@dataclass
class Placeholder:
    """What the detector is given for a classifier while it is traced.

    Each run of the model becomes an output of the traced graph, its question, and some inputs, the answers.
    The model's own graph is then put in between.
    """

    role: str
    classifier: Classifier
    graphs: ModelGraphs
    ask: Ask
    witness: "Placeholder | None" = None

    @property
    def backend(self) -> Backend:
        return self.classifier.backend

    @property
    def protected(self) -> tuple[int, ...]:
        return guarded(self.classifier).protected

    def decided(self, logits: Tensor) -> Tensor:
        return guarded(self.classifier).decided(logits)

    def __call__(self, x: Tensor) -> Tensor:
        return self.run(x, {})[0]

    def run(self, x: Tensor, taps: Mapping[str, Tap]) -> tuple[Tensor, dict[str, Any]]:
        graphs = self.graphs

        if taps and graphs.taps_change_outputs:
            # With weights of its own, as the runtime would merge two runs on the same weights.
            _, *layers = self._outputs(f"tapped_{self.role}", graphs.tapped, x)
            (outputs,) = self._outputs(self.role, graphs.plain, x)
        else:
            outputs, *layers = self._outputs(self.role, graphs.tapped if taps else graphs.plain, x)

        tapped = {name: tap(layers[graphs.layers.index(name)]) for name, tap in taps.items()}
        return self.decided(read_outputs(outputs, self.classifier)), tapped

    def _outputs(self, owner: str, graph: ModelProto, x: Tensor) -> list[Tensor]:
        return self.ask(owner, graph, self.graphs.feed.as_input(self.classifier.inputs(x)))


@dataclass(frozen=True)
class Run:
    """One run of a model, with the names that its tensors have in the traced graph."""

    owner: str
    graph: ModelProto
    question: str
    answers: dict[str, Tensor]  # with an example of each


def assemble(guard: FittedGuard, rate: float, chunk: int) -> ModelProto:
    check = _traceable_check(guard, rate)
    images = torch.zeros(EXAMPLE_BATCH, *guard.classifier.preprocessing.shape)

    try:
        runs = _rehearse(check, images)
        whole = _with_models(_trace_without_models(check, images, runs, output_names(guard, rate)), runs)
    except Exception as error:  # the libraries' errors share no other base
        raise DepthguardError(
            f"the guard cannot be written as ONNX ({root_cause(error)}): upgrade torch, onnx and onnxscript"
        ) from error

    return in_chunks(whole, chunk)


def _traceable_check(guard: FittedGuard, rate: float) -> Check:
    model = guard.classifier
    witness = tuned_witness(guard)

    of_model = model_graphs(model, guard.detector.describe().get("layers", []))
    of_witness = witness and model_graphs(witness, [], "witness")
    detector = replace(guard, detector=folded(guard.detector)).scorer
    table = CalibrationTable.of(guard.calibration, rate)
    disputes = guard.disputes_at(rate)
    dispute_table = CalibrationTable.of(disputes, rate) if disputes else None

    def check(images: Tensor, ask: Ask) -> tuple[Tensor, ...]:
        placeholder = Placeholder("model", model, of_model, ask)
        if witness and of_witness:
            placeholder.witness = Placeholder("witness", witness, of_witness, ask)

        with Substitutes():
            return verdicts(detector, cast(Classifier, placeholder), table, dispute_table, images)

    return check


def _rehearse(check: Check, images: Tensor) -> list[Run]:
    """Score real tensors, to learn which runs the detector asks for.

    This also fills whatever the detector caches, which the trace would fill with tensors that hold nothing.
    """
    runs: list[Run] = []

    def ask(owner: str, graph: ModelProto, question: Tensor) -> list[Tensor]:
        answers = Session(graph.SerializeToString())(question)
        named = {f"answer_{len(runs)}_{index}": answer for index, answer in enumerate(answers)}
        runs.append(Run(owner, graph, f"question_{len(runs)}", named))

        return answers

    check(images, ask)
    return runs


def _trace_without_models(check: Check, images: Tensor, runs: list[Run], outputs: list[str]) -> ModelProto:
    def function(x: Tensor, *answers: Tensor) -> list[Tensor]:
        unused = iter(answers)
        questions = []

        def ask(owner: str, graph: ModelProto, question: Tensor) -> list[Tensor]:
            questions.append(question)
            return [next(unused) for _ in graph.graph.output]

        found = check(x, ask)
        return [*found, *questions]

    inputs = {INPUT: images}
    for run in runs:
        inputs |= run.answers

    return trace(function, inputs, [*outputs, *(run.question for run in runs)], free_batch=True)


def _with_models(traced: ModelProto, runs: list[Run]) -> ModelProto:
    opset = max(graphs.opset_of(model) for model in (traced, *(run.graph for run in runs)))
    whole = graphs.upgraded(traced, opset)
    for run in runs:
        graphs.embed(whole, graphs.upgraded(run.graph, opset), run.owner, run.question, list(run.answers))

    whole = graphs.tidied(whole)
    whole.ir_version = helper.find_min_ir_version_for(whole.opset_import, ignore_unknown=True)

    return whole
