"""What can go wrong with a model. A provider's words are content, and stay out of the text."""

from __future__ import annotations

import datetime
import email.utils
import json
import math

import httpx


class ModelError(Exception):
    """The call gave no whole answer.

    ``status`` is the HTTP status, if there was an error status. ``provider_message`` is
    what the provider said. ``retry_after`` is how many seconds it asked us to wait.
    """

    def __init__(
        self,
        problem: str,
        status: int | None = None,
        provider_message: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        hint = "" if provider_message is None else ": see .provider_message"
        super().__init__(problem + hint)
        self.status = status
        self.provider_message = provider_message
        self.retry_after = retry_after


class TooManyRounds(Exception):
    """The model still wanted tools after ``max_rounds``. The history is valid to continue."""


def message_in(body: object) -> str:
    """Find the message in an error body. Servers nest it in several ways."""
    for _ in range(3):
        if isinstance(body, dict):
            body = body.get("error") or body.get("message") or body.get("detail") or body
    return body if isinstance(body, str) else json.dumps(body)


def error_from(response: httpx.Response) -> ModelError:
    try:
        message = message_in(response.json())
    except (ValueError, RecursionError):
        message = response.text
    status = response.status_code
    advice = {401: " (check api_key)", 404: " (check base_url and the model's name)"}
    problem = f"the model server answered with HTTP status {status}{advice.get(status, '')}"
    return ModelError(problem, status, message[:8192] or None, _retry_after(response.headers))


def _retry_after(headers: httpx.Headers) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            delay = float(headers[name]) * unit
        except (KeyError, ValueError):
            continue
        return max(0.0, delay) if math.isfinite(delay) else None
    try:
        when = email.utils.parsedate_to_datetime(headers["retry-after"])
        return max(0.0, float((when - datetime.datetime.now(datetime.UTC)).total_seconds()))
    except (KeyError, ValueError, TypeError):
        return None
