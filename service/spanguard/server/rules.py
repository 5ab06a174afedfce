"""Reloads the rules when the settings file changes."""

import logging
import os
from collections.abc import Callable

from spanguard.server.pipeline import Pipeline
from spanguard.settings.catalogue import Settings
from spanguard.settings.load import SettingError

_log = logging.getLogger(__name__)


class RuleWatcher:
    def __init__(self, path: str, load: Callable[[], Settings], pipeline: Pipeline) -> None:
        self._path = path
        self._load = load
        self._pipeline = pipeline
        self._loaded = self._seen = self._signature()

    def _signature(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def poll(self) -> None:
        """Wait for a change to hold still: half a file may parse, and lack the exemptions."""
        before, self._seen = self._seen, self._signature()
        if self._seen == before != self._loaded:
            self._loaded = self._seen
            self.reload()

    def reload(self) -> None:
        try:
            rules = self._load().rules
        except SettingError as error:
            _log.error("the rules in use are kept: %s", error)
            self._pipeline.rules_loaded = False
            return
        self._pipeline.rules_loaded = True
        self._pipeline.detector.set_rules(rules)
        _log.info(
            "loaded %d rule(s) from %s; other settings need a restart", len(rules), self._path
        )
