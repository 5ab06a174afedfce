"""Reads settings. A wrong or unknown one is reported under the name that the user gave it."""

import argparse
import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from spanguard.model.owners import RESERVED_LABELS, label_for
from spanguard.settings.catalogue import CheckSettings, Settings

PREFIX = "SPANGUARD_"
_YAML_ONLY = ("rules", "dialects")
_NO_SETTING = ("CONFIG", "FROM_TOKEN", "FROM_HEADERS")
# Kubernetes sets these for any Service whose name starts with "spanguard".
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP)\w*)?)")
# A hop that ignored one of these would run with less protection than was meant.
_SECURITY = (
    *("intake_token", "admin_token", "tls_cert", "tls_key", "tls_client_ca", "tenant_headers"),
    *("forward_ca", "forward_cert", "forward_key", "config"),
)
_SECURITY_WORD = re.compile(r"(^|_)(token|auth|m?tls|ssl|cert|ca|config_(file|path))s?(_|$)")
_LEAST = {
    "memory_limit": "192MiB",
    "disk_limit": "16MiB",
    "max_request_size": "1KiB",
    "client_timeout": "100ms",
}


class SettingError(Exception):
    pass


class Setting(NamedTuple):
    name: str
    type: Any
    default: Any
    description: str

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def choices(self) -> list[str]:
        members = (self.type, *get_args(self.type))
        return [value for m in members for value in get_args(m) if isinstance(value, str)]


def entries(kind: type[CheckSettings] = Settings) -> Iterator[Setting]:
    for field in msgspec.structs.fields(kind):
        inner, description, *_ = get_args(field.type)
        yield Setting(field.name, inner, field.default, description)


def add_flags(parser: argparse.ArgumentParser, kind: type[CheckSettings]) -> None:
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    shared = CheckSettings.__struct_fields__
    for setting in sorted(entries(kind), key=lambda setting: setting.name in shared):
        if setting.name not in _YAML_ONLY:
            default = f" Default: {setting.default}." if setting.default else ""
            word = getattr(setting.type, "__name__", "").upper()
            parser.add_argument(
                setting.flag,
                metavar="|".join(setting.choices) or {"STR": "TEXT", "INT": "N"}.get(word, word),
                help=setting.description.replace("`", "") + default,
            )


def _from_file(path: str) -> dict[str, Any]:
    import yaml

    try:
        found = yaml.safe_load(Path(path).read_bytes())
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        # The parser's own text quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise SettingError(f"{path}{line} is not valid YAML") from None
    if not isinstance(found, dict | None):
        raise SettingError(f"{path} must hold lines of the form `name: value`")
    return {str(key): value for key, value in (found or {}).items() if value is not None}


def _variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each variable that is meant for spanguard, with the setting that it would be."""
    for key, value in environment.items():
        name = key.removeprefix(PREFIX)
        if name != key and value and name not in _NO_SETTING and not _SERVICE_LINK.fullmatch(name):
            yield key, name.lower()


def variable_warnings(environment: Mapping[str, str], *, listening: bool) -> Iterator[str]:
    """Name the variables that `load` ignores. Raises `SettingError` if that would be unsafe."""
    known = Settings.__struct_fields__
    for key, name in _variables(environment):
        if name in known:
            continue
        close = difflib.get_close_matches(name, (*known, "config"), n=1)
        hint = f"; did you mean {PREFIX}{close[0].upper()}?" if close else ""
        near_miss = difflib.get_close_matches(name, set(close) & set(_SECURITY), cutoff=0.8)
        if listening and (near_miss or _SECURITY_WORD.search(name)):
            raise SettingError(f"unknown variable {key} looks like a security setting{hint}")
        yield f"unknown variable {key} is ignored{hint}"


def config_path(flags: Mapping[str, Any], environment: Mapping[str, str]) -> str | None:
    return flags.get("config") or environment.get(f"{PREFIX}CONFIG") or None


def load(flags: Mapping[str, Any], environment: Mapping[str, str]) -> Settings:
    known = {setting.name: setting for setting in entries()}
    given: dict[str, tuple[str, Any]] = {}
    if path := config_path(flags, environment):
        for key, value in _from_file(path).items():
            given[key.lower().replace("-", "_")] = f"{key} in {path}", value
    given |= {name: (k, environment[k]) for k, name in _variables(environment) if name in known}
    for name in known:
        if flags.get(name) is not None:
            given[name] = known[name].flag, flags[name]
    settings = {}
    for name, (source, value) in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise SettingError(f"unknown setting {source}{hint}")
        settings[name] = _converted(known[name], source, value)
    loaded = Settings(**settings)
    labels = [*map(label_for, loaded.policy().owner_attributes)]
    if taken := [x for x in labels if x in RESERVED_LABELS or labels.count(x) > 1 or x[:2] == "__"]:
        raise SettingError(f"{given['owner_attributes'][0]}: the label {taken[0]} is taken")
    return loaded


def _converted(setting: Setting, source: str, value: Any) -> Any:
    if setting.choices and str(value).lower() not in setting.choices:
        raise SettingError(f"{source}: {value!r} is not one of {', '.join(setting.choices)}")
    if setting.type is str and isinstance(value, list):
        value = ",".join(map(str, value))
    try:
        alone = {setting.name: str(value).lower() if setting.choices else value}
        made = msgspec.convert(alone, Settings, strict=False, dec_hook=lambda t, v: t.parse(v))
    except msgspec.ValidationError as error:
        cause = str(error).removesuffix(f" - at `$.{setting.name}`").replace("`$.", "`")
        raise SettingError(f"{source}: {cause}") from None
    converted = getattr(made, setting.name)
    if (least := _LEAST.get(setting.name)) and converted < setting.type.parse(least):
        raise SettingError(f"{source}: {value} is too small; the least is {least}")
    return converted
