"""Flags, variables and the YAML file."""

import os
import re
import sys
from types import SimpleNamespace

import pytest

from spanguard.cli.main import main
from spanguard.settings.load import SettingError, load
from spanguard.settings.units import Address, Duration, Size


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "settings.yaml").write_text(text)
        return {"config": str(path)}

    return write


def test_listeners_are_on_loopback_by_default():
    settings = load({}, {})
    listeners = (settings.grpc_listen, settings.http_listen, settings.admin_listen)
    assert listeners == ("127.0.0.1:4317", "127.0.0.1:4318", "127.0.0.1:9464")


def test_flags_win_over_variables_and_those_over_the_file(config):
    flags = config("settle: 1s\ngrace: 1s\nmax-hold: 1s") | {"settle": "3s"}
    settings = load(flags, {"SPANGUARD_SETTLE": "2s", "SPANGUARD_GRACE": "2s"})
    assert (settings.settle, settings.grace, settings.max_hold) == (3, 2, 1)


def test_empty_variables_and_those_that_kubernetes_sets_are_ignored():
    names = ("PORT", "SERVICE_HOST", "SERVICE_PORT_GRPC", "ADMIN_PORT_9464_TCP_ADDR")
    environment = {f"SPANGUARD_{name}": "x" for name in names} | {"SPANGUARD_MODE": ""}
    assert load({}, environment) == load({}, {})


def test_units():
    assert [Duration.parse(text) for text in ("0", "500ms", "1h30m", "7d", "1w")] == [
        0,
        0.5,
        5400,
        604800,
        604800,
    ]
    assert [Size.parse(text) for text in (512, "1.5KiB", "2MB", "1Gi")] == [512, 1536, 2e6, 2**30]
    addresses = map(Address.parse, (":1", "[::1]:1", "localhost:1", "127.0.0.1.example.com:1"))
    assert [address.is_loopback for address in addresses] == [False, True, True, False]


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("settle", "5", "not a duration"),
        ("memory_limit", "lots", "not a size"),
        ("memory_limit", "1MiB", "the least is 192MiB"),
        ("client_timeout", "0", "the least is 100ms"),
        ("grpc_listen", "4317", "not an address"),
        ("mode", "watch", "not one of forward, observe"),
        ("max_tenants", "0", ">= 1"),
    ],
)
def test_a_wrong_value_is_reported_under_the_name_that_it_was_given(config, name, value, why):
    variable = f"SPANGUARD_{name.upper()}"
    for source, flags, environment in (
        ("--" + name.replace("_", "-"), {name: value}, {}),
        (variable, {}, {variable: value}),
        (f"{name} in ", config(f"{name}: '{value}'"), {}),
    ):
        with pytest.raises(SettingError, match=f"^{source}.*{re.escape(why)}"):
            load(flags, environment)


def test_an_unknown_key_gets_a_suggestion(config):
    with pytest.raises(SettingError, match=r"setle in .*; did you mean settle\?"):
        load(config("setle: 1s"), {})


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a command that only loads its settings twice. Give its status and standard error."""

    def load_twice(arguments):
        assert load({}, os.environ) == load({}, os.environ) == load({}, {})
        return 0

    def run(words, *variables):
        monkeypatch.setattr(os, "environ", {f"SPANGUARD_{name}": "hunter2" for name in variables})
        module = SimpleNamespace(run=load_twice)
        monkeypatch.setitem(sys.modules, f"spanguard.cli.{words.split()[0]}", module)
        monkeypatch.setattr(sys, "argv", ["spanguard", *words.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize("words", ["serve", "demo", "check -", "backfill -", "resend"])
def test_an_unknown_variable_gets_one_warning_without_its_value(command, words):
    start = f"spanguard {words.split()[0]}: warning: unknown variable SPANGUARD_"
    assert command(words, "VERSION", "SETLE") == (
        0,
        f"{start}VERSION is ignored\n{start}SETLE is ignored; did you mean SPANGUARD_SETTLE?\n",
    )


@pytest.mark.parametrize(
    "name",
    ["INTAKE_TOKN", "ADMIN_TOKEN_FILE", "TOKEN", "TSL_KEY", "SSL_CERT", "CONFG", "CONFIG_FILE"],
)
def test_a_misspelt_security_variable_stops_only_what_listens(command, name):
    for words, expected in (("serve", 2), ("demo", 2), ("check -", 0)):
        status, error = command(words, name)
        assert (status, f"SPANGUARD_{name} " in error, "hunter2" in error) == (
            expected,
            True,
            False,
        )


def test_variables_that_deployments_tend_to_have_do_not_stop_the_hop(command):
    names = ("IMAGE", "TAG", "URL", "ADMIN_URL", "FORWARD_URL", "CONFIG_HASH", "CACHE", "HOME")
    assert command("serve", *names)[0] == 0


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("intake_token: 'hunter2", "is not valid YAML"),
        ("intake_token: 2020-13-45", "is not valid YAML"),
        ("intake_token:hunter2", "name: value"),
        ("intake_tokn: hunter2", "unknown setting"),
        ("intake_token: 010", "put it in quotes"),
        ("store: [hunter2]", "must be text"),
    ],
)
def test_errors_about_the_file_show_no_secret(config, text, why):
    with pytest.raises(SettingError, match=why) as raised:
        load(config(text), {})
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("words", [["--intake-tokn", "hunter2"], ["--intake-tokn=hunter2"]])
def test_a_misspelt_flag_is_named_without_its_value(monkeypatch, capsys, words):
    monkeypatch.setattr("sys.argv", ["spanguard", "serve", *words])
    with pytest.raises(SystemExit):
        main()
    assert capsys.readouterr().err.endswith("unrecognized arguments: --intake-tokn\n")


def test_printed_settings_show_no_secret():
    names = ("intake_token", "admin_token", "forward_headers", "store")
    assert "hunter2" not in repr(load(dict.fromkeys(names, "hunter2"), {}))
