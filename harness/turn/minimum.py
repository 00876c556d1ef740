"""Finds the least budget at which a request that was refused can be built.

A refusal itemises the request as it stood, which says little about that. With more room a policy may cut
what it had left whole, or keep what it had cut, so the only way to know is to try.
"""

import math
from dataclasses import replace

from turnbudget.harness.errors import BudgetExceeded, TurnBudgetError
from turnbudget.harness.request.policy import costs_nothing
from turnbudget.harness.runtime.threads import in_thread
from turnbudget.harness.turn.facts import Facts
from turnbudget.harness.turn.fitting import first_draft, fit
from turnbudget.harness.turn.reading import read_request
from turnbudget.harness.turn.setup import Setup

LARGEST_REQUEST = 500_000  # untrimmed; one that is larger is refused at once, without a search
RAISES = 8  # how often the budget is raised in search of any that fits


async def least_budget(setup: Setup, facts: Facts, refusal: BudgetExceeded) -> int | None:
    """A budget that fits where one less does not, narrowed as the refusal's own. None if it is not known."""
    if not (facts.read and all(map(costs_nothing, setup.policies))):
        return None
    if facts.ceiling or sum(facts.read.tokens.values()) > LARGEST_REQUEST:  # no budget lifts a ceiling
        return None
    try:
        return await _search(setup, facts, math.ceil(sum(refusal.needs.values()) * facts.calibration))
    except TurnBudgetError:  # what would go wrong at another budget must not hide this refusal
        return None


async def _search(setup: Setup, facts: Facts, guess: int) -> int | None:
    refused, enough = facts.budget, max(guess, facts.budget + 1)
    for _ in range(RAISES):
        if least := await _narrowed_if_it_fits(setup, facts, enough):
            break
        refused, enough = enough, 2 * enough
    else:
        return None
    tried = enough - 1  # the guess is often exact, which one more build shows
    while refused < tried:
        if narrowed := await _narrowed_if_it_fits(setup, facts, tried):
            enough, least = tried, narrowed
        else:
            refused = tried
        tried = (refused + enough) // 2
    return least


async def _narrowed_if_it_fits(setup: Setup, facts: Facts, budget: int) -> int | None:
    """Builds without committing. The request is read again, since the playbook's rules follow the budget."""
    assert facts.loaded
    try:
        read = await in_thread(read_request, setup, replace(facts, budget=budget), facts.loaded, False)
        start = await in_thread(first_draft, read.request, read.last, setup.compact_at)
        fitted = await fit(start, setup.policies, read.last, setup.compact_at)
    except BudgetExceeded:
        return None
    keeps_pins = read.request.pinned.isdisjoint(fitted.rendered.draft.log.changes)
    return read.request.settings.budget if keeps_pins or setup.allow_lost_obligations else None
