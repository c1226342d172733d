"""The public name of a saved blend, for notebooks."""

from foldwise.workflow.blend.record import Blend

__all__ = ["Blend"]
