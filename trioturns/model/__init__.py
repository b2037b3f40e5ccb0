"""A small client for OpenAI-compatible chat servers, made for turns."""

from ._client import Model, ReplyStream
from ._errors import ModelError, TooManyRounds
from ._replies import Reply, ToolCall

__all__ = ["Model", "ModelError", "Reply", "ReplyStream", "TooManyRounds", "ToolCall"]
