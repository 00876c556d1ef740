import pytest

from turnbudget.evals.scoring import score
from turnbudget.evals.selection import Fragment
from turnbudget.evals.summary import wilson_interval
from turnbudget.evals.tasks import Task

TEXTS = {"a": "Ada owns the mill.", "b": "Old news. Ada lives in New Ross.", "c": "It rained."}
TASK = Task(
    id="t",
    category="two_facts",
    question="Where does the mill's owner live?",
    documents=[{"id": source, "order": 0, "text": text} for source, text in TEXTS.items()],
    answers=["New Ross"],
    evidence={"a": "Ada owns the mill", "b": "Ada lives in New Ross"},
)


def scored(response="", shown=TEXTS):
    return score(TASK, [Fragment(id=source, text=text) for source, text in shown.items()], response)


@pytest.mark.parametrize("response", ["New Ross", " new-ross. ", "NEWROSS [b]", "[a] New Ross [b]"])
def test_exact_ignores_case_spacing_punctuation_and_citations(response):
    assert scored(response).exact


@pytest.mark.parametrize("response", ["", "Ross", "in New Ross", "[New Ross]", "New Ross 2"])
def test_exact_takes_nothing_else(response):
    assert not scored(response).exact


def test_a_shortened_record_keeps_its_id_but_may_lose_its_fact():
    scores = scored(shown={**TEXTS, "b": "Old news."})
    assert (scores.ids_retained, scores.evidence_retained) == (True, False)
    assert (list(scores.present_facts), list(scores.missing_facts)) == (["a"], ["b"])


def test_a_summary_keeps_facts_but_not_their_ids():
    scores = scored(shown={"summary": " ".join(TEXTS.values())})
    assert (scores.ids_retained, scores.evidence_retained) == (False, True)


def test_the_same_words_in_another_source_are_not_the_evidence():
    assert list(scored(shown={"a": TEXTS["a"], "c": TEXTS["b"]}).missing_facts) == ["b"]


def test_citations_are_right_irrelevant_or_unknown():
    scores = scored("New Ross [a, c] [z] [a] []")
    assert (scores.citations, scores.right_citations, scores.unknown_ids) == (["a", "c", "z"], ["a"], ["z"])
    assert not scores.cited


def test_grounded_needs_the_answer_the_citations_and_the_evidence():
    assert scored("New Ross [a][b]").grounded_exact
    assert not scored("Cork [a][b]").grounded_exact
    assert not scored("New Ross").grounded_exact
    assert not scored("New Ross [a][b]", shown={"a": TEXTS["a"]}).grounded_exact


@pytest.mark.parametrize(
    ("passed", "total", "interval"), [(0, 10, (0, 0.278)), (5, 10, (0.237, 0.763)), (10, 10, (0.722, 1))]
)
def test_wilson_intervals(passed, total, interval):
    assert wilson_interval(passed, total) == interval
