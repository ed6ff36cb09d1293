import gc
import importlib
import os

import pytest
import torch

import toy
from ffscil import registry
from reports import fake  # noqa: F401 (a fixture)

# `make test-quick` leaves out these files, which make many whole runs or start other programs.
SLOW = """
addons/test_add_ons backbones/test_saved_weights backbones/test_speed contract/test_check contract/test_contract
core/test_plugin_source core/test_settings_files core/test_simulated_device deploy/test_all_images
deploy/test_calibration deploy/test_learning deploy/test_packed_models deploy/test_predicting deploy/test_whole_images
federation/test_large_private_state federation/test_round_scores loaders/test_data methods/test_every_method
methods/test_fed_calib_lora methods/test_head_start methods/test_lga project/test_install project/test_packaging
project/test_reference_results protocol/test_many_shot protocol/test_shot_rules reporting/test_figures
reporting/test_for_reviewers reporting/test_ours reporting/test_paper reporting/test_reference
reporting/test_report_checks reporting/test_reports reporting/test_table_sources runs/test_flops runs/test_runs
runs/test_sharing sites/test_sites sites/test_sites_flower studies/test_fedtpg studies/test_onboarding
studies/test_onboarding_drift studies/test_one_round studies/test_study_harness sweeps/test_estimates sweeps/test_ray
reporting/test_audit_curve sweeps/test_parallel methods/test_precision
tests/test_released tests/test_released_9113dcd tools/test_machines tracking/test_wandb
""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if f"{item.path.parent.name}/{item.path.stem}" in SLOW:
            item.add_marker(pytest.mark.slow)


def pytest_configure(config):
    gc.set_threshold(50_000)  # imports and torch's exporter make many objects, and nearly no garbage
    if config.getoption("numprocesses", None):
        # Avalanche's first import writes a settings file, which a second worker could find half written.
        importlib.import_module("avalanche.benchmarks")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's cache or data, and only those marked `hub` may use the network."""
    os.environ["FFSCIL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FFSCIL_FEATURE_CACHE_MB"] = "0"  # or tests that compute a thing twice would compare it with itself
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in ("FFSCIL_DATA", "FFSCIL_PACK_WEIGHTS", "WANDB"):
        os.environ.pop(name, None)
    torch.set_num_threads(1)  # faster on models this small


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Each run collects garbage, which would go through all that earlier tests have imported and kept."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def lab(tmp_path_factory, isolated):
    return toy.Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its exit code, standard output and standard error."""
    from ffscil.cli.main import main

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True)
def no_plugins_from_other_tests(monkeypatch):
    monkeypatch.setattr(registry, "_plugins", {})
    monkeypatch.setattr(registry, "_plugin_files", set())


@pytest.fixture
def plugins():
    registry.load_plugins([toy.PLUGINS])
