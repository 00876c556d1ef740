"""Finds a repository's rule files, follows their `@file` imports, and works out where each one applies."""

import collections
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from turnbudget.harness.textfile import decoded, read_bytes
from turnbudget.playbook.rule_files import RuleFile, TextAtLine, read_rules

# A rule file's path, after that of the folder that it governs.
_RULE_FILE = re.compile(
    r"(?:^|/)(?:(?:AGENTS|CLAUDE|GEMINI)\.md|\.(?:cursor|windsurf|cline)rules|\.claude/CLAUDE\.md"
    r"|\.github/copilot-instructions\.md|\.github/instructions/.+\.instructions\.md"
    r"|(?:\.(?:claude|cursor|windsurf)/rules|\.clinerules)/.+\.mdc?)$"
)
_TOOL_FOLDERS = {".claude", ".cursor", ".github", ".windsurf", ".clinerules"}
_OTHERS_CODE = {".git", "node_modules", "site-packages", "vendor"}
_PROSE = {".md", ".mdc", ".mdx", ".markdown", ".txt"}  # so `@.env` cannot copy secrets into a playbook


class Reach(NamedTuple):
    paths: tuple[str, ...] = ()  # with none, it applies to every file
    scope: str = ""  # that a turn must have, for rules that are sent only on request

    def joined(self, other: "Reach") -> "Reach":
        """For a file that is reached in two ways."""
        if self.scope != other.scope:
            return min(self, other, key=lambda reach: reach.scope)
        paths = tuple(dict.fromkeys(self.paths + other.paths)) if self.paths and other.paths else ()
        return Reach(paths, self.scope)


@dataclass
class Source:
    """A file that was read."""

    rules: RuleFile
    reach: Reach
    heads: set[Path] = field(default_factory=set)  # the files that were named or found, and that lead to it
    not_followed: list[TextAtLine] = field(default_factory=list)  # its imports, each with the reason


def is_rule_file(path: Path) -> bool:
    return bool(_RULE_FILE.search(path.as_posix()))


class Repository:
    """The git repository that holds a file or a folder. Outside git, it is the folder itself."""

    def __init__(self, source: Path) -> None:
        source = source.parent.resolve() / source.name if source.is_file() else source.resolve()
        folder = source if source.is_dir() else source.parent
        above = [folder, *folder.parents]
        with_git = (each for each in above if (each / ".git").exists())
        with_tool = (each.parent for each in above[:4] if each.name in _TOOL_FOLDERS)
        self.root = next(with_git, None) or next(with_tool, folder)
        self.skipped: dict[Path, str] = {}  # the rule files that `find` passed over, and why
        self._ignore_file = functools.cache(_ignore_file)

    def find(self, folder: Path) -> list[Path]:
        """The rule files in a folder and below it, the outermost first."""
        found = []
        for parent, folders, names in os.walk(folder.resolve()):
            folders[:] = sorted(name for name in folders if self._is_searched(Path(parent, name)))
            for path in (
                Path(parent, name) for name in sorted(names) if _RULE_FILE.search(f"{parent}/{name}")
            ):
                if obstacle := self._obstacle(path):
                    self.skipped[path] = obstacle
                else:
                    found.append(path)
        return sorted(found, key=lambda path: len(self._governed(path)))

    def read(self, heads: Iterable[Path], keeps_filler: Callable[[str], bool]) -> dict[Path, Source]:
        """These files and all that they import, by their real paths."""
        sources: dict[Path, Source] = {}
        read = functools.cache(lambda path: read_rules(path, keeps_filler))
        for head in heads:
            place = head.parent.resolve() / head.name  # a link governs the folder that it is in
            waiting, seen = collections.deque([(head, self._own_reach(place, read(head)))]), set()
            while waiting:
                path, reach = waiting.popleft()
                if (real := path.resolve(), reach) in seen:
                    continue
                seen.add((real, reach))
                source = sources.setdefault(real, Source(read(path), reach))
                source.reach = source.reach.joined(reach)
                source.heads.add(place)
                for imported in self._imports(real, source):
                    own = read(imported).front_matter.paths and self._own_reach(imported, read(imported))
                    waiting.append((imported, own or reach))
        return sources

    def _imports(self, path: Path, source: Source) -> Iterator[Path]:
        """Claude Code reads an import from the file's folder, and Cursor from the root."""
        source.not_followed = []
        for line, written in source.rules.imports:
            places = [Path(os.path.normpath(folder / written)) for folder in (path.parent, self.root)]
            target = next(filter(_is_file, places), places[0])
            if not (
                obstacle := "it is outside the repository" if written[0] == "~" else self._obstacle(target)
            ):
                if target.resolve().suffix.lower() in _PROSE:
                    yield target.resolve()
                    continue
                obstacle = "it is not Markdown or text"
            # Anything else after an @ may well be a person, a package or a decorator.
            stands_alone = not any(f"@{written}" in entry.rule for entry in source.rules.entries)
            if _is_file(target) or target.suffix.lower() in _PROSE or stands_alone:
                source.not_followed.append(TextAtLine(line, f"@{written}, because {obstacle}"))

    def _obstacle(self, path: Path) -> str:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.root):
            return "it is outside the repository"
        if not _is_file(real):
            return "there is no such file"
        return "git ignores it" if self._is_ignored(real) else ""

    def _is_searched(self, folder: Path) -> bool:
        if folder.name in _OTHERS_CODE or os.path.lexists(folder / ".git"):
            return False
        # A tool's folder is searched even if git ignores it, so that its files are named as skipped.
        return not (self._is_ignored(folder, "/") and _TOOL_FOLDERS.isdisjoint(folder.parts[-2:]))

    def _is_ignored(self, path: Path, ending: str = "") -> bool:
        """The nearest .gitignore that has a word on it decides."""
        for folder in path.parents[: len(path.relative_to(self.root).parts)]:
            if ignore_file := self._ignore_file(folder):
                verdict = ignore_file.check_file(path.relative_to(folder).as_posix() + ending).include
                if verdict is not None:
                    return verdict
        return False

    def _governed(self, path: Path) -> str:
        """The folder that a rule file is for, from the root. Nothing for the root, or for another file."""
        relative = path.relative_to(self.root).as_posix() if path.is_relative_to(self.root) else ""
        return relative[: found.start()] if (found := _RULE_FILE.search(relative)) else ""

    def _own_reach(self, path: Path, rules: RuleFile) -> Reach:
        paths = rules.front_matter.paths
        if folder := re.sub(r"[\\*?\[\]{}!#]", r"\\\g<0>", self._governed(path)):
            paths = tuple(_within(folder, pattern) for pattern in paths or ["/**"])
        name = path.parent.name if path.name == "RULE.md" else path.stem.removesuffix(".instructions")
        return Reach(paths, f"rules:{name}" if rules.front_matter.on_request else "")


def _within(folder: str, pattern: str) -> str:
    """A nested file's pattern, from the root. People write it from there as well as from the folder."""
    sign, pattern = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    at_any_depth = "" if "/" in pattern.rstrip("/") else "**/"
    inner = pattern.removeprefix("./").removeprefix("/").removeprefix(f"{folder}/")
    return f"{sign}{folder}/{at_any_depth}{inner}"


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113, since `Path.is_file` raises on a name that is too long


def _ignore_file(folder: Path) -> GitIgnoreSpec | None:
    if not _is_file(path := folder / ".gitignore"):
        return None
    lines = decoded(read_bytes(path), path, "replace").split("\n")
    return GitIgnoreSpec.from_lines(filter(_is_pattern, lines))


def _is_pattern(line: str) -> bool:
    """git passes over a line that it cannot read, such as one that ends in a backslash."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
