from turnbudget.harness.ranking import bm25 as bm25
from turnbudget.harness.ranking import terms as terms
