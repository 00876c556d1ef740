"""Rules that earn their place: their file, selection, reflection and curation."""

from turnbudget.playbook.playbook import Playbook

__all__ = ["Playbook"]
