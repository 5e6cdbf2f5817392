"""Settings and keys from GREENROOM_* variables."""

import pytest


def test_a_variable_sets_an_option_and_a_flag_overrides_it(cli, monkeypatch, tmp_path):
    (tmp_path / "hello.py").write_text(
        "from greenroom import Agent\nfrom greenroom.testing import ScriptedModel\na = Agent('a', ScriptedModel('Hi'))"
    )
    for name, value in {"STORE": "there.db", "HOST": "local", "TENANT": "acme", "JSON": "true"}.items():
        monkeypatch.setenv(f"GREENROOM_{name}", value)
    assert cli("run", "hello.py:a", "Hello").json["status"] == "completed"
    assert (tmp_path / "there.db").exists()
    assert (len(cli("runs").json), len(cli("runs", "--tenant", "bolt").json)) == (1, 0)

    monkeypatch.setenv("GREENROOM_OLDER_THAN", "0s")
    assert cli("prune").code == 2 and len(cli("runs").json) == 1


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"HTTP_PORT": "many"}, "--port"),
        ({"API_KEYS": "first-key-0123456789 acme, sesame bolt"}, "entry 2 of GREENROOM_API_KEYS"),
        ({"API_KEYS": "sesame-0123456789 acme", "KEYS": "keys.txt"}, "not both"),
    ],
)
def test_a_bad_variable_is_named_and_no_key_is_shown(cli, monkeypatch, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(f"GREENROOM_{name}", value)
    refused = cli("serve", "app.py:desk")
    assert refused.code == 2 and complaint in refused.err and "sesame" not in refused.err
