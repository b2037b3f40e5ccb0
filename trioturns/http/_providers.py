"""Naming a call's provider, with the values of OpenTelemetry's ``gen_ai.provider.name``."""

from __future__ import annotations

import functools
import re
from typing import Final

_HOSTS: Final = {
    "anthropic": r"api\.anthropic\.com",
    "aws.bedrock": r"bedrock-.+\.(amazonaws\.com|api\.aws)",
    "azure.ai.inference": r".+\.(models|services)\.ai\.azure\.com",
    "azure.ai.openai": r".+\.openai\.azure\.com",
    "cohere": r"api\.cohere\.(ai|com)",
    "deepseek": r"api\.deepseek\.com",
    "gcp.gemini": r"generativelanguage\.googleapis\.com",
    "gcp.vertex_ai": r"(.+-)?aiplatform\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "mistral_ai": r"api\.mistral\.ai",
    "perplexity": r"api\.perplexity\.ai",
    "x_ai": r"api\.x\.ai",
}
_PATHS: Final = {
    "anthropic": r".*/messages",
    "aws.bedrock": r".*/invoke(-with-response-stream)?",
    "gcp.gen_ai": r".*:(streamG|g)enerateContent",
    "gcp.vertex_ai": r".*:(streamR|r)awPredict",
}


@functools.lru_cache(maxsize=256)
def provider_of(host: str, path: str) -> str:
    """Name a known host's owner, or else the provider whose API the path belongs to."""
    for patterns, text in (_HOSTS, host), (_PATHS, path.rstrip("/")):
        for name, pattern in patterns.items():
            if re.fullmatch(pattern, text):
                return name
    return "openai"
