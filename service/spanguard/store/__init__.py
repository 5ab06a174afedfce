"""Keeps findings, with an outline of their trace, for the API and the page."""
