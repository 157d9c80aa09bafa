"""Other tools that can run on an engine. Each module imports its tool, so none is imported here."""
