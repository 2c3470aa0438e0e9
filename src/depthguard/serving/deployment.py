"""The HTTP service as a Ray Serve deployment."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from depthguard.api.guard import Guard
from depthguard.errors import DepthguardError, import_extra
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
    log: str | os.PathLike[str] | None = None,
    log_mb: int = Settings.log_mb,
    log_images_mb: int = Settings.log_images_mb,
    log_originals: bool = Settings.log_originals,
    monitor: bool = Settings.monitor,
    history: str | os.PathLike[str] | None = None,
    history_size: int = Settings.history_size,
    history_hours: float = Settings.history_hours,
    client_header: str | None = None,
    tenant_header: str | None = None,
) -> Any:
    """The service that ``depthguard serve`` runs, as a Ray Serve deployment. It needs the ``ray`` extra.

    The limits hold for each replica. If DEPTHGUARD_TOKEN is set here, or else in the replica, requests
    must carry it as a bearer token. If not, answers hold no scores.

    Args:
        load_guard: Returns the fitted guard. Each replica calls it once.
        name: The model's name in ``/v2/models/NAME``, and the deployment's name.
        labels_only: Return the label and the verdicts, but no score or second label, even with the token.
        max_body_mb: MiB in a request, after decompression.
        max_images: Images in a request, and in a batch.
        max_pixels: Pixels in a request, over all its images.
        max_queue: Images that may await an answer. More get the status 503.
        log: A folder for verdicts and flagged images, on each replica's node. Replicas may share it.
        log_mb: MiB of verdicts to keep there.
        log_images_mb: MiB of images and files to keep there.
        log_originals: False keeps only what the model saw, and no file as it was sent.
        monitor: Mark queries that probe the model. All replicas share one history, in a named actor.
        history: A file that keeps the history, which every node must reach. By default it is in ``log``.
        history_size: Queries that the monitor remembers.
        history_hours: How long it remembers each.
        client_header: The header in which your proxy names the client, for the log and the monitor.
        tenant_header: Likewise the tenant. Images are only compared within one.

    Returns:
        A ``ray.serve.Deployment``. Set its replicas and resources with ``.options(...)``.

    Example:
        >>> deployment = dg.ray_deployment(lambda: dg.Guard.load("/models/guard.safetensors"))
        >>> ray.serve.run(deployment.options(num_replicas=4).bind())
    """
    if not callable(load_guard):
        raise DepthguardError(
            f"got a {type(load_guard).__name__}: give a function that returns the guard, "
            "such as lambda: depthguard.Guard.load(path)"
        )

    settings = Settings(
        name=name,
        labels_only=labels_only,
        max_body_mb=max_body_mb,
        max_images=max_images,
        max_pixels=max_pixels,
        max_queue=max_queue,
        log=None if log is None else Path(log).absolute(),
        log_mb=log_mb,
        log_images_mb=log_images_mb,
        log_originals=log_originals,
        monitor=monitor,
        history=None if history is None else Path(history).absolute(),
        history_size=history_size,
        history_hours=history_hours,
        client_header=client_header,
        tenant_header=tenant_header,
    )

    serve = import_extra("ray.serve", "ray")

    def build() -> Any:
        from depthguard.serving.app import build_app
        from depthguard.serving.shared_store import SharedStore

        store = SharedStore(settings, serve.get_replica_context().app_name) if monitor else None

        # The token may be set where the deployment is built, or only on the cluster's nodes.
        token = settings.token or environment_token()
        app = build_app(load_guard(), replace(settings, token=token), store)
        app.add_middleware(_without_forwarded_address)

        return app

    class Replica(serve.ingress(build)()):  # type: ignore[misc]
        async def check_health(self) -> None:
            if not await self.app.state.is_ready():
                raise RuntimeError("the guard fails on its trial image")

    # Ray's defaults let five requests reach a replica, too few to batch, and queue the rest without bound.
    limits = {"max_ongoing_requests": min(max_images, max_queue), "max_queued_requests": max_queue}
    return serve.deployment(Replica, name=name, **limits)


def _without_forwarded_address(app: Any) -> Any:
    """Serve's proxy may have taken the address from X-Forwarded-For, which any sender can write."""

    async def call(scope: Any, receive: Any, send: Any) -> None:
        if b"x-forwarded-for" in dict(scope.get("headers", ())):
            scope["client"] = None
        await app(scope, receive, send)

    return call
