"""Text in and out: prompts, chat templates, detokenising and results."""
