"""For testing turns: a model that follows a script, and a stop at every step."""

from ._every_step import EveryStep, stop_at_every_step
from ._script import Answer, ScriptedModel, SeenRequest

__all__ = ["Answer", "EveryStep", "ScriptedModel", "SeenRequest", "stop_at_every_step"]
