"""A collection of images that is read only as it is used."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Shape
from depthguard.progress import track


@dataclass(frozen=True)
class ImageSet:
    read: Callable[[Tensor], Tensor]  # row numbers to float N×C×H×W images
    rows: Tensor
    shape: Shape
    labels: Tensor | None = None  # on the CPU, like `rows` and `sources`
    # The identity (`image_ids`) of the clean image that each row is, or was made from.
    sources: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, labels: Tensor | None = None, sources: Tensor | None = None) -> "ImageSet":
        """Wrap checked float images."""
        return cls(x.__getitem__, torch.arange(len(x)), (x.shape[1], x.shape[2], x.shape[3]), labels, sources)

    @classmethod
    def join(cls, parts: Sequence["ImageSet"]) -> "ImageSet":
        owners = torch.cat([torch.full((len(part),), i) for i, part in enumerate(parts)])
        inner = torch.cat([part.rows for part in parts])

        def read(rows: Tensor) -> Tensor:
            x = torch.empty(len(rows), *parts[0].shape)
            for owner in owners[rows].unique().tolist():
                mine = owners[rows] == owner
                x[mine] = parts[owner].read(inner[rows[mine]]).cpu()
            return x

        labels, sources = _join([p.labels for p in parts]), _join([p.sources for p in parts])
        return cls(read, torch.arange(len(inner)), parts[0].shape, labels, sources)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Tensor | slice) -> "ImageSet":
        labels, sources = (None if v is None else v[which] for v in (self.labels, self.sources))
        return replace(self, rows=self.rows[which], labels=labels, sources=sources)

    @property
    def y(self) -> Tensor:
        """The labels of a set that is known to have them."""
        assert self.labels is not None
        return self.labels

    @property
    def ids(self) -> Tensor:
        """The sources of a set that is known to have them."""
        assert self.sources is not None
        return self.sources

    def load(self, device: torch.device | str = "cpu") -> Tensor:
        return self.read(self.rows).to(device) if len(self) else torch.empty(0, *self.shape, device=device)

    def chunks(self, size: int, description: str | None = None) -> Iterator["ImageSet"]:
        starts = range(0, len(self), size)
        for start in track(starts, description, math.ceil(len(self) / size)) if description else starts:
            yield self[start : start + size]

    def batches(self, classifier: Classifier, description: str | None = None) -> Iterator[Tensor]:
        """The images on the model's device, in batches of the size that suits it."""
        for chunk in self.chunks(classifier.profile(self.shape).batch_size, description):
            yield chunk.load(classifier.device)

    def map(
        self, function: Callable[[Tensor], Tensor], classifier: Classifier, description: str | None = None
    ) -> Tensor:
        """``function`` of each batch, joined. The set must not be empty."""
        return torch.cat([function(x) for x in self.batches(classifier, description)])


def _join(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present) if len(present) == len(parts) else None
