"""Keeping credentials out of messages."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_USER_INFO = re.compile(r"(?<=://)([^/\s]+)@")
_QUERY = re.compile(r"(://[^\s?'\"]+)\?([^\s'\"]*)")
_SECRET_NAME = re.compile(
    r"key|secret|token|pass|auth|credential|sig|sas|cookie|connection|params", re.I
)


def redacted(text: str, secrets: tuple[str, ...] = ()) -> str:
    """The text without these secrets, and without any URL's user, password or query."""
    text = _QUERY.sub(r"\1", _USER_INFO.sub("", text))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text


def secrets_in(url: str, options: object) -> tuple[str, ...]:
    """Strings from a URL and its storage options that must not be shown."""
    secrets = list(_secret_values(options, secret=False))
    for user_info in _USER_INFO.findall(url):
        password = user_info.split(":", 1)[-1]
        secrets += [password, unquote(password)]
    return tuple(secret for secret in secrets if len(secret) > 3)


def _secret_values(value: object, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_values(inner, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_values(inner, secret)
    elif secret and isinstance(value, str):
        yield value
