"""Takes the SDK's modules from the repository. An sdist already holds them."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class IncludeSources(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not Path(self.root, "PKG-INFO").exists():
            for source in self.config["sources"]:
                target = f"spanguard_sdk/{source.partition('/')[2]}"
                build_data["force_include"][f"../../{source}"] = target
