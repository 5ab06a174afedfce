"""Scripts for the project's upkeep. They are not installed."""
