"""The numbers behind `worth`. They were tuned together on recorded runs, and only their ratios matter."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from turnbudget.policies._handover.statements import Kind


class KindWeight(NamedTuple):
    new: float  # of each word or pair of words that is not yet shown
    used: float  # more, for one that the user or the agent used again and again
    whole: float = 0  # of the statement as such, since a short one may say much


@dataclass(frozen=True)
class Weights:
    kinds: Mapping[Kind, KindWeight] = field(
        default_factory=lambda: {
            Kind.USER: KindWeight(5.0, 1.0),
            Kind.PASTED: KindWeight(0.25, 0.5),
            Kind.REPORT: KindWeight(0.4, 0.7),
            Kind.REMARK: KindWeight(0.5, 1.0),
            Kind.CALL: KindWeight(0.7, 0.7),
            Kind.CHANGE: KindWeight(0.7, 1.0, 30),
            Kind.SCRIPT: KindWeight(0.1, 0.5),
            Kind.SHORT_RESULT: KindWeight(1.0, 1.0, 12),
            Kind.INSTRUCTION: KindWeight(1.5, 1.0, 6),
            Kind.RESULT: KindWeight(0.0, 0.5),
        }
    )
    # The share of its weight that a word keeps in the agent's sentences once it is shown. Without that, a
    # conclusion would lose to the passing remarks that first showed its words.
    central: float = 0.3
    action: float = 20.0  # the `whole` of a call that failed, changed a record or got a short result

    # A value that was just seen once has the weight `value`. It gains so many times that:
    value: float = 3.5
    passed: float = 4.0  # for having been passed to a tool,
    spoken: float = 4.0  # or else for having been said;
    topical: float = 3.5  # for standing in a result about what was just talked of;
    proposed: float = 10.0  # for standing in the agent's last words, which its next call is likely to act on;
    mention: float = 2.0  # and for each of its next four mentions.
    # Calls mostly name things, and a name in code can be read again or guessed at, where an id cannot.
    amount: float = 0.1
    opaque_id: float = 4.6

    # After so many entries, a value has lost two fifths of its weight and a word three tenths.
    value_memory: float = 14.0
    word_memory: float = 40.0
    turn_memory: float = 3.0  # the same for a word, in messages of the user's

    least_yield: float = 0.05  # for each token; below this, empty room is better


WEIGHTS = Weights()
