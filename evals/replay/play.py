"""Play one run under one policy and limit, and judge each request."""

import warnings
from collections.abc import Sequence

from langchain_core.tools import BaseTool

from turnbudget.evals.models import ChatReader, ModelFailed
from turnbudget.evals.replay.billing import Scale
from turnbudget.evals.replay.facts import Fact, GradedAnswer, graded_answers
from turnbudget.evals.replay.recorded import (
    Build,
    LabelledTurn,
    RecordedRun,
    RecordedTurn,
    ReplaySession,
    why_evidence_is_lost,
    why_lost,
)
from turnbudget.evals.replay.report import Miss
from turnbudget.evals.replay.scorecard import Scorecard, Visibility
from turnbudget.evals.replay.sent import SentRequest, handles_in, shows
from turnbudget.evals.replay.settings import Limit
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.ledger.entry import AuxiliaryCall, LedgerEntry
from turnbudget.harness.policy import Policy

SESSION = "replay"


async def play_untrimmed(
    recorded: RecordedRun, limit: Limit, reader: ChatReader | None, card: Scorecard
) -> None:
    billing, last = recorded.billing, SentRequest()
    budget = limit.budget_for(recorded, recorded.whole.tokens)
    for number, turn in enumerate(recorded.turns):
        card.add_request(turn, turn.untrimmed, budget, turn.untrimmed.tokens <= budget, "visible")
        card.charge(number, billing.provider, billing.usage(number, turn.untrimmed, last), ())
        last = turn.untrimmed
    card.scores["told"] += last.shows_lines(recorded.told)
    for labelled in recorded.labelled:
        try:
            answers = await graded_answers(reader, labelled.untrimmed.messages, labelled.facts)
        except ModelFailed as error:  # it has just read the trimmed requests, so this one may be too long
            warnings.warn(
                f"no answers from the whole history of {recorded.recording.id}: {error}", stacklevel=1
            )
            answers = [None] * len(labelled.facts)
        if labelled.untrimmed.tokens > limit.budget_for(recorded, labelled.untrimmed.tokens):
            for answer in answers:
                card.add_fact(True, answer)


def play_client(recorded: RecordedRun, limit: Limit, card: Scorecard) -> None:
    """The requests that the recorded client sent, at what it paid for them and for its summaries."""
    billing, sent = recorded.billing, SentRequest()
    budget = limit.budget_for(recorded, recorded.whole.tokens)
    for number, turn in enumerate(recorded.turns):
        sent, (usage, summary) = billing.requests[number].sent, billing.paid(number)
        is_visible = sent is turn.untrimmed or all(map(sent.shows, turn.needs))
        card.add_request(turn, sent, budget, sent.tokens <= budget, "visible" if is_visible else "lost")
        calls = [AuxiliaryCall(purpose="summary", usage=summary)] if summary else []
        card.charge(number, billing.provider, usage, calls)
    card.scores["told"] += sent.shows_lines(recorded.told)


class Player:
    """Plays one run, once, onto the policy's `card`."""

    def __init__(
        self, recorded: RecordedRun, policy: Sequence[Policy], limit: Limit, card: Scorecard
    ) -> None:
        self._recorded, self._policy, self._limit, self._card = recorded, policy, limit, card
        self._now = 0.0
        self._recalled: set[str] = set()  # the handles that worked, since `recall` is slow on a long history
        self._calls: Sequence[AuxiliaryCall] = ()  # of the last build, even if it was refused

    async def play(self, reader: ChatReader | None) -> None:
        recorded, limit = self._recorded, self._limit
        budget = limit.budget_for(recorded, recorded.whole.tokens)
        builds = await self._play_turns(budget)
        for labelled in recorded.labelled:
            # A share is of the history so far. One of the whole run could leave an early turn uncut.
            own_budget = limit.budget_for(recorded, labelled.untrimmed.tokens)
            so_far = [build for build in builds if build.length <= labelled.length]
            if own_budget != budget or not so_far or so_far[-1].length != labelled.length:
                so_far = await self._build_up_to(labelled.length, own_budget)
            await self._judge_facts(labelled, so_far, own_budget, reader)

    def _start(self, budget: int) -> tuple[ReplaySession, BaseTool]:
        """`budget` is by our count of the log. The builder works in the provider's, if that is known."""
        recorded, scale, reserve = self._recorded, None, 0
        if self._limit.budget and recorded.billing.scale != Scale():
            budget, scale = self._limit.budget, recorded.billing.scale
            reserve = min(scale.unlogged, budget - 1)
        builder = ContextBuilder(
            budget,
            self._policy,
            counter=recorded.counter,
            reserve=reserve,
            allow_lost_obligations=True,  # a lost pin is a result to report, not a reason to stop
            recall=True,
            cache_markers=False,  # the prediction takes them for granted
            cache_lifetime=recorded.billing.provider.lifetime,
            clock=lambda: self._now,
            on_turn=self._note_calls,
        )
        (recall,) = builder.tools(SESSION)
        return ReplaySession(builder, recorded.recording, recorded.counter, SESSION, scale), recall

    def _note_calls(self, entry: LedgerEntry) -> None:
        self._calls = entry.auxiliary
        self._card.failures += (call.error for call in entry.auxiliary if call.error)

    async def _play_turns(self, budget: int) -> list[Build]:
        (session, recall), card, billing = self._start(budget), self._card, self._recorded.billing
        last = shown = SentRequest()
        for number, turn in enumerate(self._recorded.turns):
            self._now = billing.requests[number].time
            build = await session.build(turn.length)
            # A refusal is charged as if untrimmed, or refusing would be the cheapest policy of all.
            shown, charged = build.sent, turn.untrimmed if build.refusal else build.sent
            card.charge(number, billing.provider, billing.usage(number, charged, last), self._calls)
            card.refusals += filter(None, [build.refusal])
            hidden = {value: holders for value, holders in turn.needs.items() if not shown.shows(value)}
            fit = self._is_sound(build, budget) and self._serves(turn, shown, budget)
            card.add_request(turn, shown, budget, fit, await self._reach([*hidden.values()], shown, recall))
            if card.misses is not None:
                card.misses += (self._lost_value(*each, session.builds) for each in hidden.items())
            last = charged
        card.scores["told"] += shown.shows_lines(self._recorded.told)
        return session.builds

    async def _build_up_to(self, length: int, budget: int) -> list[Build]:
        """This replay serves only to judge facts, so it is not charged."""
        (session, _), recorded = self._start(budget), self._recorded
        for turn, real in zip(recorded.turns, recorded.billing.requests, strict=True):
            self._now = real.time if turn.length <= length else self._now
            if turn.length < length:
                await session.build(turn.length)
        await session.build(length)
        return session.builds

    async def _judge_facts(
        self, labelled: LabelledTurn, builds: Sequence[Build], budget: int, reader: ChatReader | None
    ) -> None:
        facts, shown, is_sound = labelled.facts, builds[-1].sent.messages, self._is_sound(builds[-1], budget)
        for fact, answer in zip(facts, await graded_answers(reader, shown, facts), strict=True):
            kept = is_sound and shows(shown, fact.evidence)
            if labelled.untrimmed.tokens > budget:
                self._card.add_fact(kept, answer)
            if self._card.misses is not None and (not kept or (answer and not answer.correct)):
                self._card.misses.append(self._missed_fact(fact, kept, answer, builds))

    def _is_sound(self, build: Build, budget: int) -> bool:
        """Whether it is within the budget, with its system text, task and pins whole."""
        if not build.entry or build.entry.missing_required:
            return False
        return build.sent.tokens <= budget and all(map(build.sent.shows, self._recorded.opening))

    def _serves(self, turn: RecordedTurn, sent: SentRequest, budget: int) -> bool:
        """Whether it offers the tools that are called next, and shows the newest step unless that is huge."""
        if not turn.called & turn.untrimmed.tools <= sent.tools:
            return False
        is_huge = turn.newest.tokens > (budget - self._recorded.opening_tokens) / 2
        return is_huge or all(sent.shows(part.text) for part in turn.newest.parts)

    async def _reach(
        self, hidden: Sequence[Sequence[int]], sent: SentRequest, recall: BaseTool
    ) -> Visibility:
        """`hidden` lists the holders of each needed value that is not shown."""
        if not hidden:
            return "visible"
        handles = handles_in("\n".join(sent.texts)) - self._recorded.false_handles
        for holders in hidden:
            named = [f"m{at}" for at in holders if any(at in handle for handle in handles)]
            if not await self._recalls_any(recall, named):
                return "lost"
        return "recoverable"

    async def _recalls_any(self, recall: BaseTool, handles: list[str]) -> bool:
        for handle in handles:
            # That is how the tool heads what it found.
            if handle in self._recalled or f"[{handle} " in await recall.ainvoke({"handle": handle}):
                self._recalled.add(handle)
                return True
        return False

    def _lost_value(self, value: str, holders: Sequence[int], builds: Sequence[Build]) -> Miss:
        why = why_lost(builds, holders, lambda sent: sent.shows(value))
        return Miss(
            run=self._recorded.recording.id, turn=builds[-1].length, what="value", text=value, why=why
        )

    def _missed_fact(
        self, fact: Fact, kept: bool, answer: GradedAnswer | None, builds: Sequence[Build]
    ) -> Miss:
        build = builds[-1]
        if kept:
            why = "its evidence was sent"
        elif shows(build.sent.messages, fact.evidence):
            why = "its evidence was sent, but in a request without the whole task or a pin"
        else:
            why = why_evidence_is_lost(builds, fact.evidence, self._recorded.messages[: build.length])
        return Miss(
            run=self._recorded.recording.id,
            turn=build.length,
            what="answer" if kept else "fact",
            text=fact.question,
            expected=fact.answer,
            given=answer.text if answer else None,
            why=why,
        )
