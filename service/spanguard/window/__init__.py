"""Holds spans by trace until they can be judged. The time is always passed in."""
