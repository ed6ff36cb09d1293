"""Writes `stored/interface.json` from the user docs of commit 9113dcd. Later code must never write it.

With that commit installed: PYTHONPATH=tests python tests/released/9113dcd/pin_interface.py
"""

import json
import os
import re
import tempfile
from pathlib import Path
from pkgutil import resolve_name

import toy
from ffscil import registry
from released import interface, probe

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *ROOT.glob("docs/*.md")]
TEXTS = [path.read_text() for path in PAGES if path.name != "architecture.md"]
DOCS = "\n".join(TEXTS)

# A call lists the arguments that the docs pass or name, and `...` stands for all. Members follow their owner.
PYTHON = {
    "ffscil.run(method, profile, shots, settings)": "",
    "ffscil.load_results()": "",
    "ffscil.load_model(path, device, plugins)": "",
    "ffscil.UserError": "",
    "ffscil.addons": "",
    "ffscil.datasets.rebuild_cifar100_index": "",
    "ffscil.method.Method": """Settings; check(); initial_state(); start_task(...); phases(...); broadcast(...);
        client_update(...); describe_upload(...); aggregate(...); end_task(...); predict(...); predict_released(...);
        route(...); notes(...); grow(...); with_images(...); without_images(...)""",
    "ffscil.method.MethodInfo(name, label, trainable, sends, keeps, grid, only_with, few_shot_settings, backbone, "
    "version, defaults, presets, release, text_encoders, work, untuned_in)": "",
    "ffscil.method.Phase(task, round, name, audience)": "",
    "ffscil.method.Section": "",
    "ffscil.method.Update(message, losses, trained_values)": "",
    "ffscil.method.Upload(trained, prefix, weight, features, gram, offer, others)": "",
    "ffscil.tensors.group_of(...)": "",
    # The docs call `Slots` without an import, and this is the module that defines it.
    "ffscil.backbones.vit.Slots(prefixes)": "",
}
OBJECTS = {
    "model": """classes; predict(images, unknown, reject_share, batch_size); scores(images, batch_size);
        answers(images, top, unknown, reject_share, batch_size)""",
    "answer": "name; is_unknown; classes; confidences",
    "self": "settings; shape; backbone; info",
    "self.shape": "class_count; tasks",
    "self.backbone": "width; depth; size; __call__(images, slots); features(images, slots)",
    "data": "labels; sample(); map(...); batches(...)",
    "phase": "task; round; name",
    "task": "classes; start; stop; rounds; is_base; shared_images",
}
# The members that docs/shared-parts.md names in its second column.
SHARED_MEMBERS = {
    "TrainingSettings": "batch_size; rate(phase); batches(data, task)",
    "Rebalancing": "initial_network(...); training_features(...); features(...)",
    "ClassStatistics": "grow(...); with_images(...); without_images(...)",
    "HeadStartSettings": "start_from_means",
    "Adaptation": "initial_state(...); phases(...); broadcast(...); client_update(...); aggregate(...); embed(...)",
    "AdaptationSettings": "join_frozen",
    "RoundSettings": "anneal_rate; anchor_images",
    "PromptBatch": "view; query; labels",
    "HeadSettings": "centre_rows",
    "PromptPool": "initial_state(...); training_choice(...); test_choice(...); features(...)",
    "GrowingClassifier": "describe_model(...); describe_means(...)",
    "DataFreeReplay": "synthesise(...); client_update(...)",
    "BatchedLBFGS": "step(objective)",
}
BY_KEYWORD = {"MethodInfo": 0, "Upload": 0, "Slots": 0, "Update": 1}  # the arguments that the docs pass by position


def pinned(shown, find, members=""):
    name, is_called, listed = shown.strip().partition("(")
    about = {}
    if is_called:
        wanted = re.findall(r"\w+", listed)
        every = interface.arguments(find(name))
        assert set(wanted) <= {one["name"] for one in every}, shown
        kept = [one for one in every if "..." in listed or one["name"] in [*wanted, "self"]]
        assert all(one in kept for one in every if one["required"]), shown
        first = BY_KEYWORD.get(name.rpartition(".")[2], len(kept))
        about["arguments"] = kept[:first] + [one | {"kind": "KEYWORD_ONLY"} for one in kept[first:]]
    if members:
        about["members"] = members_of(find(name), members)
    return {name: about}


def members_of(thing, members):
    found = {}
    for shown in members.split(";"):
        found |= pinned(shown, lambda name: getattr(thing, name))
    assert all(interface.has_member(thing, name) for name in found), members
    return found


def shared_parts():
    found = {}
    for section in (ROOT / "docs/shared-parts.md").read_text().split("\n### ")[1:]:
        module = section.split()[0]
        for cell in re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE):
            for shown in re.findall(r"`(.*?)`", cell):
                members = SHARED_MEMBERS.get(shown.partition("(")[0], "")
                found |= pinned(f"ffscil.methods.shared.{module}.{shown}", resolve_name, members)
    return found


def is_shown(word, text=DOCS):
    return re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text, re.IGNORECASE) is not None


def commands():
    """A flag counts if it stands on a page that also names its command."""
    found = {}
    for command, flags in interface.commands().items():
        text = "\n".join(page for page in TEXTS if is_shown(command.split()[-1], page))
        found[command] = {
            flag: about | {"choices": [choice for choice in about["choices"] if is_shown(str(choice))]}
            for flag, about in flags.items()
            if flag.startswith("argument") or is_shown(flag, text)
        }
    return found


def defaults():
    """For the methods' settings, the docs refer to the TOML files, so all of those count."""
    found = interface.all_defaults()
    found["run"] = {
        key: value
        for key, value in found["run"].items()
        if is_shown(key) or re.search(rf"`\.?{key.rpartition('.')[2]}[`=]", DOCS)
    }
    # A stored study is named after its first settings, and tests/studies/test_study_harness.py reads them here.
    for name, about in registry.studies().items():
        found[f"study {name}"] = {key: about["defaults"][key] for key in about["first_settings"]}
    return found


def describe(scratch):
    met = probe.met_objects(toy.write_folders(scratch / "images"), scratch / "results", toy.SETTINGS)
    python = {}
    for shown, members in PYTHON.items():
        python |= pinned(shown, resolve_name, members)
    return {
        "python": python,
        "objects": {name: {"members": members_of(met[name], members)} for name, members in OBJECTS.items()},
        "shared parts": shared_parts(),
        "commands": commands(),
        "names": {kind: [name for name in names if is_shown(name)] for kind, names in interface.names().items()},
        "defaults": defaults(),
    }


def with_an_entry_on_each_line(sections):
    def lines(entries):
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(about)}" for name, about in entries.items())

    return "{\n" + ",\n".join(f' "{name}": {{\n{lines(entries)}\n }}' for name, entries in sections.items()) + "\n}\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FFSCIL_CACHE"] = f"{folder}/cache"
        interface.PINNED.write_text(with_an_entry_on_each_line(describe(Path(folder))))
