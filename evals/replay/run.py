"""Replay every run under every policy and limit."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from turnbudget.evals.models import ChatReader, ModelFailed
from turnbudget.evals.replay.facts import Label, no_such_run
from turnbudget.evals.replay.play import Player, play_client, play_untrimmed
from turnbudget.evals.replay.recommendation import is_past_saving, recommend, within_reach
from turnbudget.evals.replay.recorded import RecordedRun, read_run
from turnbudget.evals.replay.report import CLIENT, UNTRIMMED, Inputs, Logged, Ranking, Replay, ReplaySetup
from turnbudget.evals.replay.scorecard import Scorecard, ranking_of
from turnbudget.evals.replay.settings import Limit, ReplaySettings
from turnbudget.evals.schema import sha256_of
from turnbudget.harness.counting.loading import counter_loader
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.files.runs import Recording
from turnbudget.harness.formats.native import to_json
from turnbudget.harness.policy import resolve
from turnbudget.harness.runtime import in_thread


async def replay_all(
    recordings: Sequence[Recording],
    settings: ReplaySettings,
    labels: Sequence[Label] = (),
    *,
    model: ChatReader | None = None,
    reader: ChatReader | None = None,
    approve: Callable[[ReplaySetup], None] = lambda setup: None,
    advance: Callable[[float], None] = lambda share: None,
) -> Replay:
    """Scores each policy of `settings` on the runs and their `labels`.

    Args:
        model: For the policies that need one.
        reader: Answers the facts' questions, except at the limits that only serve a plot.
        approve: Is shown what will be replayed, and may raise before anything is spent on it.
        advance: Is called with its share of the work each time that a run has been played.
    """
    policies = {spec: resolve(spec, model.model if model else None) for spec in settings.policies}
    runs = [_as_measured(run, settings) for run in recordings]
    recorded_runs = await read_runs(runs, settings.counter, labels)
    setup = _setup(recorded_runs, labels, settings, model, reader)
    approve(setup)

    async def comparison(limit: Limit) -> Ranking:
        asked = reader if limit in settings.limits else None
        cards = {name: Scorecard(setup.prices, settings.misses) for name in (UNTRIMMED, CLIENT, *policies)}
        for recorded in recorded_runs:
            for spec, policy in policies.items():
                try:
                    await Player(recorded, policy, limit, cards[spec]).play(asked)
                except ModelFailed as error:
                    raise ModelFailed(f"reading {recorded.recording.id} under {spec}: {error}") from None
                advance(1 / plays)
            await play_untrimmed(recorded, limit, asked, cards[UNTRIMMED])
            play_client(recorded, limit, cards[CLIENT])
        return ranking_of(limit, cards)

    limits = within_reach(settings.limits, recorded_runs) if settings.recommends else settings.played
    plays = len(recorded_runs) * len(policies) * len(limits)
    rankings: list[Ranking] = []
    for limit in limits:
        if not (settings.recommends and is_past_saving(rankings)):
            rankings.append(await comparison(limit))
    recommendation = recommend(rankings) if settings.recommends else None
    return Replay(**dict(setup), comparisons=rankings, recommendation=recommendation)


def _as_measured(run: Recording, settings: ReplaySettings) -> Recording:
    """Reported usage is of whole requests in tokens, so it fits neither messages alone nor characters."""
    if not settings.tools:
        run = replace(run, tools=None, reply_schema=None)
    if not settings.tools or settings.counter == "chars":
        run = replace(run, stamps=[stamp._replace(usage=None) for stamp in run.stamps])
    return run


async def read_runs(
    recordings: Sequence[Recording], counter_name: str | None, labels: Sequence[Label] = ()
) -> list[RecordedRun]:
    """All of them at once, so that a bad one does not end a long job."""
    recorded_runs, load_counter = [], counter_loader(counter_name)
    for run in recordings:
        counter = await in_thread(partial(load_counter, run.model))
        own = [label for label in labels if label.line.id == run.id]
        try:
            recorded_runs.append(await read_run(run, counter, own))
        except InvalidInput as error:
            raise InvalidInput(f"conversation {run.id}: {error}") from None
    if not any(recorded.turns for recorded in recorded_runs):
        said = any(recording.messages for recording in recordings)
        cause = "no assistant message follows a user's" if said else "there are records but no messages"
        raise InvalidInput(f"there is nothing to replay: {cause}")
    return recorded_runs


def _setup(
    recorded_runs: Sequence[RecordedRun],
    labels: Sequence[Label],
    settings: ReplaySettings,
    model: ChatReader | None,
    reader: ChatReader | None,
) -> ReplaySetup:
    facts = [
        sha256_of([recorded.recording.id, labelled.length, fact.content()])
        for recorded in recorded_runs
        for labelled in recorded.labelled
        for fact in labelled.facts
    ]
    inputs = Inputs(
        runs_sha256=sha256_of(sorted(_sha256_of_run(recorded.recording) for recorded in recorded_runs)),
        facts_sha256=sha256_of(sorted(facts)) if facts else None,
        model=model.spec if model else None,
        reader=reader.spec if reader else None,
    )
    billings = [recorded.billing for recorded in recorded_runs if recorded.turns]
    requests = [request for billing in billings for request in billing.requests]
    return ReplaySetup(
        runs=len(recorded_runs),
        turns=sum(len(recorded.turns) for recorded in recorded_runs),
        facts=len(facts),
        fact_origins=sorted({label.line.origin for label in labels if label.line.origin}),
        counter=", ".join(sorted({recorded.counter.name for recorded in recorded_runs})),
        tools=settings.tools,
        prices=settings.prices.for_all([each.provider for each in billings]),
        inputs=inputs,
        logged=Logged(
            models=sorted({each.provider.model for each in billings if each.provider.model}),
            timed_runs=sum(recorded.recording.is_timed for recorded in recorded_runs),
            reported_turns=sum(bool(request.reported) for request in requests),
            compactions=sum(bool(request.cut) for request in requests),
            unlogged_tokens=max(each.scale.unlogged for each in billings),
        ),
    )


def _sha256_of_run(run: Recording) -> str:
    records = [[record.id, record.text] for record in run.records or ()]
    parts = [run.messages, run.tools, run.system, records, *filter(None, [run.reply_schema])]
    return sha256_of(json.loads(to_json(parts)))


def only_runs(recordings: Sequence[Recording], ids: Sequence[str]) -> list[Recording]:
    """The runs with these ids. Raises `InvalidInput` for an id that none has."""
    known = dict.fromkeys(recording.id for recording in recordings)
    if unknown := [name for name in ids if name not in known]:
        raise InvalidInput(f"--id: {no_such_run(unknown[0], known)}")
    return [recording for recording in recordings if recording.id in ids]
