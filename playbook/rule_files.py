"""Reads the rules of an ACE playbook or a Markdown file, and writes entries as Markdown."""

import itertools
import re
import textwrap
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.text import sentences, single_spaced, without_colours
from turnbudget.harness.textfile import MEBIBYTE, name_of, read_text
from turnbudget.playbook.entry import Entry
from turnbudget.playbook.front_matter import FrontMatter, read_front_matter
from turnbudget.playbook.paths import as_paths
from turnbudget.playbook.selection import bullet, by_heading

SCOPE_HEADING = "Scope: "
MAX_BYTES = 4 * MEBIBYTE  # Markdown is slow to parse
MAX_DEPTH = 50
TITLE_WORDS = 2  # a longer heading with nothing under it may be an order

_ACE_BULLET = re.compile(r"\s*(?:[-*] (?=.*helpful\s*=))?\[([^\W\d][\w-]*-\d+)\](?:\s+|$)(.*)", re.IGNORECASE)
_ACE_COUNTS = re.compile(r"helpful\s*=\s*(\d{1,15})[\s,]+harmful\s*=\s*(\d{1,15})\s*::(.*)", re.IGNORECASE)
_MARKER = re.compile(r"\s*(?:[-*+]|\d+[.)])(?:\s+|$)")
_PILED_BULLETS = re.compile(rf"(?:\s*+[-*+]\s){{{MAX_DEPTH + 1},}}+\s*+[^-*]")  # very slow to parse
_YAML_KEY = re.compile(r"""\{?\s*["']?[\w-]+["']?:\s""")
_YAML_RULE = re.compile(r"(?:^|^\{|, )rule:\s", re.MULTILINE)
_PATHS_HEADING = re.compile(r"Paths: (`[^`]+`(?:, `[^`]+`)*)")
_TITLE = re.compile(r"\*\*[^*]+\*\*|\w+(?:[ /&-]+\w+){0,3}")  # all bold, or a few words with no full stop
_CODE_SPAN = re.compile(r"(`+)[^`].*?\1", re.DOTALL)
_IMPORT = re.compile(r"(?<![^\s(*])@((?:\\ |[^\s\0#*()])*[\w/])")
# A badge, a link within the page, a tag, or a line that only imports a file.
_WORDLESS = re.compile(
    r"\[?!\[[^\[\]]*\]\([^()]*\)(?:\]\([^()]*\))?|\[[^\[\]]*\]\(#[^()]*\)|</?\w[^<>]*>|^ *@\S+\.\w+$",
    re.MULTILINE,
)
_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
# No list of verbs finds every order, so it is the few kinds of filler that are recognised. They are English.
_ABOUT_ITSELF = re.compile(
    r"(?:(?:this|these|the) (?:\S+ )?(?:file|document|guide|page|section|instructions"
    r"|repo|repository|project)"
    r" (?:is an?|was|are based|(?:provide|contain|describe|explain|cover|outline|give|hold)s?)"
    r"|welcome|thanks|thank you|last updated)\b",
    re.IGNORECASE,
)
_DEFINITION = re.compile(r"(?:\S+ ){1,3}is an? ")
_SAYS_MORE = re.compile(r"(?:It|They) ")
_MAY_ORDER = re.compile(
    r"[`;]|n['’]t\b|\b(?:must|shall|should|never|always|only|not?|every|all|any|you|please|so|use|follow|read"
    r"|keep|avoid|prefer\w*|requir\w+|needs?|expect\w*|mandatory|important|forbid\w*|before|unless)\b",
    re.IGNORECASE,
)
# A copy from a web page leaves no-break spaces here, which would hide a bullet inside the one before.
_MARGIN = re.compile(r"^[ \xa0]*+(?:(?:[-*+]|#{1,6}|\d{1,9}[.)])[ \xa0]+)?", re.MULTILINE)
_CONFLICT_MARKER = re.compile(r"(?:<{7}|>{7}|\|{7})(?: |$)")
# Markdown reads each of these on to its end mark, or else to the end of the file.
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![CDATA[": "]]>"} | {
    f"<{tag}": f"</{tag}>" for tag in ("pre", "script", "style", "textarea")
}


class TextAtLine(NamedTuple):
    line: int
    text: str


@dataclass
class RuleFile:
    front_matter: FrontMatter
    entries: list[Entry] = field(default_factory=list)
    imports: list[TextAtLine] = field(default_factory=list)  # what follows each `@` outside code
    left_out: list[TextAtLine] = field(default_factory=list)  # all the text that is in no entry


def read_rules(path: Path, keeps_filler: Callable[[str], bool] = lambda rule: False) -> RuleFile:
    """The rules in an ACE playbook or a Markdown file. Raises `InvalidInput` if it is half edited."""
    text, name = without_colours(read_text(path, MAX_BYTES)), name_of(path)
    lines = _MARGIN.sub(lambda found: found[0].replace("\xa0", " "), text).split("\n")
    found = RuleFile(front_matter := read_front_matter(lines, path))
    _refuse_conflict_markers(lines[: front_matter.end], name)
    body = [""] * front_matter.end + textwrap.dedent("\n".join(lines[front_matter.end :])).split("\n")
    first = next((line for line in body if _ACE_BULLET.match(line) or _MARKER.match(line)), "")
    if _ACE_BULLET.match(first):
        used = _read_ace(found, body, name)
    else:
        used = _read_markdown(found, body, name, keeps_filler)
    found.left_out = list(_passages(lines, used | front_matter.scope_lines))
    if _is_yaml(path, [entry.rule for entry in found.entries], first):
        raise InvalidInput(
            f"{name}: it is a YAML playbook, and import reads Markdown or ACE lines; "
            "copy its entries, or import what `turnbudget playbook export` prints for it"
        )
    return found


def _passages(lines: Sequence[str], used: Container[int]) -> Iterator[TextAtLine]:
    """Each run of lines that have words and were not used."""
    unused = [index not in used and any(map(str.isalnum, line)) for index, line in enumerate(lines)]
    for is_unused, run in itertools.groupby(range(len(lines)), unused.__getitem__):
        if is_unused:
            indexes = list(run)
            yield TextAtLine(indexes[0] + 1, _joined([lines[index] for index in indexes]))


def _refuse_conflict_markers(lines: Sequence[str], name: str, examples: Container[int] = ()) -> None:
    for index, line in enumerate(lines):
        # A lone ======= under a bullet is what a hasty resolution leaves. Elsewhere it underlines a heading.
        is_divider = line.rstrip() == "=======" and index > 0 and _MARKER.match(lines[index - 1])
        if (is_divider or _CONFLICT_MARKER.match(line)) and index not in examples:
            raise InvalidInput(
                f"{name}, line {index + 1}: this is git's conflict marker; settle the conflict"
            )


def _refuse_if_unclosed(block: SyntaxTreeNode, lines: Sequence[str], name: str) -> None:
    """Code or HTML that is never closed would swallow the rules that follow it."""
    start, end = _span(block).start, _span(block).stop
    if block.type == "fence":
        # An unclosed fence runs to the end of the next code block, so that block's opening is inside it.
        reopened = re.search(rf"(?m)^{re.escape(block.markup)}[^\W\d][\w+-]*\s*$", block.content)
        closing = lines[end - 1].strip()
        if reopened or end == start + 1 or not closing.startswith(block.markup) or closing.strip("`~"):
            raise InvalidInput(
                f"{name}, line {start + 1}: this code fence, or an earlier one, is never closed"
            )
    elif block.type == "html_block":
        html = block.content.lstrip().casefold()
        for opening, closing in _HTML_ENDS.items():
            if re.match(rf"(?i){re.escape(opening)}(?:(?<!\w)|[\s>])", html) and closing not in html:
                raise InvalidInput(f"{name}, line {start + 1}: this {opening} is never closed by {closing}")


def _is_yaml(path: Path, rules: Sequence[str], first_bullet: str) -> bool:
    """A YAML list is Markdown too, and each entry would become a rule, keys and all."""
    if {".yaml", ".yml"} & {suffix.lower() for suffix in path.suffixes}:
        return bool(_YAML_KEY.match(_item_text([first_bullet]))) or any(map(_YAML_RULE.search, rules))
    return bool(rules) and all(map(_YAML_RULE.search, rules))


def _read_ace(into: RuleFile, lines: Sequence[str], name: str) -> set[int]:
    """A bullet runs on to the next bullet or section, whatever it holds. Returns the lines that were used."""
    _refuse_conflict_markers(lines, name)
    bullets: list[tuple[int, int, Entry, list[str]]] = []  # its line, its section's, the entry and its text
    body: list[str] | None = None
    section, section_line = "", 0
    fence = 0  # the line of the code fence that is open
    for number, line in enumerate(lines, 1):
        if found := _ACE_BULLET.match(line):
            if fence and any(later.startswith("## ") for later in lines[fence:number]):
                raise InvalidInput(f"{name}, line {fence}: this code fence is never closed")
            entry, body, fence = Entry(found[1], "", section=section), [found[2]], 0
            if counts := _ACE_COUNTS.match(found[2]):
                entry, body = replace(entry, helped=int(counts[1]), harmed=int(counts[2])), [counts[3]]
            elif re.match(r"(?i)(helpful|harmful)\s*=", found[2]):
                raise InvalidInput(f"{name}, line {number}: expected 'helpful=N harmful=N :: rule'")
            bullets.append((number, section_line, entry, body))
        elif line.startswith("## ") and not fence:
            section, section_line, body = line[3:].strip(), number, None
        elif body is not None:
            body.append(line)
            if line.lstrip().startswith("```") and line.count("```") == 1:
                fence = 0 if fence else number
    used: set[int] = set()
    for number, section_line, entry, body in bullets:
        if rule := _joined(body):
            into.entries.append(replace(entry, rule=rule))
            used.update([section_line - 1], range(number - 1, number - 1 + len(body)))
    return used


def _read_markdown(
    into: RuleFile, lines: Sequence[str], name: str, keeps_filler: Callable[[str], bool]
) -> set[int]:
    """Returns the lines that were used.

    A rule's headings and lead-in become its section: under "Never:", a bullet alone would say the opposite.
    """
    blocks = _markdown_blocks(lines, name)
    for block in blocks:
        _refuse_if_unclosed(block, lines, name)
    _refuse_conflict_markers(lines, name, _lines_of(block for block in blocks if block.type == "fence"))
    into.imports = [
        TextAtLine(_span(node).start + offset, target.replace("\\ ", " "))
        for block in blocks
        for node in block.walk()
        if node.type == "inline"
        for offset, line in enumerate(_CODE_SPAN.sub(_line_ends, node.content).split("\n"), 1)
        for target in _IMPORT.findall(line)
    ]
    used = {each.line - 1 for each in into.imports if _IMPORT.fullmatch(_item_text([lines[each.line - 1]]))}
    for titles, parts in _statements(blocks):
        rule = _rule_text(parts, lines)
        if rule and (not _is_filler(parts[0], rule, not into.entries) or keeps_filler(rule)):
            into.entries.append(_entry(rule, titles))
            used |= _lines_of([*titles, *parts])
    return used


def _statements(blocks: list[SyntaxTreeNode]) -> Iterator[tuple[list[SyntaxTreeNode], list[SyntaxTreeNode]]]:
    """Each bullet or block that could be a rule: the titles over it, then itself and what it takes along."""
    headings: list[SyntaxTreeNode] = []
    lead_in: list[SyntaxTreeNode] = []
    index = 0
    while index < len(blocks):
        block, following = blocks[index], blocks[index + 1 : index + 2]
        taken = []
        if block.type == "heading":
            headings = [above for above in headings if above.tag < block.tag]
            is_bare = all(each.type == "heading" and each.tag <= block.tag for each in following)
            if is_bare and len(_words(block).split()) > TITLE_WORDS:
                yield headings, [block]
            headings = [*headings, block]
        elif block.type.endswith("_list"):
            *items, last = block.children
            if _ends_in_colon(last) and following and _is_example(following[0]):
                taken = following
            for parts in (*([item] for item in items), [last, *taken]):
                yield headings + lead_in, parts
        elif not (block.type == "hr" or _leads_into_list(blocks, index)):
            taken = _taken_along(blocks, index)
            yield headings, [block, *taken]
        lead_in = [block] if _leads_into_list(blocks, index) else []
        index += 1 + len(taken)


def _taken_along(blocks: list[SyntaxTreeNode], first: int) -> list[SyntaxTreeNode]:
    """Words take the code and tables that follow them, and words that end in a colon take any block."""
    end = first + 1
    while end < len(blocks) and blocks[first].type == "paragraph":
        is_apart = blocks[end].type in ("heading", "hr") or _leads_into_list(blocks, end)
        is_announced = blocks[end - 1].type == "paragraph" and _ends_in_colon(blocks[end - 1])
        if is_apart or not (is_announced or _is_example(blocks[end])):
            break
        end += 1
    return blocks[first + 1 : end]


def _span(block: SyntaxTreeNode) -> range:
    assert block.map
    return range(*block.map)


def _lines_of(blocks: Iterable[SyntaxTreeNode]) -> set[int]:
    return {index for block in blocks for index in _span(block)}


def _line_ends(found: re.Match[str]) -> str:
    return "\n" * found[0].count("\n")


def _words(block: SyntaxTreeNode) -> str:
    """The text of a block on one line, without its code blocks."""
    texts = [node.content for node in block.walk() if node.type in ("inline", "html_block")]
    return single_spaced(" ".join(texts))


def _ends_in_colon(block: SyntaxTreeNode) -> bool:
    return _words(block).rstrip("*_").endswith(":")


def _is_example(block: SyntaxTreeNode) -> bool:
    """Code or a table. To this parser, a table is a paragraph."""
    return block.type in ("fence", "code_block") or (block.type == "paragraph" and _words(block)[:1] == "|")


def _leads_into_list(blocks: list[SyntaxTreeNode], index: int) -> bool:
    """Before a list: words that end in a colon, a title, or an opening tag such as <never>."""
    block = blocks[index]
    if not any(each.type.endswith("_list") for each in blocks[index + 1 : index + 2]):
        return False
    if block.type == "paragraph":
        return _ends_in_colon(block) or bool(_TITLE.fullmatch(_words(block)))
    return block.type == "html_block" and bool(re.fullmatch(r"<\w[^<>]*>", _words(block)))


def _rule_text(parts: Sequence[SyntaxTreeNode], lines: Sequence[str]) -> str:
    first = parts[0]
    own = lines[_span(first).start : _span(parts[-1]).stop]
    if first.type == "list_item":
        size = len(_span(first))
        return "\n\n".join(filter(None, (_item_text(own[:size]), "\n".join(own[size:]).rstrip())))
    if first.type == "heading":
        return _words(first)
    if first.type == "blockquote":
        return _joined([re.sub(r"^ *> ?", "", line) for line in own])
    text = "\n".join(own)
    if first.type == "html_block":  # to comment a rule out is to delete it
        text = _COMMENT.sub("", text)
    text = _joined((textwrap.dedent(text) if first.type == "code_block" else text).split("\n"))
    return text if _has_words(text) else ""


def _has_words(text: str) -> bool:
    return any(map(str.isalpha, _WORDLESS.sub("", text)))


def _is_filler(block: SyntaxTreeNode, rule: str, opens_file: bool) -> bool:
    """A bullet with no words of its own, or a paragraph that only says what the file or the project is."""
    if block.type == "list_item":
        return bool(_WORDLESS.search(rule)) and not _has_words(rule)
    if block.type not in ("paragraph", "blockquote") or _MAY_ORDER.search(rule) or "\n\n" in rule:
        return False
    first, *rest = sentences(" ".join(rule.replace("*", "").split())) or [""]
    introduces = _ABOUT_ITSELF.match(first) or (opens_file and _DEFINITION.match(first))
    return bool(introduces) and all(_ABOUT_ITSELF.match(each) or _SAYS_MORE.match(each) for each in rest)


def _entry(rule: str, titles: Sequence[SyntaxTreeNode]) -> Entry:
    scopes, sections = [], []
    paths: tuple[str, ...] = ()
    for block in titles:
        title = _words(block)
        if block.type != "heading":
            sections.append(title.replace("**", ""))
        elif title.startswith(SCOPE_HEADING):
            scopes.append(title.removeprefix(SCOPE_HEADING))
        elif listed := _PATHS_HEADING.fullmatch(title):
            paths = as_paths(listed[1].split("`")[1::2])
        elif title and not (block.tag == "h1" and re.fullmatch(r"(?i)\S+\.md", title)):  # the file's own name
            sections.append(title)
    return Entry("", rule, " / ".join(scopes), " > ".join(sections), paths)


def _markdown_blocks(lines: Sequence[str], name: str) -> list[SyntaxTreeNode]:
    """At its own limit the parser skips the rest of the file without a word, so ours is lower."""
    levels = 2 * MAX_DEPTH  # a list and its item are one each
    parser = MarkdownIt(options_update={"maxNesting": levels + 4}).disable("inline")
    too_deep = [index for index, line in enumerate(lines) if _PILED_BULLETS.match(line)]
    tokens = [] if too_deep else parser.parse("\n".join(lines))
    openers = (token for token in tokens if token.type.endswith(("list_open", "blockquote_open")))
    too_deep += [token.map[0] for token in openers if token.map and token.level >= levels]
    if too_deep:
        raise InvalidInput(f"{name}, line {too_deep[0] + 1}: nested more than {MAX_DEPTH} deep")
    return SyntaxTreeNode(tokens).children


def _item_text(lines: Sequence[str]) -> str:
    marker = _MARKER.match(lines[0])
    width = marker.end() if marker else 0
    rest = (re.sub(rf"^ {{0,{width}}}", "", line) for line in lines[1:])
    return _joined([lines[0][width:], *rest])


def _joined(lines: Sequence[str]) -> str:
    return "\n".join(line.rstrip() for line in lines).strip()


def markdown(entries: Sequence[Entry]) -> str:
    """The entries as Markdown that imports as the same rules, scopes, paths and sections."""
    return "\n\n".join(_blocks(entries)) + "\n"


def _blocks(entries: Sequence[Entry]) -> Iterator[str]:
    ordered = sorted(entries, key=lambda entry: (sorted(entry.parts), entry.paths))
    for (parts, paths), group in itertools.groupby(ordered, lambda entry: (entry.parts, entry.paths)):
        scoped = list(group)
        titles = [SCOPE_HEADING + scoped[0].scope] if parts else []
        titles += ["Paths: " + ", ".join(f"`{pattern}`" for pattern in paths)] if paths else []
        for level, title in enumerate(titles, 2):
            yield f"{'#' * level} {title}"
        for section, members in by_heading(scoped, lambda entry: entry.section).items():
            if section:
                yield f"{'#' * (2 + len(titles))} {' '.join(section.split())}"
            if members:
                yield "\n".join(map(bullet, members))
