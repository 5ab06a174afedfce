"""What `check` makes of its verdicts: totals, the gate, and one module for each format."""
