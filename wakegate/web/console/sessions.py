"""Proof of having signed in. It is signed with `api_token`, so any replica can check it."""

import hashlib
import secrets
import time

from itsdangerous import BadData, URLSafeTimedSerializer

from wakegate.model.errors import Invalid
from wakegate.settings.root import Settings

COOKIE = "wakegate_session"
SESSION_SECONDS = 12 * 3600
LINK_SECONDS = 5 * 60


def sign_in_link(settings: Settings) -> str:
    """A URL that signs in whoever opens it within five minutes."""
    return f"{settings.base_url}/console/login?key={_issue(settings, 'link')}"


def is_good_link(settings: Settings, key: str) -> bool:
    return _read(settings, "link", key, LINK_SECONDS) is not None


def is_the_token(settings: Settings, given: str) -> bool:
    return is_same(given.strip(), _token(settings).strip())


def new_session(settings: Settings, token_id: str = "") -> str:
    """`token_id` is that of an operator's token, with which the session ends."""
    return _issue(settings, "session", token_id and f".{token_id}")


def token_id_in(form_key: str) -> str:
    return form_key.partition(".")[2]


def form_key(settings: Settings, cookie: str) -> str | None:
    """What the forms of a signed-in browser must carry, which no other site can know. Else None."""
    return _read(settings, "session", cookie, SESSION_SECONDS)


def is_same(given: str, secret: str) -> bool:
    return secrets.compare_digest(given.encode(), secret.encode())


def _issue(settings: Settings, purpose: str, suffix: str = "") -> str:
    return _signer(settings, purpose).dumps(secrets.token_urlsafe(16) + suffix)


def _read(settings: Settings, purpose: str, signed: str, seconds: int) -> str | None:
    try:
        nonce, made = _signer(settings, purpose).loads(signed, return_timestamp=True)
    except BadData:
        return None
    # Not the library's `max_age`: that refuses what a replica whose clock is a second ahead has just signed.
    return str(nonce) if abs(time.time() - made.timestamp()) <= seconds else None


def _signer(settings: Settings, purpose: str) -> URLSafeTimedSerializer:
    options = {"key_derivation": "hmac", "digest_method": hashlib.sha256}
    return URLSafeTimedSerializer(_token(settings), f"wakegate.console.{purpose}", signer_kwargs=options)


def _token(settings: Settings) -> str:
    if not settings.api_token:
        raise Invalid("the console is served only with an api_token: set one in the settings")
    return settings.api_token.get_secret_value()
