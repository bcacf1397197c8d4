"""Who may ask: the host's name, the asking page's origin, and the token, its cookie, or else the asking user."""

import asyncio
import base64
import hmac
import ipaddress
import os
import re
import time
from collections.abc import Callable, Mapping
from urllib.parse import quote, urlencode

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kernelgate.service.core import markup
from kernelgate.service.upstream import json_shape
from kernelgate.service.upstream.parse_budget import OverLimit
from kernelgate.service.web import errors, peers
from kernelgate.service.web.throttle import LONGEST_WAIT_SECONDS, Throttle, TooManyGuesses

MAX_BODY = 64 << 10
COOKIE = "kernelgate"
COOKIE_SECONDS = 7 * 24 * 3600
_BODY_SECONDS = 30
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?", re.IGNORECASE)
# No more than the state folder's open files tell. Other routes quote the user's source and their programs' output.
_PUBLIC = re.compile(r"/metrics|/openapi\.json|/api/v1/(export|stacks|pins|flags(/[^/]+)?)")
_FORWARDED = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with no-referrer, our own forms would come from the origin `null`
    "Cache-Control": "private, no-cache",
}


class _Refused(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.status, self.message, self.headers = status, message, headers or {}


Refusal = Callable[[str, int, str, Mapping[str, str]], Response]  # from a path, a status, a message and headers


class Guard:
    """Every request passes this before any route sees it."""

    def __init__(self, app: ASGIApp, token: str | None, throttle: Throttle, refusal: Refusal) -> None:
        self.app, self.token, self.throttle, self.refusal = app, token, throttle, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                if self.token and not scope["path"].startswith("/static/"):
                    headers["Cache-Control"] = "no-store"  # or Back would show it to whoever has the browser next
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            self._admit(scope)
            who = await self._token_holder(scope, self.token) if self.token else await _local_user(scope)
            scope["state"]["who"] = who
            waiting = [await _body(scope, receive)]
        except _Refused as refused:
            if refused.status == 401 and errors.is_page(scope["path"]):
                response = _to_sign_in(scope)
            else:
                response = self.refusal(scope["path"], refused.status, refused.message, refused.headers)
            return await response(scope, receive, send_guarded)

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        return await self.app(scope, replay, send_guarded)

    def _admit(self, scope: Scope) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        if not (host := _HOST.fullmatch(headers.get("host", ""))) and (path != "/healthz" or "host" in headers):
            raise _Refused(400, "the Host header isn't a host's name")
        # A name that was rebound to this machine gets neither the token nor the cookie, so with a token any will do.
        if host and not self.token and not is_loopback(host[1] or host[2]):
            raise _Refused(403, "without KERNELGATE_TOKEN, this service answers only to localhost and 127.0.0.1")
        if self.token:
            _follow_proxy(scope)
        if _is_from_elsewhere(scope):
            raise _Refused(403, "a page from another site may not use this service")
        if "\0" in path or b"%00" in scope["query_string"]:
            raise _Refused(400, "the address holds a NUL character")

    async def _token_holder(self, scope: Scope, token: str) -> str:
        """The name of who has shown the token. It is empty where none is needed."""
        request, path = HTTPConnection(scope), scope["path"]
        if _needs_no_token(path):
            return ""
        who = _holder(request, token)
        # A cookie can be made from a guess at the token, so it counts as one.
        if "authorization" in request.headers or COOKIE in request.cookies:
            try:
                await self.throttle.pace(scope["client"][0], right=who is not None)
            except TooManyGuesses as error:
                raise _Refused(429, str(error), {"Retry-After": f"{LONGEST_WAIT_SECONDS:g}"}) from None
        if who is None:
            challenge = 'Basic realm="kernelgate"' if path == "/feed.atom" else "Bearer"
            raise _Refused(401, "send the token, as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": challenge})
        return who


async def _local_user(scope: Scope) -> str:
    """Without a token, anyone here may read the flags and the metrics. The rest is for the service's own user."""
    is_read = scope["method"] in ("GET", "HEAD", "OPTIONS")
    if _needs_no_token(path := scope["path"]) or path.startswith("/ofrep/") or (is_read and _PUBLIC.fullmatch(path)):
        return ""
    if any(name in Headers(scope=scope) for name in _FORWARDED):
        cause = "this came through a proxy"
    else:
        connection = scope["state"]["connection"]  # its owner never changes, and is slow to look up
        if (user := connection.get("user")) is None:
            user = connection["user"] = await asyncio.to_thread(peers.user_id, scope["client"], scope["server"])
        if user == os.geteuid() or (is_read and user == 0):  # root can read the database anyway
            return "local user"
        cause = "this system doesn't say who sent this" if user is None else f"this came from user {user}"
    rule = "this is shown only to" if is_read else "nothing was changed: changes are taken only from"
    raise _Refused(
        403,
        f"{rule} the service's own user ({os.geteuid()}) while there is no token, and {cause}. "
        "Run the `kernelgate` command as that user, or restart the service with KERNELGATE_TOKEN set",
    )


def _needs_no_token(path: str) -> bool:
    return path in ("/healthz", "/sign-in", "/sign-out") or path.startswith("/static/")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def needs_token(request: Request) -> bool:
    return bool(request.app.state.token)


async def sign_in(response: Response, request: Request, token: str, name: str) -> bool:
    """Set the cookie, if `token` is the service's."""
    ours = request.app.state.token
    right = _equal(token.strip(), ours)
    await request.app.state.throttle.pace(request.scope["client"][0], right=right)
    if not right:
        return False
    name = markup.plain(name)[:100] or "token holder"
    claim = f"{int(time.time()) + COOKIE_SECONDS}.{name.encode(errors='replace').hex()}"
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    # Lax, so that a link in a chat message opens a page that is signed in.
    response.set_cookie(
        COOKIE, f"{claim}.{_signature(claim, ours)}", COOKIE_SECONDS, httponly=True, samesite="lax", secure=secure
    )
    return True


def sign_out(response: Response) -> None:
    response.delete_cookie(COOKIE, httponly=True, samesite="lax")


def _follow_proxy(scope: Scope) -> None:
    """Take the address that the user sees. Another site's page can't send these headers, as nothing passes CORS."""
    headers = MutableHeaders(scope=scope)
    if headers.get("x-forwarded-proto", "").partition(",")[0].strip() == "https":
        scope["scheme"] = "https"
    if _HOST.fullmatch(host := headers.get("x-forwarded-host", "").partition(",")[0].strip()):
        headers["host"] = host


def _is_from_elsewhere(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    site, origin = headers.get("sec-fetch-site"), headers.get("origin")
    if site == "same-origin":  # the browser's own word, which holds even if a proxy has rewritten Host
        return False
    if site not in (None, "none"):
        is_link = (headers.get("sec-fetch-mode"), headers.get("sec-fetch-dest")) == ("navigate", "document")
        return not (is_link and scope["method"] in ("GET", "HEAD") and origin is None)
    # Over plain HTTP to another machine, browsers send no Sec-Fetch headers.
    host = headers.get("host", "").lower()
    return origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")


def _holder(request: HTTPConnection, token: str) -> str | None:
    """The name of who has shown the token."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and _equal(given.strip(), token):
        return "token holder"
    if scheme.lower() == "basic" and request.scope["path"] == "/feed.atom":  # all that most feed readers can send
        try:
            password = base64.b64decode(given).decode().partition(":")[2]
        except ValueError:
            return None
        return "token holder" if _equal(password, token) else None
    claim, _, signature = request.cookies.get(COOKIE, "").rpartition(".")
    if not _equal(signature, _signature(claim, token)):
        return None
    expires, _, name = claim.partition(".")
    return bytes.fromhex(name).decode() if int(expires) > time.time() else None


def _signature(claim: str, token: str) -> str:
    return hmac.new(token.encode(), f"cookie {claim}".encode(errors="replace"), "sha256").hexdigest()


def _equal(given: str, ours: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), ours.encode())


def _to_sign_in(scope: Scope) -> Response:
    """It leads back to the page that was asked for, or to the one that a form was sent from."""
    wanted = quote(scope["path"]) + (f"?{query.decode('latin-1')}" if (query := scope["query_string"]) else "")
    fields = {}
    if scope["method"] not in ("GET", "HEAD"):
        fields["unsent"], wanted = "1", re.sub("^https?://[^/]*", "", Headers(scope=scope).get("referer", ""))
    if re.match("/[^/]", wanted):
        fields["next"] = wanted
    return RedirectResponse("/sign-in" + (f"?{urlencode(fields)}" if fields else ""), 303)


async def _body(scope: Scope, receive: Receive) -> Message:
    body, more = b"", True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while more:
                message = await receive()
                if message["type"] != "http.request":
                    raise _Refused(400, "the request was cut short")
                body, more = body + message.get("body", b""), message.get("more_body", False)
                if len(body) > MAX_BODY:
                    raise _Refused(413, f"the body is over the limit of {MAX_BODY >> 10} KiB")
    except TimeoutError:
        raise _Refused(408, f"the body didn't arrive in {_BODY_SECONDS} seconds") from None
    if errors.is_page(scope["path"]) and (b"\0" in body or b"%00" in body):
        raise _Refused(400, "the form holds a NUL character")
    if not errors.is_page(scope["path"]):
        try:
            json_shape.check(body)
        except OverLimit as error:
            raise _Refused(400, f"the body {error}") from None
    return {"type": "http.request", "body": body}
