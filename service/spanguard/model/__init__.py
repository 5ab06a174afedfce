"""What the checks read and what they find: span summaries, findings and policy."""
