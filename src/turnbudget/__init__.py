"""Fit each turn of an agent to a token budget, and keep a ledger of what was kept, lost and spent."""

from turnbudget.harness.builder import ContextBuilder
from turnbudget.harness.errors import (
    BudgetExceeded,
    EmptySelection,
    InvalidInput,
    ObligationLost,
    PolicyError,
    TurnBudgetError,
)
from turnbudget.harness.ledger import AuxiliaryCall, LedgerEntry, Outcome, Usage
from turnbudget.harness.ledger_log import read_ledger, rebuild_turn
from turnbudget.harness.native import pin
from turnbudget.harness.records import Record
from turnbudget.harness.turn import Built
from turnbudget.playbook import Playbook

__all__ = [
    "AuxiliaryCall",
    "BudgetExceeded",
    "Built",
    "ContextBuilder",
    "EmptySelection",
    "InvalidInput",
    "LedgerEntry",
    "ObligationLost",
    "Outcome",
    "Playbook",
    "PolicyError",
    "Record",
    "TurnBudgetError",
    "Usage",
    "pin",
    "read_ledger",
    "rebuild_turn",
]
