"""Trying to build a program or a routine, which may turn out not to suit the work."""

import logging
from collections.abc import Callable
from typing import TypeVar

logger = logging.getLogger("dask_zarrops")
Built = TypeVar("Built")


class Unsuited(Exception):
    """A more general way has to do this work."""


def attempt(build: Callable[[], Built]) -> Built | None:
    """Return ``build()``, or None if it raises. The more general way then raises any real error."""
    try:
        return build()
    except Unsuited as reason:
        logger.debug("not compiled: %s", str(reason))
    except Exception:  # NumPy's functions refuse registers in many ways.
        logger.debug("a step does not fit a program", exc_info=True)
    return None
