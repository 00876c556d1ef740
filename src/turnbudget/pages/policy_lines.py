"""A line on what a policy does, for a reader who has not seen the manual."""

import inspect
from collections.abc import Sequence

from turnbudget import policies
from turnbudget.harness.request.policy import Policy

_LINES: dict[type, str] = {
    policies.Auto: "Keeps the task and the pins, quotes older messages, and recalls what the question needs.",
    policies.Protected: "Keeps the task and the pins, then as many of the newest items as fit.",
    policies.Mask: "Keeps the task and the pins. Old tool results become placeholders, then the oldest go.",
    policies.Summary: "Keeps the task and the pins, and replaces older messages by excerpts, with no model.",
    policies.Retrieval: "Keeps the task and the pins, then the items whose words best match the question.",
    policies.Recent: "Drops the oldest items first, pinned or not.",
    policies.Head: "Keeps the oldest items while they fit, and drops the rest, pinned or not.",
    policies.Largest: "Drops the largest items first, pinned or not.",
    policies.Select: "Keeps the items that share the most words with the question, and ignores pins.",
    policies.Compress: "Cuts each item to its sentence that is most like the question, and ignores pins.",
    policies.Full: "Cuts nothing, and refuses a request that is over the budget.",
}


def line_on(chain: Sequence[Policy]) -> str:
    return " Then: ".join(map(_line_on, chain))


def _line_on(policy: Policy) -> str:
    """Any other policy is described by the first paragraph of its own docstring."""
    kind = type(policy)
    line = _LINES.get(kind) or " ".join(inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].split())
    if isinstance(policy, policies.Auto):
        if policy.keep_task:
            line += " It shortens a task that cannot fit."
        if policy.model is not None:
            line += " A model writes a summary beside the quotes."
    if getattr(policy, "keep_task", True) is False:
        line = line.replace("the task and the pins", "the pins")
    return line or "It has no description."
