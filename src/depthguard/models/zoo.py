"""The papers' small networks. The shapes in a checkpoint settle the class count and the variant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from depthguard.models.preprocessing import Shape

State = Mapping[str, Tensor]


class LeNet5(nn.Sequential):
    """LeNet-5 for 28×28 digits, with the widths of AttackDist's Table 3."""

    def __init__(self, n_classes: int = 10) -> None:
        super().__init__()
        self.block1 = nn.Sequential(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
        self.block2 = nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2))
        self.hidden1 = nn.Sequential(nn.Flatten(), nn.Linear(400, 128), nn.ReLU())
        self.hidden2 = nn.Sequential(nn.Linear(128, 80), nn.ReLU())
        self.linear = nn.Linear(80, n_classes)


class ConvNet(nn.Sequential):
    """Carlini and Wagner's network for CIFAR-10, with the widths of AttackDist's Table 3."""

    def __init__(self, n_classes: int = 10) -> None:
        super().__init__()
        self.block1 = _double_convolution(3, 64)
        self.block2 = _double_convolution(64, 128)
        self.hidden1 = nn.Sequential(nn.Flatten(), nn.Linear(3200, 128), nn.ReLU(), nn.Dropout(0.5))
        self.hidden2 = nn.Sequential(nn.Linear(128, 128), nn.ReLU())
        self.linear = nn.Linear(128, n_classes)


def _double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
    )


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int, projection: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

        self.padding = (outputs - inputs) // 2
        self.downsample = None
        if projection and self.padding:
            self.downsample = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        out = F.relu(self.bn1(self.conv1(x)), inplace=True)
        out = self.bn2(self.conv2(out))

        if self.downsample is not None:
            x = self.downsample(x)
        elif self.padding:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))

        return F.relu(out + x, inplace=True)


class CifarResNet(nn.Module):
    """He et al. 2016, §4.2. A shortcut that changes shape pads with zeros, or projects."""

    def __init__(
        self,
        blocks: int,
        n_classes: int = 10,
        widths: tuple[int, ...] = (16, 32, 64),
        projection: bool = False,
        head: str = "linear",
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, widths[0], 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])

        self.stages = [f"layer{number + 1}" for number in range(len(widths))]
        self.head = head

        for stage, (inputs, width) in enumerate(pairwise((widths[0], *widths))):
            first = BasicBlock(inputs, width, 2 if stage else 1, projection)
            rest = [BasicBlock(width, width, 1, projection) for _ in range(blocks - 1)]
            self.add_module(self.stages[stage], nn.Sequential(first, *rest))

        self.pool = nn.AdaptiveAvgPool2d(1)
        self.add_module(head, nn.Linear(widths[-1], n_classes))

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(x)), inplace=True)
        for name in self.stages:
            x = getattr(self, name)(x)

        return getattr(self, self.head)(self.pool(x).flatten(1))


def _head_name(state: State) -> str:
    return "fc" if "fc.bias" in state else "linear"


def _n_classes(state: State) -> int:
    for key in ("linear.bias", "fc.bias"):
        if key in state:
            return len(state[key])

    return 10


def _resnet(blocks: int, state: State) -> nn.Module:
    projection = any(".downsample." in key for key in state)
    return CifarResNet(blocks, _n_classes(state), projection=projection, head=_head_name(state))


def _resnet18(state: State) -> nn.Module:
    return CifarResNet(2, _n_classes(state), (64, 128, 256, 512), projection=True, head=_head_name(state))


@dataclass(frozen=True)
class Architecture:
    """How to build a network for a checkpoint, and the input that it takes."""

    build: Callable[[State], nn.Module]
    shape: Shape


ZOO = {
    "lenet5": Architecture(lambda state: LeNet5(_n_classes(state)), (1, 28, 28)),
    "convnet": Architecture(lambda state: ConvNet(_n_classes(state)), (3, 32, 32)),
    "resnet18": Architecture(_resnet18, (3, 32, 32)),
    "resnet20": Architecture(partial(_resnet, 3), (3, 32, 32)),
    "resnet32": Architecture(partial(_resnet, 5), (3, 32, 32)),
    "resnet44": Architecture(partial(_resnet, 7), (3, 32, 32)),
    "resnet56": Architecture(partial(_resnet, 9), (3, 32, 32)),
    "resnet110": Architecture(partial(_resnet, 18), (3, 32, 32)),
}
