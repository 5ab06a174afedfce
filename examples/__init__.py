"""Three ways to break an agent's trace, and the fix for each."""
