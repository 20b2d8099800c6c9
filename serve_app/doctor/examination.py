"""Run every check. It needs no weights, no network and no Ray."""

from collections.abc import Iterator

from serve_app.api.auth.keys_file import read_keys_file
from serve_app.checkpoints import hub, shards
from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import PUBLISHED_MODEL, Checkpoint
from serve_app.checkpoints.footprint import PUBLISHED
from serve_app.checkpoints.repository import Repository
from serve_app.doctor.gpu_trial import TRIAL_CHECKS, rank_trial_command, run_trial, trial_command
from serve_app.errors import StartupError
from serve_app.machine.checks import NOT_NEEDED, Check, quick_checks
from serve_app.machine.device import gpu_or_cpu
from serve_app.machine.inspection import Machine, inspect_machine
from serve_app.machine.port import port_fault
from serve_app.machine.requirements import Requirements
from serve_app.settings.configuration import may_use_cpu, named_checkpoint
from serve_app.settings.schema import Settings

_CONFIG = "config.json"
_BEFORE_THE_TRIAL = ("driver", "cards", "memory", "compiler")


def examine(settings: Settings, host: str, port: int, time_limit_s: float) -> Iterator[Check]:
    try:
        checkpoint, found, needs = _read_model(settings)
    except StartupError as error:
        checkpoint = repository = None
        needs = Requirements.of_the_default(settings)
        yield Check("model", False, f"{str(error).removeprefix('model: ')}. The other checks are for {needs.name}")
    else:
        repository = found
        yield Check("model", True, _described(needs, found))
    try:
        machine = inspect_machine(repository, with_gpus=settings.device != "cpu")
    except StartupError as error:
        yield Check("driver", False, str(error))
        return
    can_do_without = checkpoint is not None and may_use_cpu(settings, checkpoint)
    if can_do_without:
        needs = gpu_or_cpu(machine, needs)
    quick = quick_checks(machine, needs)
    yield from quick
    fault = port_fault(host, port)
    yield Check("port", not fault, fault or f"{port} is free")
    failed = [check.name for check in quick if check.name in _BEFORE_THE_TRIAL and not check.ok]
    rank_checks = ("ranks",) if settings.tensor_parallel_size > 1 else ()
    if failed:
        detail = f"not run, since the check of the {failed[0]} failed. Mend that, and run `easel doctor` again"
        yield from (Check(name, False, detail) for name in (*rank_checks, *TRIAL_CHECKS))
        return
    if rank_checks:
        yield from run_trial(rank_trial_command(settings, "cuda" if needs.cards else "cpu"), time_limit_s, rank_checks)
    if not needs.cards:
        yield from (Check(name, True, NOT_NEEDED) for name in TRIAL_CHECKS)
    elif can_do_without:
        yield from (Check(name, True, "not needed for so small a model") for name in TRIAL_CHECKS)
    else:
        yield from run_trial(trial_command(_as_served(machine, needs), needs.footprint.expert_format), time_limit_s)


def _read_model(settings: Settings) -> tuple[Checkpoint | None, Repository, Requirements]:
    """Google's sizes are built in. Of another hub id it fetches the small files, unless they are cached."""
    model = settings.model or PUBLISHED_MODEL
    repository = Checkpoint(model, revision=settings.revision).repository.as_cached()
    if settings.api_keys_file:
        read_keys_file(settings.api_keys_file)
    if model == PUBLISHED_MODEL and not (repository.folder or settings.config_dir):
        for name, location in settings.adapters.items():
            Adapter.of(name, location).pinned().check([model])
        if settings.model:
            return None, repository, Requirements.of_named(model, PUBLISHED, settings)
        return None, repository, Requirements.of_the_default(settings)
    if not (repository.folder or repository.at_hand(_CONFIG) or hub.answers(model, _CONFIG, settings.revision)):
        raise repository.error(
            "is not a folder, is not cached, and the hub cannot be reached. "
            f"Carry it over from `hf download {model} --local-dir FOLDER`, and name that folder"
        )
    checkpoint = named_checkpoint(settings.model_copy(update={"revision": repository.revision}), model)
    return checkpoint, checkpoint.repository, Requirements.of(checkpoint, settings)


def _described(needs: Requirements, repository: Repository) -> str:
    footprint = needs.footprint
    format = footprint.dtype if footprint.expert_format == "plain" else footprint.expert_format
    if repository.folder or shards.is_downloaded(repository):
        return f"{needs.name}, in {format}"
    if hub.is_offline():
        source = "HF_HUB_OFFLINE is set, so carry"
    else:
        source = "Serving fetches them. On a closed network, carry"
    return f"{needs.name}, in {format}. Its weights are not here. {source} them over and name their folder"


def _as_served(machine: Machine, needs: Requirements) -> Settings:
    """With the quantization that start-up would choose."""
    lightest, *_ = needs.fitting(needs.budget_on(machine.cards[: needs.cards]))
    return needs.settings.model_copy(update={"quantization": lightest})
