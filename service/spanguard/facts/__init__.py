"""Turns spans of every dialect into one small model of facts, which is all that checks know."""
