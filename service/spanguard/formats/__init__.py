"""Reads traces as files and backends hold them, and yields them as OTLP requests."""

from spanguard.formats.errors import InputError, NotTraces
from spanguard.formats.inputs import read_requests, requests_in
from spanguard.formats.otlp import Request

__all__ = ["InputError", "NotTraces", "Request", "read_requests", "requests_in"]
