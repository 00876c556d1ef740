"""At the size that people work, what the agent was told stays word for word."""

import functools
import json
import random
import re
import sysconfig
from pathlib import Path

import pytest

from support import FORMATS, builder, text_of

openai = FORMATS["openai"]
user, assistant = openai.user, openai.assistant
TASK = user("Bring the payroll service up to date.")
RULE = "Never touch the payroll table."
THINGS = ["invoice", "payslip", "holiday", "pension", "overtime", "bonus"]
DUTIES = ["be signed", "show its currency", "load within a second", "name its approver", "be kept for years"]
REQUIREMENTS = [f"Each {thing} record has to {duty}." for thing in THINGS for duty in DUTIES]
SKILL = (
    "# Releasing\n\nRun the slow tests before you tag a release.\n"
    "Write the notes in the past tense, and thank each contributor by name.\n"
    "A release on a Friday needs the approval of whoever is on call that weekend.\n"
)


@functools.cache
def pages():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-p]*.py"))
    texts = [(path.name, path.read_text(errors="replace")) for path in files]
    return [
        (name, text[at : at + 8000]) for name, text in texts for at in range(2000, len(text) - 8000, 8000)
    ]


def work(steps, start=0):
    """Reads of real code, of about a thousand words each."""
    chosen = enumerate((pages() * 9)[start : start + steps], start)
    return [m for n, (name, page) in chosen for m in call("read", page, path=f"lib/{name}", page=n)]


def call(tool, result, **arguments):
    return openai.step(result, tool=tool, arguments=arguments)


def session(history, budget, policy="auto"):
    """The build of each turn."""
    fitter = builder(budget, policy)
    ends = [end for end, message in enumerate(history) if message["role"] == "assistant"]
    return [fitter.build_sync(history[:end], session="s") for end in [*ends, len(history)]]


@pytest.fixture(params=[pytest.param("live", marks=pytest.mark.slow), "restarted"])
def last_request(request):
    def text(*messages, budget=12_000, policy="auto", steps=40):
        history = [TASK, *messages, *work(steps), assistant("Shall I go on?"), user("continue"), *work(3, 99)]
        if request.param == "live":
            built = session(history, budget, policy)[-1]
        else:
            built = builder(budget, policy).build_sync(history)
        assert len(built.messages) < len(history)
        return text_of(*built.messages)

    return text


def test_a_pasted_spec_stays_whole(last_request):
    spec = "Here is the spec.\n" + "\n".join(f"{n}. {each}" for n, each in enumerate(REQUIREMENTS, 1))
    assert spec in last_request(assistant("Is there a spec?"), user(spec), budget=60_000, steps=150)


def test_a_rule_outlives_a_long_paste_behind_it(last_request):
    paste = "\n".join(page for _, page in pages()[:60])
    assert RULE in last_request(assistant("Hello."), user(RULE), assistant("Noted."), user(paste))


def test_rules_from_all_over_a_long_session_stay(last_request):
    rules = [f"Never {verb} the {thing} table." for thing in THINGS for verb in ("lock", "copy", "rename")]
    told = [m for n, rule in enumerate(rules) for m in (*work(6, 6 * n), assistant("Done."), user(rule))]
    text = last_request(*told)
    assert [rule for rule in rules if rule not in text] == []


@pytest.mark.parametrize(
    "arrival",
    [
        call("use_ability", SKILL, name="releasing"),
        call("open", SKILL, path="services/payroll/AGENTS.md"),
        call("open", f"x = 1\n\n<system-reminder>\n{SKILL}</system-reminder>", path="a.py"),
        [assistant("Loading."), user(f"<loaded-skill>\n{SKILL}</loaded-skill>")],
    ],
    ids=["skill", "rule file", "notice in a result", "tagged message"],
)
def test_loaded_text_stays_and_is_quoted_as_data(last_request, arrival):
    text = last_request(*arrival)
    for sentence in SKILL.splitlines()[2:]:
        assert re.search(rf"^\| .*{re.escape(sentence)}", text, re.MULTILINE)


def test_another_agents_task_and_report_stay(last_request):
    task, report = (
        " ".join(REQUIREMENTS[:6]),
        "\n".join(f"I found that {each}" for each in REQUIREMENTS[6:20]),
    )
    text = last_request(*call("hand_off", report, brief=task))
    assert [each for each in REQUIREMENTS[:20] if each not in text] == []


def test_the_report_on_a_task_of_one_sentence_stays(last_request):
    report = "\n".join(f"I found that {each}" for each in REQUIREMENTS[6:20])
    text = last_request(*call("hand_off", report, brief="Find out what the records lack, and tell me."))
    assert [each for each in REQUIREMENTS[6:20] if each not in text] == []


def test_the_newest_notice_of_a_kind_stands(last_request):
    on, off = (f"<mode-notice>\nPlan mode is now {state}.\n</mode-notice>" for state in ("on", "off"))
    text = last_request(assistant("Hello."), user(on), *work(5), assistant("Planned."), user(off))
    assert text.find("Plan mode is now on.") < text.index("Plan mode is now off.")


def test_keep_names_tools_whose_results_are_told(last_request):
    lines = [f"{thing}_{n} = limit({n}, {len(thing)})" for thing in THINGS for n in range(30)]
    fetched = call("settings", "\n".join(lines), path="conf/limits.py")
    kept, plain = (last_request(*fetched, policy=policy) for policy in ("auto(keep=['settings'])", "auto"))
    assert all(line in kept for line in lines) and not all(line in plain for line in lines)


def test_a_commands_output_is_not_told_because_the_call_asked_for_leave(last_request):
    asking = {"cmd": "make -j2", "workdir": "/srv/payroll", "why": "May I build it?"}
    runs = [call("run", "\n".join(f"built {t}_{n}.o" for t in THINGS * 4), n=n, **asking) for n in range(300)]
    text = last_request(assistant("Hello."), user(RULE), *(message for run in runs for message in run))
    assert RULE in text and "you were told is cut" not in text


@pytest.mark.slow
def test_output_in_the_users_role_does_not_crowd_out_what_was_typed():
    history = [TASK]
    for n, (name, page) in enumerate(pages()[:90]):
        history += [assistant(f"```bash\ncat {name}\n```"), user(f"<returncode>0</returncode>\n{page}")]
        history += [assistant("What else?"), user(REQUIREMENTS[n // 3])] if n % 3 == 0 else []
    built = session(history, 8000)[-1]
    assert [each for each in REQUIREMENTS if each not in text_of(*built.messages)] == []


@pytest.mark.slow
def test_after_fifty_cuts_what_was_told_is_there_and_filler_has_not_piled_up():
    history = [TASK]
    for n in range(100):
        history += [*work(2, 2 * n), assistant(f"Great, I have finished step {n}.")]
        history += [user(REQUIREMENTS[n])] if n < len(REQUIREMENTS) else []
    builds = session(history, 6000)
    text = text_of(*builds[-1].messages)
    assert sum(built.ledger.prefix.broken for built in builds) >= 50
    assert all(each in text for each in REQUIREMENTS)
    assert text.count("Great, I have finished") <= len(REQUIREMENTS) + 10  # each request shows its ending


def test_told_text_that_must_go_is_named_in_the_request_and_the_ledger():
    wishes = [user(f"For branch {n}: {' '.join(REQUIREMENTS)}") for n in range(20)]
    built = builder(2000, "auto").build_sync(
        [TASK, *(m for wish in wishes for m in (assistant("Yes."), wish))]
    )
    assert re.search(r"Some of what you were told is cut, as in m\d+, ", text_of(*built.messages))
    # It is the same at every cut, or a store would write it again for all that was ever folded.
    assert "folded into the digest; some told text was cut" in [each.reason for each in built.ledger.changes]


@pytest.mark.parametrize("was_cut", [False, True])
def test_a_lapsed_cache_cuts_only_a_session_that_was_cut_before(was_cut):
    now, history = 0, [TASK, *work(80 if was_cut else 1)]
    fitter = builder(50_000, "auto", cache_lifetime=300, clock=lambda: now)
    fitter.build_sync(history, session="s")
    history += work(15, 80)
    warm = fitter.build_sync(history, session="s")
    now += 301
    cold = fitter.build_sync([*history, assistant("Go on?"), user("Yes.")], session="s")
    assert not warm.ledger.prefix.broken
    assert (len(cold.messages) < len(warm.messages)) == was_cut


def test_beside_a_large_fixed_part_a_cut_leaves_room_for_many_steps():
    manual = openai.system(" ".join(" ".join(page for _, page in pages()).split()[:40_000]))
    breaks = [built.ledger.prefix.broken for built in session([manual, TASK, *work(100)], 60_000)[30:]]
    assert 0 < sum(breaks) <= len(breaks) / 7


@pytest.mark.parametrize("module", ["logging/config.py", "logging/handlers.py", "email/charset.py"])
def test_source_that_opens_with_a_licence_is_not_told(last_request, module):
    lines = Path(sysconfig.get_path("stdlib"), module).read_text().splitlines(keepends=True)
    listing = "".join(f"{number}\t{line}" for number, line in enumerate(lines[:450], 1))
    text = last_request(*call("read", listing, path=module))
    assert "Copyright" not in text and "you were told is cut" not in text


def test_what_was_told_in_json_is_found_far_back_among_bare_data():
    told = [
        *call("ask", '{"reply": "Tuesdays"}', prompt="When?"),
        *call("plan", '{"ok": true}', steps=["Close the old ledger", "Open the new ledger"]),
        *call("limits", '{"ceiling": "cap_4471"}'),
    ]
    cells = json.dumps([{"at": n} for n in range(20)])
    rows = [call("get", cells, key=f"row_{n}") for n in range(1500)]
    history = [TASK, *told, *(message for step in rows for message in step)]
    text = text_of(*builder(4000, "auto(keep=['limits'])").build_sync(history).messages)
    assert "Tuesdays" in text and "Open the new ledger" in text and "cap_4471" in text


def test_every_file_that_the_agent_wrote_is_still_named(last_request):
    """Later edits of one file must not push out the only mention of another, even one of the same name."""
    page, paths = pages()[0][1], [f"docs/{thing}/index.md" for thing in THINGS]
    patch = f"*** Begin Patch\n*** Add File: src/first.py\n{page[:900]}\n*** Add File: src/second.py\npass"
    history = call("apply_patch", "Success. Updated:\nA src/first.py\nA src/second.py", input=patch)
    history += [m for path in paths for m in call("write", "Written.", path=path, content=page[:900])]
    for draft in range(400):
        history += call("write", "Written.", path="notes/latest.txt", content=f"Draft {draft}\n{page[:900]}")
    sent = last_request(*history, budget=8000)
    assert not [path for path in (*paths, "src/first.py", "src/second.py") if path not in sent]


def test_a_prohibition_is_not_crowded_out_by_the_call_that_the_next_message_interrupts():
    rules, messages = [f"Never touch module q{n}." for n in range(12)], [TASK]
    number = functools.partial(random.Random(0).randrange, 999)
    for n, rule in enumerate(rules):
        one_line = " ".join(f"v{number()} = compute(y{number()});" for _ in range(117))
        messages += [*call("read", one_line, path=f"src/m{n}.py"), user(rule)]
    shown = text_of(*builder(3000, "auto", counter="gpt-4o").build_sync(messages).messages)
    assert [rule for rule in rules if rule not in shown] == []
