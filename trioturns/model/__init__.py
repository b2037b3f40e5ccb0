"""A small client for OpenAI-compatible chat servers, made for turns."""

from ._client import Model
from ._errors import ModelError, TooManyRounds
from ._replies import Reply, ToolCall
from ._stream import ReplyStream

__all__ = ["Model", "ModelError", "Reply", "ReplyStream", "TooManyRounds", "ToolCall"]
