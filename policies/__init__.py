"""The built-in policies, and what it takes to write one."""

from turnbudget.harness.edits import Drop, Edit, Fold, Rank, Rewrite
from turnbudget.harness.items import Item
from turnbudget.harness.policy import BasePolicy, Policy
from turnbudget.harness.view import View
from turnbudget.policies.cap import Cap
from turnbudget.policies.compress import Compress, CompressFirst
from turnbudget.policies.filter import Filter
from turnbudget.policies.full import Full
from turnbudget.policies.head import Head
from turnbudget.policies.largest import Largest
from turnbudget.policies.mask import Mask
from turnbudget.policies.protected import Protected
from turnbudget.policies.recent import Recent
from turnbudget.policies.retrieval import Retrieval
from turnbudget.policies.select import Select, SelectNoRecency
from turnbudget.policies.summary import Summary

__all__ = [
    "BasePolicy",
    "Cap",
    "Compress",
    "CompressFirst",
    "Drop",
    "Edit",
    "Filter",
    "Fold",
    "Full",
    "Head",
    "Item",
    "Largest",
    "Mask",
    "Policy",
    "Protected",
    "Rank",
    "Recent",
    "Retrieval",
    "Rewrite",
    "Select",
    "SelectNoRecency",
    "Summary",
    "View",
]
