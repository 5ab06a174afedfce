"""Checks that a request is OTLP, repairs what can be, and rejects malformed spans singly."""
