from code_agent.testing import ScriptedModel, say, write


def test_flags_that_are_left_out_keep_the_configs_values(cli, scripted_model):
    cli.config('adapter = "native"\nmodel = "gpt-5"\nreasoning = "low"\npermission_mode = "strict"')
    scripted_model.script(write("new.txt", "x"), say("ok"))
    done = cli("run", "x", "--reasoning", "high")
    request = scripted_model.ledger[0]
    assert (request.model, request.body["reasoning"]["effort"]) == ("gpt-5", "high")
    assert not (cli.repo / "new.txt").exists()
    assert "Using the" not in done.stderr


def test_another_adapter_keeps_the_rules_but_not_the_key_server_or_model(cli, scripted_model):
    with ScriptedModel() as other:
        cli.config(
            f'adapter = "claude"\napiKey = "sk-ant-for-claude"\nbase_url = "{other.url}"\n'
            'model = "claude-opus-4-5"\nbinary = "/bin/false"\n[tools]\ndeny = ["Write"]'
        )
        scripted_model.script(write("new.txt", "x"), say("ok"))
        done = cli.run()
    request = scripted_model.ledger[0]
    assert (done.returncode, other.ledger) == (0, [])
    assert (request.api_key, request.model[:3]) == (scripted_model.env["OPENAI_API_KEY"], "gpt")
    assert not (cli.repo / "new.txt").exists()
    assert "take Write out of tools.deny in the config file" in done.stderr


def test_naming_the_files_own_adapter_keeps_all_of_it(cli, scripted_model, tmp_path):
    (tmp_path / "team.yaml").write_text("adapter: native\napi_key: sk-from-the-file\nmodel: gpt-5")
    scripted_model.script(say("ok"))
    cli.run("--config", tmp_path / "team.yaml")
    assert [(each.api_key, each.model) for each in scripted_model.ledger] == [("sk-from-the-file", "gpt-5")]


def test_repeatable_flags_add_to_the_configs_lists(cli, scripted_model, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    cli.config(f'additional_directories = ["{tmp_path}/a"]\ntools.auto_approve = ["Edit(/{tmp_path}/c)"]')
    files = [tmp_path / name for name in ("a/x", "b/x", "c", "d", "e")]
    scripted_model.script([write(file, "x") for file in files], say("ok"))
    cli.run("--add-dir", "../b", "--auto-approve", "Edit(../d)")
    assert [file.exists() for file in files] == [True, True, True, True, False]
