"""``depthguard serve``."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from depthguard.cli.model_options import ModelFlags, takes_model
from depthguard.cli.options import GuardFile
from depthguard.cli.terminal import complain, say
from depthguard.errors import import_extra
from depthguard.serving.reloading import hangups
from depthguard.serving.settings import Settings

if TYPE_CHECKING:
    from depthguard.api.guard import Guard


@takes_model
def serve(
    model: ModelFlags,
    guard: GuardFile,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    name: Annotated[str, typer.Option(help="The model's name in /v2/models/NAME.")] = Settings.name,
    fpr: Annotated[float | None, typer.Option(help="Override the guard's false-alarm rate.")] = None,
    labels_only: Annotated[
        bool, typer.Option("--labels-only", help="Give no scores, even with the token.")
    ] = False,
    allow_anyone: Annotated[
        bool, typer.Option("--allow-anyone", help="Listen off loopback without a token.")
    ] = False,
    max_body_mb: Annotated[int, typer.Option(min=1, help="MiB in a request.")] = Settings.max_body_mb,
    max_images: Annotated[int, typer.Option(min=1, help="Images in a request.")] = Settings.max_images,
    max_pixels: Annotated[int, typer.Option(min=1, help="Pixels in a request.")] = Settings.max_pixels,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Images that may await an answer; more get 503.")
    ] = Settings.max_queue,
    log: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each verdict, and images to review, here.")
    ] = None,
    log_mb: Annotated[int, typer.Option(min=1, help="MiB of verdicts to keep.")] = Settings.log_mb,
    log_images_mb: Annotated[
        int, typer.Option(min=1, help="MiB of images to keep.")
    ] = Settings.log_images_mb,
    log_originals: Annotated[
        bool, typer.Option(help="Keep files as they were sent, beside what the model saw.")
    ] = Settings.log_originals,
    monitor: Annotated[
        bool, typer.Option("--monitor", help="Mark queries that probe the model, across requests.")
    ] = False,
    history: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keeps the monitor's history. By default it is in --log's folder."),
    ] = None,
    history_size: Annotated[
        int, typer.Option(min=100, help="Queries that the monitor remembers.")
    ] = Settings.history_size,
    history_hours: Annotated[
        float, typer.Option(help="How long it remembers each.")
    ] = Settings.history_hours,
    client_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="The header in which your proxy names the client.")
    ] = None,
    tenant_header: Annotated[
        str | None, typer.Option(metavar="NAME", help="Likewise the tenant. Each has its own history.")
    ] = None,
) -> None:
    """Check images over HTTP, by the Open Inference Protocol or as uploaded files.

    If DEPTHGUARD_TOKEN is set, requests must carry it as a bearer token. If not, answers hold no scores.
    SIGHUP loads GUARD again.
    """
    settings = Settings(
        name=name,
        labels_only=labels_only,
        max_body_mb=max_body_mb,
        max_images=max_images,
        max_pixels=max_pixels,
        max_queue=max_queue,
        log=log,
        log_mb=log_mb,
        log_images_mb=log_images_mb,
        log_originals=log_originals,
        monitor=monitor,
        history=history,
        history_size=history_size,
        history_hours=history_hours,
        client_header=client_header,
        tenant_header=tenant_header,
    )

    def load_guard() -> "Guard":
        loaded = model.guard(guard)
        if fpr is not None:
            loaded.fpr = fpr

        return loaded

    with hangups() as on_hangup:
        _run(load_guard, settings, host, port, allow_anyone, on_hangup)


def _run(
    load_guard: Callable[[], "Guard"],
    settings: Settings,
    host: str,
    port: int,
    allow_anyone: bool,
    on_hangup: Callable[[Callable[[], None]], None],
) -> None:
    for module in ("starlette", "uvicorn", "cloudpickle", "msgspec", "prometheus_client", "python_multipart"):
        import_extra(module, "serve")
    from depthguard.serving.app import build_app
    from depthguard.serving.reloading import release_old_guard
    from depthguard.serving.server import listen, run

    def reload() -> None:
        checker = app.state.reload(load_guard)
        if checker is not None:
            release_old_guard()
            with suppress(OSError):  # SIGHUP also comes when the terminal has closed
                complain(f"Reloaded: the guard's checksum is {checker.checksum}")

    def announce(url: str) -> None:
        say(f"Serving {settings.name!r} at {url}")
        if settings.monitor and settings.history is None and settings.log is None:
            complain("The monitor's history will end with this process. --history FILE keeps it.")
        on_hangup(reload)

    # The port first: a model can take long to load. Clients that come early wait for it.
    with listen(host, port, loopback_only=settings.token is None and not allow_anyone) as listener:
        app = build_app(load_guard(), settings)
        run(app, listener, announce)
