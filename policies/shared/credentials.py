"""Finds credentials that passed through a conversation unused, so that no excerpt spreads them."""

import collections
import re
from collections.abc import Iterable, Iterator

from turnbudget.harness.conversation.items import Item
from turnbudget.harness.policy import View
from turnbudget.harness.runtime import cached_by_text
from turnbudget.harness.text import CACHED_BYTES, lower_in_place

WITHHELD = "[credential withheld]"
PLAIN_WORD = 12  # a credential of fewer letters, such as "postgres", may be a word elsewhere
SHORTEST = 4  # characters
FEW = 200  # credentials

# How the name of a credential ends.
_NAMES = (
    *("password", "passwd", "passphrase", "pwd", "_pass", "secret", "token", "credential", "authorization"),
    *(f"{kind}{separator}key" for kind in ("api", "access", "private") for separator in ("", "_", "-", " ")),
    *("passwort", "contraseña", "mot de passe", "senha", "пароль", "密码", "パスワード", "비밀번호"),
)
_NAME = re.compile(rf"(?:{'|'.join(_NAMES)})(?:[-_]?(?:key|base|value|hash))*", re.IGNORECASE)
_OPTION = r"(?-i:--?[a-z][a-z-]*=|--[a-z]+-[a-z])"  # the next one of a command, as in `./token -count=1`
_NAMED = re.compile(
    _NAME.pattern
    + rf"""\\?["']?(?P<separator>[ \t]*[:=：][ \t]*| is | (?!{_OPTION}))(?:(?:bearer|basic) )?"""
    r"""(?:\\?["'](?:(?:bearer|basic) )?(?P<quoted>[^"'\\\n]{6,})"""
    r"""|(?P<plain>[^\s"'\\,;()\[\]{}，。]{6,}+)(?![(\[]))""",
    re.IGNORECASE,
)
_CURSOR = re.compile(r"(?:page|next|continuation|cursor|sync|pagination)[-_]?$", re.IGNORECASE)
# It says where the credential is, or what it is like, as "sk-..." does.
_REFERENCE = re.compile(r"`?[$<%/~*].*|\(.* .*\) *|[A-Za-z_-]*[-_]\.{3}`?")
_NAME_IN_CODE = re.compile(r"[^\W\d]+(?:\.[^\W\d]+)*")

_PREFIXES = (
    "sk- sk_live_ sk_test_ rk_live_ whsec_ ghp_ gho_ ghs_ github_pat_ glpat- xoxb- xoxp- AKIA AIza hf_"
)
# By the form that their issuers give them. The key is a text that any match holds.
_FORMS = {
    "://": re.compile(r"://[^\s/:@]*:([^\s/@$]{4,})@"),
    "-----BEGIN": re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----([\w\s+/=\\]+)"),
    "eyJ": re.compile(r"\b(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]+)"),
    "Bearer ": re.compile(r"Bearer ([\w.~+/-]{16,}=*)"),
    "_KEY": re.compile(r"""_KEY ?[=:] ?["']?((?=[A-Za-z_+/-]*\d)[\w+/-]{16,}=*)"""),
    **{start: re.compile(rf"\b({start}(?=[\w-]*[\dA-Z])[\w-]{{16,}})") for start in _PREFIXES.split()},
}


def credentials_in(texts: Iterable[str]) -> set[str]:
    return {credential for text in set(texts) for credential in _remembered_in(text)}


class Withholder:
    """Takes the credentials that were `found` out of any text."""

    def __init__(self, found: set[str]) -> None:
        self._words = {each for each in found if each.isalpha() and len(each) < PLAIN_WORD}
        self._unmistakable = sorted(found - self._words, key=_longest_first)
        self._by_start: dict[str, list[str]] = collections.defaultdict(list)
        for credential in self._unmistakable:
            self._by_start[credential[:SHORTEST]].append(credential)

    def withheld(self, text: str) -> str:
        for credential in self._candidates(text):
            text = text.replace(credential, WITHHELD)
        for pattern in (_NAMED, _FORMS["://"]) if self._words else ():
            text = pattern.sub(self._without_word, text)
        return text

    def _candidates(self, text: str) -> list[str]:
        """A large export may hold a credential in every row, too many to seek each in every excerpt."""
        if len(self._unmistakable) <= FEW:
            return self._unmistakable
        starts = {text[at : at + SHORTEST] for at in range(len(text))}
        listed = (each for start in starts for each in self._by_start.get(start, ()))
        return sorted(listed, key=_longest_first)

    def _without_word(self, found: re.Match[str]) -> str:
        value = _value(found)
        return WITHHELD.join(found[0].rsplit(value, 1)) if value in self._words else found[0]


class Credentials(Withholder):
    """Those in the text of `items` that no call of the conversation has passed on."""

    def __init__(self, items: Iterable[Item], view: View) -> None:
        if found := credentials_in(part.text for item in items for part in item.parts):
            passed = "\n".join(call.arguments for item in view.given.values() for call in item.calls)
            found = {credential for credential in found if credential not in passed}
        super().__init__(found)


def _longest_first(credential: str) -> tuple[int, str]:
    return -len(credential), credential


@cached_by_text(CACHED_BYTES)
def _remembered_in(text: str) -> frozenset[str]:
    """Every cut looks at the whole history, which must not be searched again each time."""
    return frozenset(_search(text))


def _search(text: str) -> Iterator[str]:
    for sign, form in _FORMS.items():
        for found in form.findall(text) if sign in text else ():
            yield from (line for line in found.replace("\\n", " ").split() if len(line) >= SHORTEST)
    lowered = lower_in_place(text)
    if names := [name for name in _NAMES if name in lowered]:
        starts = sorted(found.start() for name in names for found in re.finditer(re.escape(name), lowered))
        yield from filter(None, map(_named_value, _named_at(starts, text)))
        yield from _in_columns(text)


def _named_at(starts: Iterable[int], text: str) -> Iterator[re.Match[str]]:
    """Trying the pattern only where a name starts is many times faster than a search with it."""
    end = 0
    for start in starts:
        if start >= end and (found := _NAMED.match(text, start)):
            end = found.end()
            yield found


def _value(found: re.Match[str]) -> str:
    """Without the end of the sentence, or of the span of code, that it stands in."""
    value = found[found.lastindex or 0]
    return value.rstrip("." if value[0] == "`" else ".`") if found.lastgroup == "plain" else value


def _named_value(found: re.Match[str]) -> str | None:
    value, separator = _value(found), found["separator"]
    is_cursor = _CURSOR.search(found.string, max(0, found.start() - 14), found.start())
    if is_cursor or len(value) < SHORTEST or _REFERENCE.fullmatch(found["quoted"] or found["plain"]):
        return None
    if separator in (" ", " is "):  # as in "the token is expired"
        return value if re.search(r"\d", value) and re.search(r"[^\W\d]", value) else None
    if not (found["plain"] and _NAME_IN_CODE.fullmatch(value)):
        return value
    # `token = request.token`, `login(token=my_token)` and `token: string` give no credential.
    is_passed_on = value.lower().endswith(_NAMES) and value.islower()
    is_literal = separator == "=" or (value.isalpha() and len(value) >= PLAIN_WORD)
    return value if is_literal and not is_passed_on else None


def _in_columns(text: str) -> Iterator[str]:
    """The cells under a heading that names a credential, in comma-separated values."""
    lines = text.splitlines()
    headings = lines[0].split(",") if len(lines) > 1 else []
    columns = [
        place for place, heading in enumerate(headings) if _NAME.search(heading) and " " not in heading
    ]
    for row in (line.split(",") for line in lines[1:]) if columns and len(headings) > 1 else ():
        yield from (row[place] for place in columns if len(row) == len(headings) and len(row[place]) >= 6)
