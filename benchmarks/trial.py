"""Simulates teams that run a trial of 45 rules, look at it every day, and retire what it shows to harm.

Run it as `python benchmarks/trial.py`. It exits with 1 if over 1 team in 100 retires a rule that helps.
"""

import argparse
import collections
import sys

import numpy as np

from turnbudget.playbook.trial import SessionOutcome, TrialOutcomes

# In percentage points. The rules that barely help are the ones most at risk.
EFFECTS = np.array([-20, -10, -5, 1, 2, 5, 5, 10, 20, *[0] * 36])
FIRST_PASS_RATE = 45  # with every rule sent; it rises to 80 as the harmful ones go
DAILY_SWING = 5  # a day's tasks may be this many points easier or harder
SESSIONS_A_DAY = 100


def run_team(seed: int, share: float, days: int) -> dict[tuple[int, str], int]:
    """After how many sessions each rule, by its number, first had each verdict."""
    rng, evidence, first = np.random.default_rng(seed), TrialOutcomes(), {}
    names, active = np.arange(len(EFFECTS)).astype(str), np.ones(len(EFFECTS), bool)
    for day in range(1, days + 1):
        withheld = (rng.random((SESSIONS_A_DAY, len(EFFECTS))) < share) & active
        chances = FIRST_PASS_RATE - (withheld | ~active) @ EFFECTS + rng.uniform(-DAILY_SWING, DAILY_SWING)
        passed, tested = rng.uniform(0, 100, SESSIONS_A_DAY) < chances, tuple(names[active].tolist())
        for lacked, has_passed in zip(withheld, passed.tolist(), strict=True):
            evidence.add(SessionOutcome(share, tested, names[lacked].tolist(), has_passed))
        for name, comparison in evidence.comparisons().items():
            if active[rule := int(name)]:
                verdict = comparison.verdict()
                first.setdefault((rule, verdict), day * SESSIONS_A_DAY)
                active[rule] = verdict != "harms"
    return first


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teams", type=int, default=300)
    parser.add_argument("--share", type=float, default=0.1)
    parser.add_argument("--days", type=int, default=400)
    options = parser.parse_args()
    teams = [run_team(seed, options.share, options.days) for seed in range(options.teams)]

    sessions = collections.defaultdict(list)
    for rule, effect in enumerate(EFFECTS.tolist()):
        right = "harms" if effect < 0 else "helps" if effect > 0 else "no difference"
        sessions[effect, right] += [team.get((rule, right), np.inf) for team in teams]
    print(f"{len(teams)} teams, {options.days * SESSIONS_A_DAY:,} sessions each, trial={options.share}")
    print(f"{'points':>6}  {'verdict':14}{'found':>6}{'half by':>9}{'9 in 10 by':>12}")
    for (effect, right), needed in sorted(sessions.items()):
        half, most = (
            f"{each:,.0f}" if each < np.inf else "-"
            for each in np.quantile(needed, [0.5, 0.9], method="higher")
        )
        print(f"{effect:+6}  {right:14}{np.isfinite(needed).mean():6.0%}{half:>9}{most:>12}")
    retired = [[EFFECTS[rule] for rule, verdict in team if verdict == "harms"] for team in teams]
    lost_a_helpful_one = sum(any(effect > 0 for effect in effects) for effects in retired)
    print(f"Teams that retired a helpful rule: {lost_a_helpful_one}")
    print(f"Teams that retired a rule with no effect: {sum(0 in effects for effects in retired)}")
    return int(100 * lost_a_helpful_one > len(teams))


if __name__ == "__main__":
    sys.exit(main())
