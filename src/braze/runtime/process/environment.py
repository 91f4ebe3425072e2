"""Reads settings from environment variables."""

import os

from braze.errors import BrazeError


def flag(name: str, default: bool) -> bool:
    text = os.environ.get(name, "").strip()
    if text not in ("", "0", "1"):
        raise BrazeError(f"{name} must be 0 or 1, not {text!r}")
    return text == "1" if text else default
