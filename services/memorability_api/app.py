"""The API role."""

import logging
import socket
import threading
from collections import Counter
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI, Security
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles

from memorability_api.background import start_background
from memorability_api.context import Context
from memorability_api.failures import RESPONSES, install_error_handlers
from memorability_api.guard import Guard
from memorability_api.openapi import add_bodies
from memorability_api.report import WEB_DIR
from memorability_api.routes import (
    batches,
    downloads,
    follow_ups,
    health,
    jobs,
    library,
    play,
    session,
    studies,
)
from memorability_core.api_keys import ApiKeyRepository
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.main_key import ensure_main_key, get_key_path, register_service
from memorability_core.progress_bar import stderr
from memorability_core.release import VERSION
from memorability_core.settings import Settings

log = logging.getLogger(__name__)
_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; "
    "base-uri 'none'; frame-ancestors 'none'"
)
_PAGES = {
    "/": "index.html",
    "/docs": "docs.html",
    "/studies": "studies.html",
    "/play/{study_id}": "play.html",
}


def _page(name: str) -> Callable[[], FileResponse]:
    return lambda: FileResponse(WEB_DIR / name, headers={"Content-Security-Policy": _POLICY})


def create_app(settings: Settings) -> FastAPI:
    # FastAPI's own /docs loads scripts from a CDN into the origin that holds the API key.
    app = FastAPI(
        title="memorability",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = service = Context(settings)
    app.state.refusals = Counter()
    app.add_middleware(
        Guard, settings=settings, main_key=ensure_main_key(settings), keys=ApiKeyRepository(service.store)
    )
    install_error_handlers(app)
    described_key = [Security(HTTPBearer(auto_error=False))]
    for router in (part.router for part in (jobs, follow_ups, downloads, library, batches, studies, session)):
        app.include_router(router, responses=RESPONSES, dependencies=described_key)
    # Participants' files are under /play too, so that a proxy can publish that folder alone.
    for folder in ("/static", "/play/static"):
        app.mount(folder, StaticFiles(directory=WEB_DIR))
    app.include_router(health.metrics_router, responses=RESPONSES, dependencies=described_key)
    for router in (play.router, health.router):
        app.include_router(router, responses=RESPONSES)
    for path, name in _PAGES.items():
        app.add_api_route(path, _page(name), include_in_schema=False)
    add_bodies(app)
    return app


def listen(settings: Settings) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise MemorabilityError(
            ErrorCode.INVALID_SETTING,
            f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
            "Choose another --port or --host.",
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def announce_generated_key(settings: Settings) -> None:
    if settings.api_key:
        return
    if not settings.is_exposed:
        log.info("The main API key is in %s.", get_key_path(settings))
        return
    key, url = ensure_main_key(settings), f"http://127.0.0.1:{settings.port}"
    stderr.print(
        f"Others can reach this service, so it needs a key. It is kept in {get_key_path(settings)}. "
        f"Open {url}/#key={key} or run:\n"
        f'  curl -H "Authorization: Bearer {key}" -H "Prefer: wait=60" -F file=@clip.mp4 {url}/v1/jobs'
    )


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=5, server_header=False
    )
    return uvicorn.Server(config)


def run_api(settings: Settings) -> None:
    # Clients can find the key before the slow start-up, as their requests already wait on the listener.
    ensure_main_key(settings)
    with listen(settings) as listener, register_service(settings):
        app = create_app(settings)
        announce_generated_key(settings)
        start_background(app.state.context, threading.Event())
        log.info("Listening on %s:%d.", settings.host, settings.port)
        create_server(app).run([listener])
