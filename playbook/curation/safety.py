"""Which rules guard against harm. Such a rule is seldom relevant, and shows no benefit when it works."""

import re

from turnbudget.harness.errors import InvalidInput
from turnbudget.playbook.entry import Entry
from turnbudget.playbook.syntax.document import key_name
from turnbudget.playbook.syntax.values import as_switch

# A wide net, in English: a rule that is caught by mistake only waits for a person.
_PROHIBITION = (
    r"never|(?:do|must|may|shall|should) not|(?:do|must|should)n['’]?t|under no|forbid\w*|prohibit\w*"
    r"|not (?:allowed|permitted)|refuse"
)
_PRECAUTION = r"(?:ask|check|confirm|verify|approval|permission|consent|back ?up)\b.{0,80}\b(?:before|first)"
_STAKES = (
    r"safety|security|privacy|confidential|sensitive|secrets?|passwords?|credentials?|api keys?|pii"
    r"|personal data|encrypt\w*|redact\w*|emergenc\w+|irreversible|destructive"
    r"|danger\w*|hazard\w*|fire|injur\w+|allerg\w+|fraud\w*|illegal\w*"
)
_SAFETY = re.compile(rf"\b(?:{_PROHIBITION}|{_PRECAUTION}|{_STAKES})\b|^no\b", re.IGNORECASE)


def is_safety_rule(entry: Entry) -> bool:
    """The entry's `safety` key decides, and without one its wording and its section do."""
    if (marked := safety_mark(entry)) is not None:
        return marked
    return any(_SAFETY.search(" ".join(text.split())) for text in (entry.rule, entry.section))


def safety_mark(entry: Entry) -> bool | None:
    """What its `safety` key says, or None if it has none."""
    for key, value in entry.other.items():
        if key_name(key) == "safety" and value is not None:
            try:
                return as_switch(value)
            except InvalidInput:  # such as `safety: high`
                return True
    return None
