"""Who may ask: the API keys, and the Host and Origin checks that keep other sites' pages out."""

import re
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders, QueryParams
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from memorability_api.failures import error_response
from memorability_api.tickets import MEDIA_PATH, admits, issue_ticket
from memorability_core.api_keys import ApiKeyRepository, is_anonymous_access_allowed
from memorability_core.errors import ErrorCode, MemorabilityError, create_invalid_request_error
from memorability_core.settings import Settings, is_loopback

_PUBLIC = ("/", "/healthz", "/readyz", "/docs", "/openapi.json", "/studies")
_PUBLIC_FOLDERS = ("/static/", "/play/")
# All that a request with no key can ever reach. A proxy can look exactly like a local client, so nothing here
# may list or search. Studies are absent because their ids are in the participants' links.
_ANONYMOUS_ROUTES = re.compile(r"POST /v1/(jobs|batches|compare)|GET /v1/models|\w+ /v1/(jobs|batches)/.+")
_FROM_A_PROXY = re.compile(r"via|forwarded.*|x-(forwarded|original|envoy).*|.*(real|client|connecting)-ip")
_ALWAYS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "X-Frame-Options": "DENY"}


@dataclass(frozen=True)
class Caller:
    owner: str | None = None  # The named key. The main key has none, and sees all.
    secret: str = field(default="", repr=False)  # Signs its tickets. Empty for a request with no key.

    @property
    def is_anonymous(self) -> bool:
        return not self.secret

    def sees(self, owner: str | None) -> bool:
        return self.owner in (None, owner)

    def ticket_query(self, job_id: str) -> str:
        named = f"&owner={self.owner}" if self.owner else ""
        return f"ticket={issue_ticket(self.secret, job_id)}{named}"


def _hostname(authority: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{authority}").hostname or ""
    return ""


def _looks_proxied(scope: Scope, headers: Headers) -> bool:
    """Only proxies still speak HTTP/1.0. Many show no sign at all, so this only keeps out some uploads."""
    return scope["http_version"] == "1.0" or any(map(_FROM_A_PROXY.fullmatch, headers))


def _refuse_repeated_parameters(query: QueryParams) -> None:
    """FastAPI would keep only the last value."""
    for name, count in Counter(name for name, _ in query.multi_items()).items():
        if count > 1:
            raise create_invalid_request_error(
                f"The parameter {name[:50]!r} was given {count} times, and takes only one value."
            )


class Guard:
    """Puts the `Caller` in the scope of every request that needs one."""

    def __init__(self, app: ASGIApp, settings: Settings, main_key: str, keys: ApiKeyRepository) -> None:
        self._app = app
        self._settings = settings
        self._main = Caller(secret=main_key)
        self._keys = keys
        self._allowed_hosts = {_hostname(host) for host in settings.allowed_hosts}

    async def _allows_anonymous(self) -> bool:
        return await run_in_threadpool(is_anonymous_access_allowed, self._settings, self._keys)

    async def _admit(self, scope: Scope) -> None:
        path, headers = scope["path"], Headers(scope=scope)
        authority = headers.get("host", "")
        host = _hostname(authority)
        if not (is_loopback(host) or host in self._allowed_hosts or await self._takes_any_name()):
            raise MemorabilityError(
                ErrorCode.FORBIDDEN, "Unknown Host. Add it to MEMORABILITY_ALLOWED_HOSTS."
            )
        if path in _PUBLIC or path.startswith(_PUBLIC_FOLDERS):
            return
        query = QueryParams(scope["query_string"])
        caller = await run_in_threadpool(self._identify, scope, headers, query)
        origin = headers.get("origin", f"http://{authority}").partition("://")[2]
        is_ours = (
            origin == authority
            or _hostname(origin) in self._allowed_hosts
            or (caller and not caller.is_anonymous and not self._allowed_hosts)
            or await self._takes_any_name()
        )
        if not is_ours or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise MemorabilityError(ErrorCode.FORBIDDEN, "Pages on other origins may not use this service.")
        if caller is None:
            raise MemorabilityError(
                ErrorCode.UNAUTHORIZED,
                "Send a valid API key as `Authorization: Bearer KEY`. The main key is MEMORABILITY_API_KEY, "
                "or else the file `api-key` in the service's data folder.",
            )
        _refuse_repeated_parameters(query)
        scope["caller"] = caller

    async def _takes_any_name(self) -> bool:
        """Another site's page cannot know a key, and a proxy hides the name that our own page has."""
        return not self._allowed_hosts and not await self._allows_anonymous()

    def _identify(self, scope: Scope, headers: Headers, query: QueryParams) -> Caller | None:
        if (media := MEDIA_PATH.fullmatch(scope["path"])) and (ticket := query.get("ticket")):
            key = self._keys.get_active_key(query.get("owner", ""))
            signer = Caller(key.name, key.digest) if key else self._main
            if admits(signer.secret, media[1], ticket):
                return signer
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            is_admitted = (
                _ANONYMOUS_ROUTES.fullmatch(f"{scope['method']} {scope['path']}")
                and not _looks_proxied(scope, headers)
                and is_anonymous_access_allowed(self._settings, self._keys)
            )
            return Caller() if is_admitted else None
        if secrets.compare_digest(given.strip().encode("latin-1"), self._main.secret.encode()):
            return self._main
        key = self._keys.authenticate_secret(given.strip())
        return Caller(key.name, key.digest) if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_ALWAYS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        answer = self._app
        try:
            if scope["type"] == "http":
                await self._admit(scope)
        except MemorabilityError as refusal:
            scope["app"].state.refusals[refusal.code] += 1
            answer = error_response(refusal)
        await answer(scope, receive, send_with_headers)
