"""What a history says of the images that it is shown."""

from dataclasses import dataclass
from typing import Any

import numpy as np

LINKS = "links"  # the image belongs to a cluster of near-duplicates that is probing
CLIENT = "client"  # it does not, but its client is marked


@dataclass(frozen=True)
class Marks:
    """One entry for each image. Only ``probing`` may be shown to whoever sent it."""

    probing: np.ndarray
    test: np.ndarray  # LINKS, CLIENT, or "" where there is no mark
    cluster: np.ndarray  # a positive id, marked or not; an image like no other starts a cluster
    reading: np.ndarray  # which of the image's readings is in that cluster

    def cells(self, query: int) -> dict[str, Any]:
        """For that query's row."""
        return {
            "probing": bool(self.probing[query]),
            "marked_by": self.test[query] or None,
            "cluster": int(self.cluster[query]),
        }
