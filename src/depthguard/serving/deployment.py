"""The HTTP service as a Ray Serve deployment."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from depthguard.errors import DepthguardError, import_extra
from depthguard.guard.guard import Guard
from depthguard.serving.settings import Settings, environment_token


def ray_deployment(
    load_guard: Callable[[], Guard],
    *,
    name: str = Settings.name,
    labels_only: bool = Settings.labels_only,
    max_body_mb: int = Settings.max_body_mb,
    max_images: int = Settings.max_images,
    max_pixels: int = Settings.max_pixels,
    max_queue: int = Settings.max_queue,
) -> Any:
    """A ``ray.serve.Deployment`` of the service that ``depthguard serve`` runs, with the same options.

    Each replica calls ``load_guard`` once. Set replicas and resources with ``.options(...)``, and give
    ``.bind()`` to ``serve.run``.
    """
    if not callable(load_guard):
        raise DepthguardError(
            f"got a {type(load_guard).__name__}: give a function that returns the guard, "
            "such as lambda: depthguard.Guard.load(path)"
        )
    settings = Settings(name, labels_only, max_body_mb, max_images, max_pixels, max_queue)
    serve = import_extra("ray.serve", "ray")

    def build() -> Any:
        from depthguard.serving.app import build_app

        # The token may be set where the deployment is built, or only on the cluster's nodes.
        return build_app(load_guard(), replace(settings, token=settings.token or environment_token()))

    # Ray's defaults let five requests reach a replica, too few to batch, and queue the rest without bound.
    limits = {"max_ongoing_requests": min(max_images, max_queue), "max_queued_requests": max_queue}
    return serve.deployment(serve.ingress(build)(), name=name, **limits)
