"""What a run should cost, worked out from the target's record with no device. docs/estimate.md has the rule."""

from hlod_compiler.estimate.steps import Step, steps_of
from hlod_compiler.estimate.summary import summarize

__all__ = ["Step", "steps_of", "summarize"]
