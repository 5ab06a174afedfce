"""Keeps findings, with a skeleton of their trace, for the API and the page."""
