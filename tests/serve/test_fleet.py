"""Which checkpoint an ingress serves while replicas come and go, and what tells checkpoints apart."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from deployments.fleet import Fleet
from deployments.model_version import ModelVersion
from deployments.replica_reports import note_reports
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.errors import CheckpointReplaced, Unavailable
from serve_app.settings.schema import Settings
from tests.support.traffic import copy_of_demo, renumbered_demo


def version_of(model, **settings):
    return ModelVersion.of(Checkpoint(str(model)), Settings(**settings))


class Controller:
    def __init__(self, target):
        self.target = target
        self.state = "UPDATING"
        self.least = 1

    def config(self):
        limits = SimpleNamespace(min_replicas=self.least, max_replicas=2, policy=SimpleNamespace(policy_function=""))
        return SimpleNamespace(user_config={"version": self.target.to_json()}, autoscaling_config=limits)

    def has_external_scaler(self):
        return False

    def status(self):
        return SimpleNamespace(status=self.state, status_trigger="")


async def served_with(fleet, *versions):
    reports = ({"fingerprint": each.fingerprint, "version": each.to_json()} for each in versions)
    note_reports(dict(enumerate(reports)))
    await fleet.refresh()
    return fleet.current_service(), await fleet.health()


@pytest.fixture
def versions(tmp_path):
    yield (
        version_of(DEMO_MODEL, served_model_name="old"),
        version_of(renumbered_demo(tmp_path / "new"), served_model_name="new"),
    )
    note_reports({})


def fleet_of(own, controller):
    return Fleet(controller, own, lambda version: version.settings["served_model_name"])


@pytest.mark.parametrize("own", [0, 1])
async def test_old_and_new_ingresses_both_follow_the_replicas(versions, own):
    old, new = versions
    fleet = fleet_of(versions[own], Controller(new))
    assert await served_with(fleet, old) == ("old", "ok")
    assert await served_with(fleet, old, old, new) == ("old", "ok")
    assert await served_with(fleet, old, new) == ("new", "ok")
    fleet.check_worth_waiting(old.fingerprint)
    assert await served_with(fleet) == ("new", "unavailable")
    fleet.check_worth_waiting(new.fingerprint)
    with pytest.raises(CheckpointReplaced):
        fleet.check_worth_waiting(old.fingerprint)


async def test_nobody_waits_for_a_deploy_that_has_failed(versions):
    old, new = versions
    controller = Controller(new)
    fleet = fleet_of(new, controller)
    controller.state = "DEPLOY_FAILED"
    assert await served_with(fleet, old) == ("old", "ok")
    fleet.check_worth_waiting(old.fingerprint)
    await served_with(fleet)
    with pytest.raises(Unavailable, match="could not be started"):
        fleet.check_worth_waiting(new.fingerprint)


async def test_without_replicas_it_is_idle_only_if_it_may_have_none(versions):
    controller = Controller(versions[0])
    fleet = fleet_of(versions[0], controller)
    controller.state = "HEALTHY"
    assert await served_with(fleet) == ("old", "unavailable")
    controller.least = 0
    assert await served_with(fleet) == ("old", "idle")


async def test_replicas_whose_files_have_gone_or_changed_are_not_used(versions, caplog):
    own, other = versions
    shutil.copy(own.checkpoint.file("tokenizer.json"), other.checkpoint.model)
    assert await served_with(fleet_of(own, Controller(own)), other) == ("old", "unavailable")
    shutil.rmtree(other.checkpoint.model)
    assert await served_with(fleet_of(own, Controller(own)), other) == ("old", "unavailable")
    assert caplog.text.count("cannot use replicas of") == 2


def test_a_fingerprint_follows_the_files_and_not_the_name_they_are_served_under(tmp_path):
    folder = copy_of_demo(tmp_path / "model")
    first = version_of(folder)
    assert ModelVersion.from_json(first.to_json()) == first
    assert version_of(folder, served_model_name="x", max_batch_size=2).fingerprint == first.fingerprint
    others = [version_of(DEMO_MODEL), version_of(folder, image_convention="transformers")]
    for overwrite in (
        renumbered_demo,
        lambda folder: copy_of_demo(folder, lambda tensors: [each.mul_(2) for each in tensors.values()]),
    ):
        shutil.rmtree(folder)
        others.append(version_of(overwrite(folder)))
    assert len({each.fingerprint for each in [first, *others]}) == 5


async def test_following_ends_quietly_when_the_replica_exits(monkeypatch, caplog):
    monkeypatch.setattr("deployments.fleet.POLL_S", 0)
    own = SimpleNamespace(as_read_here=lambda: SimpleNamespace(fingerprint="own"))
    with ThreadPoolExecutor() as closed:
        asyncio.get_running_loop().set_default_executor(closed)
    await asyncio.wait_for(Fleet(None, own, lambda version: None).follow(), 5)
    assert not caplog.records
