"""The manual's links lead somewhere, the names that it shows exist, and the method interface's example runs."""

import inspect
import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest
from markdown_it import MarkdownIt

from ffscil import registry
from ffscil.cli.main import build_parser
from ffscil.runs.record import read_record
from paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]
INTERFACE = (ROOT / "docs/method-interface.md").read_text()
# By a heading of the method interface, what the names in the first column of its tables belong to.
OWNERS = {
    **{name: f"ffscil.method.{name}" for name in ("Method", "MethodInfo", "Task", "Shape", "Phase")},
    **{name: f"ffscil.method.{name}" for name in ("LocalData", "Update", "Upload")},
    "PromptedViT": "ffscil.backbones.vit.PromptedViT",
    "Slots": "ffscil.backbones.vit.Slots",
    "ffscil.backbones.variants": "ffscil.backbones.variants",
    "FunctionalCNN": "ffscil.backbones.cnn.FunctionalCNN",
    "Shared parts": "ffscil.methods.shared",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    """Give the anchor that GitHub makes of each heading."""
    tokens = MarkdownIt().parse(page.read_text())
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r'(?:href|src)="(.*?)"', MarkdownIt().enable("table").render(page.read_text())):
        if link.startswith("https://"):
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# The `first` one\n\n```sh\n# comment\n```\n\n[a](#the-first-one) [b](page.md#comment) [c\nd](gone.md)\n\n"
        '<img src="gone.png">\n'
    )
    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.png"]


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


def test_every_command_in_the_manual_parses():
    scripts = "".join(script for page in PAGES for script in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S))
    commands = re.findall(r"^ *ffscil (.*)", scripts.replace("\\\n", " "), re.M)
    assert len(commands) > 50
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).handler, command


def test_every_method_has_a_card_under_the_same_headings():
    cards = dict(re.findall(r"^### `(.*?)`\n(.*?)(?=^#|\Z)", (ROOT / "docs/methods.md").read_text(), re.S | re.M))
    assert cards.keys() == registry.built_in_methods().keys()
    for name, card in cards.items():
        assert re.findall(r"^\*\*(\w+)\.\*\*", card, re.M) == ["Source", "Method", "Departures"], name


def is_attribute(owner, name):
    """Tell whether the instances of a class have this field, or get this attribute when they are made."""
    return name in inspect.get_annotations(owner) or re.search(rf"self\.{name}\b", inspect.getsource(owner.__init__))


@pytest.mark.parametrize("heading", OWNERS)
def test_the_documented_names_exist_and_take_the_documented_arguments(heading):
    section = re.search(rf"^#+ `?{re.escape(heading)}`?\n(.*?)(?=^#)", INTERFACE, re.S | re.M)[1]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
    documented = re.findall(r"`([\w.]+)(\(.*?\))?`", first_cells)
    assert documented
    owner = resolve_name(OWNERS[heading])
    for name, arguments in documented:
        if not arguments and inspect.isclass(owner) and not hasattr(owner, name):
            assert is_attribute(owner, name), name
            continue
        thing = resolve_name(f"{OWNERS[heading]}.{name}")
        if arguments:
            shown, signature = re.findall(r"\w+", arguments), inspect.signature(thing)
            real = [one for one in signature.parameters.values() if one.name != "self"]
            assert [one.name for one in real[: len(shown)]] == shown, name
            assert all(one.default is not one.empty for one in real[len(shown) :]), name


@pytest.fixture
def adapter(tmp_path):
    (plugin := tmp_path / "adapter.py").write_text(re.search(r"```python\n(.*?)```", INTERFACE, re.S)[1])
    return plugin


def test_the_documented_adapter_keeps_the_contract(cli, adapter):
    code, out, err = cli("check", "--method", "adapter", "--plugin", adapter)
    assert code == 0 and "adapter keeps the contract" in out, out + err


def test_the_documented_adapter_learns_and_reaches_the_table(lab, cli, adapter, tmp_path):
    code, out, _ = cli("sweep", *lab.experiment("table1", tmp_path, "--plugin", adapter, "--methods", "adapter"))
    assert code == 0 and read_record(Path(out.strip())).row("strict")[0] > 70
    registry._plugins.clear()  # a report needs only the records
    table = cli("report", *lab.experiment("table1", tmp_path, "--out", tmp_path / "out"))[1]
    assert re.search(r"adapter +Adapter +\d", table)
