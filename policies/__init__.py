"""The built-in policies, and what it takes to write one."""

from turnbudget.harness.edits import Drop, Edit, Fold, Insert, Rank, Restore, Rewrite
from turnbudget.harness.items import Item
from turnbudget.harness.policy import BasePolicy, Policy
from turnbudget.harness.view import View
from turnbudget.policies.auto import Auto
from turnbudget.policies.cap import Cap
from turnbudget.policies.compress import Compress, CompressFirst
from turnbudget.policies.digest import Digest
from turnbudget.policies.filter import Filter
from turnbudget.policies.full import Full
from turnbudget.policies.head import Head
from turnbudget.policies.largest import Largest
from turnbudget.policies.mask import Mask
from turnbudget.policies.protected import Protected
from turnbudget.policies.rankers import CrossEncoder
from turnbudget.policies.recent import Recent
from turnbudget.policies.relevant import Relevant
from turnbudget.policies.remind import Remind
from turnbudget.policies.retrieval import Retrieval
from turnbudget.policies.select import Select, SelectNoRecency
from turnbudget.policies.summarize import Summarize
from turnbudget.policies.summarize_model import SummaryFailed
from turnbudget.policies.summary import Summary
from turnbudget.policies.tools import Tools

__all__ = [
    "Auto",
    "BasePolicy",
    "Cap",
    "Compress",
    "CompressFirst",
    "CrossEncoder",
    "Digest",
    "Drop",
    "Edit",
    "Filter",
    "Fold",
    "Full",
    "Head",
    "Insert",
    "Item",
    "Largest",
    "Mask",
    "Policy",
    "Protected",
    "Rank",
    "Recent",
    "Relevant",
    "Remind",
    "Restore",
    "Retrieval",
    "Rewrite",
    "Select",
    "SelectNoRecency",
    "Summarize",
    "Summary",
    "SummaryFailed",
    "Tools",
    "View",
]
