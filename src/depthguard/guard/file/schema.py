"""The keys under which each class is stored, in the current version of the format.

The keys belong to the format, and the fields to the code. When a field is renamed, its key stays: ``"old"``
becomes ``old="new"`` here. Any other change to a line needs a step in ``migrations.py``.
"""

from dataclasses import dataclass, fields

from depthguard.detectors.attackdist import AttackDist
from depthguard.detectors.baselines.activations import Pooling
from depthguard.detectors.baselines.dropout import Thinning
from depthguard.detectors.baselines.joint_tests import JointTests
from depthguard.detectors.baselines.jtla import Embedding, Jtla, Neighbourhoods
from depthguard.detectors.baselines.kd import KernelDensity
from depthguard.detectors.baselines.kd_bu import KdBu
from depthguard.detectors.baselines.lid import LayerDimension, Lid
from depthguard.detectors.baselines.mahalanobis import LayerDistance, Mahalanobis
from depthguard.detectors.baselines.mc_dropout import McDropout
from depthguard.detectors.baselines.nss import Nss
from depthguard.detectors.baselines.separators import SupportVectors
from depthguard.detectors.baselines.softmax import Softmax
from depthguard.detectors.baselines.tied_gaussians import TiedGaussians
from depthguard.detectors.fusion.combined_tests import CombinedTests
from depthguard.detectors.fusion.combiner import Combiner
from depthguard.detectors.fusion.detector import Fusion, FusionClean
from depthguard.detectors.fusion.dispute import Dispute
from depthguard.detectors.fusion.feedback import FeedbackEffect
from depthguard.detectors.fusion.groups.backbone import Backbone
from depthguard.detectors.fusion.groups.confidence import Confidence
from depthguard.detectors.fusion.groups.counter import Counter
from depthguard.detectors.fusion.groups.depth import BlockDepth, Depth
from depthguard.detectors.fusion.groups.pixels import Pixels
from depthguard.detectors.fusion.groups.texture import Texture
from depthguard.detectors.fusion.groups.tones import Tones
from depthguard.detectors.fusion.groups.views import View, Views
from depthguard.detectors.fusion.groups.witness import Witness
from depthguard.detectors.fusion.held_out import HeldOut
from depthguard.detectors.fusion.mlp_ensemble import MlpEnsemble
from depthguard.detectors.fusion.novelty import Novelty
from depthguard.detectors.fusion.patches import PatchBasis
from depthguard.detectors.fusion.pixel_network import PixelNetwork
from depthguard.detectors.fusion.signals import Signals
from depthguard.detectors.fusion.stages import Gate
from depthguard.detectors.hamper import Hamper, LayerDepth
from depthguard.guard.fitted import Disputes, ModelFacts, PerClass, Record
from depthguard.models.backend import Source
from depthguard.models.fine_tuned import WeightChange
from depthguard.models.hub_resizing import HfProcessor, TimmTransform
from depthguard.models.outputs import Outputs
from depthguard.models.picture_functions import OwnFunction
from depthguard.models.preprocessing import Preprocessing
from depthguard.models.resizing import BuiltIn, CentralWindow
from depthguard.numerics.halfspaces import Halfspaces
from depthguard.numerics.linear_head import LinearHead
from depthguard.numerics.neighbours import Bank
from depthguard.numerics.projections import Projection
from depthguard.numerics.regression import Linear
from depthguard.numerics.tails import TailProbability


@dataclass(frozen=True)
class StoredKeys:
    fields: dict[str, str]  # for each key in the file, the field that holds its value
    tag: str | None = None  # tells the class from the others that the same place may hold


def keys(*same: str, **renamed: str) -> StoredKeys:
    """Keys that are named as their fields are, and then ``key="field"`` for those that are not."""
    return StoredKeys({key: key for key in same} | renamed)


def tagged(tag: str, layout: StoredKeys) -> StoredKeys:
    return StoredKeys(layout.fields, tag)


_FUSION = keys(
    "signals",
    "trained_on",
    "left_out",
    "families",
    "edits",
    "held_out",
    "gates",
    "feedback",
    "dispute",
    judge="combiner",
)

SCHEMA: dict[type, StoredKeys] = {
    # The record
    Record: keys(
        "spec",
        "fpr",
        "seed",
        "model",
        "calibration",
        "images",
        "per_class",
        "witness",
        "likeness",
        "uneven",
        "protected",
        "cutoff",
        "disputes",
        "several_readings",
    ),
    Disputes: keys("tails", "right", "wrong"),
    PerClass: keys("labels", "fewest"),
    ModelFacts: keys(
        "fingerprint",
        "n_classes",
        "classes",
        "preprocessing",
        "source",
        "accuracy",
        "outputs",
        probes="patterns",
    ),
    Outputs: keys("name", "probabilities", "features"),
    Preprocessing: keys("mean", "std", "channels", "size", "resize", "bits", "bgr"),
    BuiltIn: tagged("built-in", keys("mode", "interpolation")),
    CentralWindow: tagged(
        "window", keys("share", "interpolation", "margin_rounds_down", "crops_every_file", "takes_arrays")
    ),
    OwnFunction: tagged("function", keys("name", "by_colours", probes="patterns")),
    HfProcessor: tagged("transformers", keys("settings", "mode", probes="patterns")),
    TimmTransform: tagged("timm", keys("settings", "mode", probes="patterns")),
    Source: keys("name", "weights"),
    # Parts that several detectors share
    Bank: keys("centre", "points"),
    Halfspaces: keys("cuts", "left", "sizes", "spread"),
    Linear: keys("weight", "centre", "bias"),
    Pooling: keys("size", "rectify"),
    Projection: keys("count", "dense", "signs", "left", "right"),
    # fusion and fusion-clean
    Fusion: _FUSION,
    FusionClean: _FUSION,
    Signals: keys("basis", "groups"),
    PatchBasis: keys("filters", "variances"),
    Confidence: tagged("confidence", keys()),
    Depth: tagged("depth", keys("blocks")),
    BlockDepth: keys("centre", "whitening", "means", "projection", "halfspaces"),
    Texture: tagged("texture", keys("whitening")),
    Tones: tagged("tones", keys()),
    Views: tagged("views", keys("views")),
    View: keys("strength", "warp"),
    Counter: tagged("counter", keys("steps", "scales")),
    Pixels: tagged("pixels", keys("network")),
    PixelNetwork: keys("weights", "biases"),
    Witness: tagged("witness", keys("identity")),
    Backbone: tagged("backbone", keys("shape", "head", "centre", "directions", "protected", "changes")),
    WeightChange: keys("left", "right"),
    Dispute: keys("centre", "scale", "tests"),
    LinearHead: keys("weight", "bias"),
    FeedbackEffect: keys("rate", "counts"),
    Gate: keys("n_groups", "combiner", "cut"),
    Combiner: keys("centre", "scale", "novelty", panel="tests"),
    Novelty: keys("whitening", "bank"),
    CombinedTests: keys("ensembles", "support", "tails", "shares"),
    HeldOut: keys("caught", "scores"),
    MlpEnsemble: keys("weights", "biases"),
    TailProbability: keys("knots", "heights"),
    # hamper
    Hamper: keys("layers", "combination", "aware", "families"),
    LayerDepth: keys("projection", "halfspaces"),
    # attackdist
    AttackDist: keys("attack", "options", "key", "two_sided", "mean", "deviation", "quantiles"),
    # softmax
    Softmax: keys(),
    # kd, mc-dropout and kd-bu
    KernelDensity: keys("layer", "pooling", "bank", "labels", "bandwidth"),
    McDropout: keys("thinning", "passes", "added"),
    Thinning: keys("rates", "key"),
    KdBu: keys("combination", "families", "density", "dropout"),
    # lid
    Lid: keys("combination", "families", "layers"),
    LayerDimension: keys("pooling", "bank", "k"),
    # mahalanobis
    Mahalanobis: keys("combination", "families", "layers", "step"),
    LayerDistance: keys("pooling", "gaussians"),
    TiedGaussians: keys("centre", "whitening", "means"),
    # nss
    Nss: keys("machine", "families"),
    SupportVectors: keys("centre", "radius", "vectors", "weights", "bias", "gamma", "cost"),
    # jtla
    Jtla: keys("layers", "neighbourhoods", "given_predicted", "given_true"),
    Embedding: keys("pooling", "centre", "axes"),
    Neighbourhoods: keys("banks", "labels", "n_classes", "k"),
    JointTests: keys("log_shares", "nulls"),
}

# Keys that a file may leave out, as no verdict depends on them. They then hold null.
OPTIONAL = {(Record, "likeness")}


def layout_of(kind: type) -> StoredKeys:
    """A plug-in's dataclass has no line above, and is stored under its own names."""
    if kind in SCHEMA:
        return SCHEMA[kind]

    names = [field.name for field in fields(kind) if field.init]
    return tagged(kind.__name__, keys(*names))
