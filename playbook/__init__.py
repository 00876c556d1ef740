"""Rules that earn their place: their file, selection, reflection and curation."""
