"""Flags, variables and the YAML file."""

import re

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
    assert [Duration.parse(text) for text in ("0", "500ms", "1h30m", "7d")] == [
        0,
        0.5,
        5400,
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


def test_an_unknown_setting_gets_a_suggestion():
    with pytest.raises(SettingError, match=r"SPANGUARD_SETLE; did you mean settle\?"):
        load({}, {"SPANGUARD_SETLE": "1s"})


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
