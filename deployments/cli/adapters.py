"""`easel adapters`: change a running server's adapters.

A new version first goes on standby, where every model replica loads it. Only then do the ingresses give it its name.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import ray

from deployments import adapter_files
from deployments.adapter_board import AdapterBoard, Notice, Receipt
from deployments.cli.running import CommandError, Server
from deployments.model import check_adapter_would_load
from deployments.model_version import ModelVersion
from deployments.rollout import is_of_this_release
from serve_app.checkpoints.adapter_set import AdapterSet, AdapterVersion, require_changeable
from serve_app.generation.model_names import ModelNames
from serve_app.settings.schema import Settings

_POLL_S = 0.1
_PATIENCE_S = 600


class AdapterCommands:
    def __init__(self, server: Server, tell: Callable[[str], None]) -> None:
        if not is_of_this_release(server.config):
            raise CommandError(f"{server.name} was deployed by another release of Easel. Use that release's command")
        self._controller = server.controller
        self._tell = tell
        self._version = ModelVersion.from_json((server.config.user_config or {})["version"])
        self._settings = Settings().model_copy(update=self._version.settings)
        self._board = AdapterBoard(server.controller.lifetime(), self._version)

    def serving(self) -> list[AdapterVersion]:
        return list(self._board.read().adapters.serving)

    def load(self, name: str, source: str) -> AdapterVersion:
        with self._changing():
            names = ModelNames(self._settings, self._version.checkpoint)
            names.adapters = self._board.read().adapters
            names.check_new_adapter(name)
            names.adapters.require_room(name, self._settings.max_adapters)
            adapter = self._version.checkpoint.checked_adapter(name, source)
            files = adapter_files.read_files(adapter)
            version = AdapterVersion.of(adapter)
            with adapter_files.as_adapter(files, version) as copy:
                version = replace(version, digest=copy.digest())
            kept = self._with_a_slot_for(version)
            self._stage(version, files, kept)
            self._receipts(self._ingresses, self._board.post(kept.serving_with(version)))
            return version

    def unload(self, name: str) -> None:
        with self._changing():
            adapters = self._board.read().adapters.without(name)
            self._receipts(self._ingresses, self._board.post(adapters))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """One command at a time. The lock is an actor's name, which Ray frees if the command is killed."""
        require_changeable(self._settings.max_adapters)
        if len(self._models()) < len(self._controller.running_replicas()):
            raise CommandError("a roll-out is replacing the model. Wait for it to end, or roll it back")
        lock = ray.remote(num_cpus=0)(_Lock).options(name=self._board.name, namespace="easel")
        for _ in self._waiting("Waiting for another `easel adapters` command to end."):
            try:
                held = lock.remote()
                break
            except ValueError:  # The name is taken.
                continue
        try:
            yield
        finally:
            ray.kill(held)

    def _with_a_slot_for(self, version: AdapterVersion) -> AdapterSet:
        notice = self._board.read()
        for _ in self._waiting("Waiting for the replies that use an older version to end."):
            in_use = {key for receipt in self._receipts(self._ingresses, notice) for key in receipt.in_use}
            kept = notice.adapters.keeping(in_use)
            if kept.has_slot_for(version, self._settings.max_adapters):
                break
        return kept

    def _stage(self, version: AdapterVersion, files: adapter_files.Files, kept: AdapterSet) -> None:
        """Returns once every model replica has it. If one cannot, all is as it was."""
        self._board.post(kept)  # A replica that starts now must not look for the files that are about to go.
        staged = kept.staging(version)
        adapter_files.publish(self._board.name, version, files, staged.held.values())
        try:
            receipts = self._receipts(self._models, self._board.post(staged))
            if problems := [each.problems[version.key] for each in receipts if version.key in each.problems]:
                raise CommandError(problems[0])
            warnings = {each.warnings.get(version.key) for each in receipts}
            if not receipts:  # The server is asleep, and its first replica would find a fault too late.
                with adapter_files.as_adapter(files, version) as copy:
                    warnings = {check_adapter_would_load(self._version.checkpoint, copy, self._settings)}
        except BaseException:
            self._board.post(kept)
            raise
        for warning in filter(None, warnings):
            self._tell(warning)

    def _receipts(self, replicas: Callable[[], list[str]], notice: Notice) -> list[Receipt]:
        """Waits for each that is running. Some may come or go meanwhile."""
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            receipts = {replica: self._board.receipt_of(replica) for replica in replicas()}
            current = {name: each for name, each in receipts.items() if each and each.revision >= notice.revision}
            if len(current) == len(receipts):
                return list(current.values())
            if time.monotonic() > deadline:
                late = ", ".join(receipts.keys() - current.keys())
                raise CommandError(f"these replicas did not answer within {_PATIENCE_S} s: {late}. See their logs")
            time.sleep(_POLL_S)

    def _models(self) -> list[str]:
        replicas = self._controller.running_replicas()
        return [each.id for each in replicas if each.report.get("fingerprint") == self._version.fingerprint]

    def _ingresses(self) -> list[str]:
        """With those that are draining, whose replies may still need an older version."""
        replicas = self._controller.replicas_of_its_application()
        running = [each.id for each in replicas if each.report.get("calls") == self._controller.deployment]
        return running + list(filter(self._board.receipt_of, self._controller.stopping_replicas()))

    def _waiting(self, notice: str) -> Iterator[None]:
        """For a loop of tries. It says why once, if the first try is not the last."""
        yield
        self._tell(notice)
        while True:
            time.sleep(_POLL_S)
            yield


class _Lock:
    pass
