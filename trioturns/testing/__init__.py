"""For testing turns: a model that follows a script."""

from ._script import Answer, ScriptedModel, SeenRequest

__all__ = ["Answer", "ScriptedModel", "SeenRequest"]
