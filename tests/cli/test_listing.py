"""`ffscil list settings`, and the table of commands."""

from ffscil.cli.listing import setting_descriptions
from ffscil.cli.main import GROUPS, build_parser
from ffscil.settings import RunSettings

PLUGIN = '''
from ffscil.method import MethodInfo, Section
from ffscil.methods.fed_ncm import FedNCM

class Mine(FedNCM):
    info = MethodInfo("mine", presets={"laptop/own": {"pull": 2.0}})

    class Settings(Section):
        pull: float = 0.5
        """How far a class mean is pulled."""
'''


def test_every_setting_of_the_harness_is_described():
    assert [key for key, about in setting_descriptions(RunSettings).items() if not about.endswith(".")] == []


def test_settings_are_listed_with_the_defaults_of_a_profile(cli):
    code, printed, _ = cli("list", "settings", "--profile", "laptop")
    assert code == 0 and "federation.rounds=3\n    The number of rounds in each few-shot task.\n" in printed


def test_a_plugins_settings_are_listed_from_its_docstrings(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    words = ["list", "settings", "--plugin", tmp_path / "mine.py", "--method", "mine"]
    assert cli(*words)[1].endswith("method.pull=0.5\n    How far a class mean is pulled.\n")
    assert "method.pull=2.0\n" in cli(*words, "--profile", "laptop")[1]


def test_a_studys_settings_are_listed(cli):
    code, printed, _ = cli("list", "settings", "--study", "Onboarding")
    assert code == 0 and "\narriving=3\n    " in printed


def test_a_method_is_named_only_for_settings(cli):
    code, _, error = cli("list", "methods", "--method", "uopp")
    assert code == 2 and "ffscil list settings" in error


def test_each_group_declares_the_commands_that_it_is_imported_for():
    for names in GROUPS.values():
        assert tuple(build_parser(names[0])._subparsers._group_actions[0].choices) == names
