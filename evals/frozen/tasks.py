"""The inputs of an eval: tasks, whose labels only scoring sees, and a protocol, which fixes all the rest."""

import re
import unicodedata
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, ValidationInfo, field_validator, model_validator
from tokenizers import Tokenizer

from turnbudget.evals.schema import Schema, fixture, require_distinct, sha256_of
from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.conversation.records import Record, Templates
from turnbudget.harness.counting.counter import Counter
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.policy import needs_model, resolve

NonEmpty = Annotated[str, Field(min_length=1)]


def _matchable(answer: str) -> str:
    """Models write an accent and its letter as one character, and macOS may store two."""
    if not any(map(str.isalnum, answer)):
        raise ValueError(f"the answer {answer!r} has no letter or digit, so silence would match it")
    return unicodedata.normalize("NFC", answer)


AcceptedAnswer = Annotated[str, AfterValidator(_matchable)]


class TaskDocument(Schema):
    id: NonEmpty
    order: int
    text: NonEmpty
    pinned: bool = False


class Task(Schema):
    id: NonEmpty
    category: NonEmpty
    question: NonEmpty
    documents: list[TaskDocument]
    answers: list[AcceptedAnswer] = Field(min_length=1)
    evidence: dict[str, NonEmpty] = Field(min_length=1)
    """The words that the answer rests on, by the id of the document that holds them."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        require_distinct([document.id for document in self.documents], "document id")
        texts = {document.id: document.text for document in self.documents}
        for source, fragment in self.evidence.items():
            if source not in texts:
                raise ValueError(f"the evidence of {self.id!r} names {source!r}, which is not a document")
            if fragment not in texts[source]:
                raise ValueError(f"the evidence of {self.id!r} is not in the text of {source!r}")
        return self

    def records(self) -> list[Record]:
        """The documents, oldest first. With the question, this is all that a policy may see."""
        in_order = sorted(self.documents, key=lambda document: document.order)
        return [Record(document.id, document.text, pinned=document.pinned) for document in in_order]


class TaskSet(Schema):
    version: Literal[1] = 1
    split: str = "custom"
    tasks: list[Task] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        require_distinct([task.id for task in self.tasks], "task id")
        return self

    @property
    def sha256(self) -> str:
        return sha256_of([task.content() for task in self.tasks])


class Manifest(Schema):
    version: Literal[1]
    authorship: str
    sha256: dict[str, str]


def frozen_tasks(split: str) -> TaskSet:
    """A bundled split, refused if it is no longer what the manifest froze."""
    frozen = Manifest.read(fixture("tasks/manifest.json")).sha256
    if split not in frozen:
        raise InvalidInput(f"there is no split named {split!r}: choose {' or '.join(frozen)}")
    path = fixture(f"tasks/{split}.json")
    tasks = TaskSet.read(path)
    if tasks.sha256 != frozen[split]:
        raise InvalidInput(f"{path} has changed since it was frozen: its hash is not the manifest's")
    return tasks


CEILING = "evidence alone"  # stands where a setting would, for prompts with only the evidence's documents
_UNLIMITED = 10**12

# A policy's arguments may hold commas, so only a comma after a budget, outside quotes, ends a setting.
_QUOTED_OR_END = re.compile(r"""'[^']*'|"[^"]*"|(?P<end>:\s*\d+\s*,)""")


def _within_the_limit(setting: str, known: ValidationInfo) -> str:
    budget, limit = _policy_and_budget(setting)[1], known.data.get("input_limit")
    if limit and budget > limit:
        raise ValueError(f"the budget of {setting!r} is above the input limit of {limit}")
    return setting


class Protocol(Schema):
    version: Literal[1] = 1
    model_id: NonEmpty
    revision: NonEmpty | None
    """This and the two limits are null where the model has its own."""
    input_limit: PositiveInt | None
    max_new_tokens: PositiveInt | None
    prompt: str
    record: str
    settings: list[Annotated[str, AfterValidator(_within_the_limit)]] = Field(min_length=1)
    """Each is `policy:budget`."""

    @field_validator("prompt", "record")
    @classmethod
    def _check_template(cls, template: str, known: ValidationInfo) -> str:
        for needed in ("{question}", "{records}") if known.field_name == "prompt" else ("{text}",):
            if needed not in template:
                raise ValueError(f"the template lacks {needed}")
        Templates(**{str(known.field_name): template})
        return template

    @field_validator("settings")
    @classmethod
    def _check_settings(cls, settings: list[str]) -> list[str]:
        require_distinct(settings, "setting")
        return settings

    def with_settings(self, listed: str) -> Self:
        """The same protocol with other settings, given as `select:128,recent:256`."""
        cuts = [0, *(match.end() for match in _QUOTED_OR_END.finditer(listed) if match["end"]), len(listed)]
        settings = [setting for start, end in pairwise(cuts) if (setting := listed[start:end].strip(", "))]
        return self.parse({**self.content(), "settings": settings}, source="--settings")

    def with_chat_model(self, name: str) -> Self:
        """The same prompt and settings for a chat model, to which FLAN-T5's limits do not apply."""
        own = {"model_id": name, "revision": None, "input_limit": None, "max_new_tokens": None}
        return self.model_copy(update=own)

    def with_flan_t5(self, name: str) -> Self:
        """The same prompt, limits and settings for that FLAN-T5. A revision is of one model alone."""
        return self if name == self.model_id else self.model_copy(update={"model_id": name, "revision": None})

    def builder(self, setting: str, counter: Counter | Tokenizer | str, model: Any = None) -> ContextBuilder:
        """A fresh builder for a setting, or for `CEILING`. `model` is for the policies that ask one."""
        policy, budget = (
            ("full", self.input_limit or _UNLIMITED) if setting == CEILING else _policy_and_budget(setting)
        )
        return ContextBuilder(
            budget=budget,
            policy=resolve(policy, model),
            counter=counter,
            prompt_template=self.prompt,
            record_template=self.record,
            allow_lost_obligations=True,  # a lost pin is a result to report
        )

    def check_policies(self, model: Any = None) -> None:
        """Refuse an unknown policy now, before a model is loaded or paid for nothing."""
        for setting in self.settings:
            self.builder(setting, "chars", model)

    def settings_that_need_a_model(self) -> list[str]:
        return [setting for setting in self.settings if needs_model(_policy_and_budget(setting)[0])]


def offered(task: Task, setting: str) -> list[Record]:
    """The records that a setting chooses from. Only the ceiling, which has no policy, rests on the labels."""
    return [record for record in task.records() if setting != CEILING or record.id in task.evidence]


def default_protocol() -> Protocol:
    return Protocol.read(fixture("protocol.json"))


def _policy_and_budget(setting: str) -> tuple[str, int]:
    policy, _, budget = (part.strip() for part in setting.rpartition(":"))
    if not policy or not budget.isdecimal() or int(budget) == 0:
        raise InvalidInput(f"the setting {setting!r} should be a policy and a budget, such as select:128")
    return policy, int(budget)
