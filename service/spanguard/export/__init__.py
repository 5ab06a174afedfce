"""Delivers what leaves the window, and keeps it until the downstream has answered for it."""
