"""Step 4: a collection of images that is read in batches, and only as it is used."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from depthguard.models.classifier import Classifier
from depthguard.models.preprocessing import Shape
from depthguard.progress import track


def _no_file(row: int) -> None:
    return None


@dataclass(frozen=True)
class ImageSet:
    """Row numbers, and a function that reads them. Indexing gives a subset, and reads nothing."""

    read: Callable[[Tensor], Tensor]  # row numbers to float N×C×H×W images
    rows: Tensor
    shape: Shape
    labels: Tensor | None = None  # on the CPU, like `rows` and `sources`
    # The identity (`image_ids`) of the clean image that each row is, or was made from.
    sources: Tensor | None = None
    # A row number to the file or picture that it is read from, or None for an array.
    file: Callable[[int], Any] = _no_file

    @classmethod
    def of(cls, x: Tensor, labels: Tensor | None = None, sources: Tensor | None = None) -> "ImageSet":
        """Wrap checked float images."""
        shape = (x.shape[1], x.shape[2], x.shape[3])
        return cls(x.__getitem__, torch.arange(len(x)), shape, labels, sources)

    @classmethod
    def join(cls, sets: Sequence["ImageSet"]) -> "ImageSet":
        """One set after another. Labels and sources are kept if every set has them."""
        shape = sets[0].shape
        owners = torch.cat([torch.full((len(images),), index) for index, images in enumerate(sets)])
        rows_in_owner = torch.cat([images.rows for images in sets])

        def read(rows: Tensor) -> Tensor:
            x = torch.empty(len(rows), *shape)
            for owner in owners[rows].unique().tolist():
                owned = owners[rows] == owner
                x[owned] = sets[owner].read(rows_in_owner[rows[owned]]).cpu()
            return x

        def file(row: int) -> Any:
            return sets[int(owners[row])].file(int(rows_in_owner[row]))

        labels = _join_if_complete([images.labels for images in sets])
        sources = _join_if_complete([images.sources for images in sets])

        return cls(read, torch.arange(len(owners)), shape, labels, sources, file)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Tensor | slice) -> "ImageSet":
        labels = None if self.labels is None else self.labels[which]
        sources = None if self.sources is None else self.sources[which]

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
        """All the images at once."""
        if not len(self):
            return torch.empty(0, *self.shape, device=device)

        return self.read(self.rows).to(device)

    def chunks(self, size: int, description: str | None = None) -> Iterator["ImageSet"]:
        """Consecutive subsets. With a ``description``, progress is reported under it."""
        starts: Iterable[int] = range(0, len(self), size)
        if description:
            starts = track(starts, description, math.ceil(len(self) / size))

        for start in starts:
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


def _join_if_complete(columns: Sequence[Tensor | None]) -> Tensor | None:
    present = [column for column in columns if column is not None]
    return torch.cat(present) if len(present) == len(columns) else None
