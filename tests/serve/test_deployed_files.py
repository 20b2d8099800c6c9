"""Folders that are overwritten while they are deployed."""

import shutil

import pytest
from safetensors.torch import load_file

from deployments.deployed_files import deployed_checkpoint, keep_adapters, require_unchanged
from deployments.model_version import ModelVersion
from deployments.ray_internals import DeploymentConfig, RunningReplica
from deployments.rollout import Predecessor, user_config
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import StartupError
from serve_app.settings.schema import Settings
from tests.support import adapters
from tests.support.traffic import copy_of_demo, renumbered_demo


def with_one_other_number(folder):
    tensors = adapters.factors()
    tensors[sorted(tensors)[len(tensors) // 2]][0, 0] += 1
    adapters.write(folder, tensors)


OVERWRITES = {
    "weights": with_one_other_number,
    "scale": lambda folder: adapters.write(folder, lora_alpha=16),
    "half written": lambda folder: (folder / "adapter_config.json").write_text("{"),
}


@pytest.fixture
def pirate(tmp_path):
    return adapters.write(tmp_path / "pirate")


@pytest.fixture
def version(tiny_folder, pirate):
    return ModelVersion.of(adapters.checkpoint_with(tiny_folder, pirate=pirate), Settings())


@pytest.mark.parametrize("change", ["weights", "scale"])
def test_a_fingerprint_follows_an_adapters_files(version, pirate, change):
    assert ModelVersion.of(version.checkpoint, Settings()).fingerprint == version.fingerprint
    OVERWRITES[change](pirate)
    assert ModelVersion.of(version.checkpoint, Settings()).fingerprint != version.fingerprint


@pytest.mark.parametrize("overwrite", [*OVERWRITES.values(), shutil.rmtree])
def test_a_later_replica_gets_the_adapter_as_it_was_deployed_and_says_so(version, pirate, tmp_path, caplog, overwrite):
    assert deployed_checkpoint(version, tmp_path / "copies") == version.checkpoint
    overwrite(pirate)
    (adapter,) = deployed_checkpoint(version, tmp_path / "copies").adapters
    loaded = load_file(adapter.weights_file())
    assert all(loaded[name].equal(tensor) for name, tensor in adapters.factors().items())
    assert adapter.name == "pirate"
    assert {update.alpha for update in adapter.updates()} == {8}
    assert "The folder of the adapter pirate has changed" in caplog.text


@pytest.mark.parametrize("change", OVERWRITES)
def test_a_node_without_a_copy_refuses_and_names_the_folder(version, pirate, tmp_path, change):
    OVERWRITES[change](pirate)
    with pytest.raises(StartupError, match=f"adapters: pirate: {pirate} has changed since it was deployed"):
        deployed_checkpoint(version, tmp_path / "copies")
    assert not (tmp_path / "copies").exists()


def test_an_adapter_that_changes_while_it_loads_is_noticed(version, pirate, tmp_path):
    checkpoint = deployed_checkpoint(version, tmp_path / "copies")
    with_one_other_number(pirate)
    with pytest.raises(StartupError, match="has changed"):
        require_unchanged(checkpoint, version)


def test_a_copy_that_cannot_be_kept_stops_nothing(version, tmp_path, caplog):
    (tmp_path / "copies").touch()
    keep_adapters(version, tmp_path / "copies")
    assert "No copy of the adapter" in caplog.text


@pytest.mark.parametrize(
    "overwrite",
    [renumbered_demo, lambda folder: copy_of_demo(folder, lambda tensors: [each.mul_(2) for each in tensors.values()])],
)
def test_an_overwritten_model_is_refused(tmp_path, overwrite):
    folder = copy_of_demo(tmp_path / "model")
    version = ModelVersion.of(Checkpoint(str(folder)), Settings())
    shutil.rmtree(folder)
    overwrite(folder)
    with pytest.raises(StartupError, match=f"model: {folder} has changed since it was deployed"):
        deployed_checkpoint(version, tmp_path / "copies")


def test_a_roll_back_keeps_the_version_of_what_it_keeps(version, pirate):
    def version_after(predecessor):
        return predecessor.next_version(version.checkpoint, Settings())

    config = DeploymentConfig("old", user_config(version))
    running = [RunningReplica("r", "a", {"version": version.to_json(), "code_version": "old"})]
    with_one_other_number(pirate)
    assert version_after(Predecessor(config, [], is_replaced=False)) == version
    assert version_after(Predecessor(None, running, next_code_version="old")) == version
    assert version_after(Predecessor(config, running, next_code_version="new")) != version
