import shutil
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from support import ROOT, builder
from turnbudget import Playbook
from turnbudget.cli import app


class Book:
    """A playbook file, with the command and the builder pointed at it."""

    def __init__(self, path: Path):
        self.path = path
        self.archive = path.with_name("playbook.archive.yaml")

    def write(self, *entries):
        self.path.write_text(yaml.safe_dump(list(entries), sort_keys=False))
        return self

    def run(self, command, *arguments):
        line = [*arguments[:1], self.path, *arguments[1:]] if command == "import" else [self.path, *arguments]
        result = CliRunner().invoke(app, ["playbook", command, *map(str, line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    def json(self, command, *arguments):
        return yaml.load(self.run(command, *arguments, "--json"), yaml.CSafeLoader)

    def plan(self, *arguments):
        return self.json("curate", "--today", "2026-09-01", *arguments)

    def entries(self):
        return {entry["id"]: entry for entry in Playbook(self.path).entries()}

    def counts(self, key):
        return {name: entry[key] for name, entry in self.entries().items() if entry[key]}

    def builder(self, budget=1000, **options):
        return builder(budget, playbook=Playbook(self.path, **options))

    def turn(self, task="Go.", allowance=None, **options):
        return self.builder(allowance=allowance).build_sync([("user", task)], **options).ledger


@pytest.fixture
def book(tmp_path):
    return Book(tmp_path / "playbook.yaml")


@pytest.fixture
def sample(book):
    shutil.copy(ROOT / "fixtures/playbook/playbook.yaml", book.path)
    return book
