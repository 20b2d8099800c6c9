"""The last word before an engine downloads anything: this process's own GPU, its CPU, or an error."""

import logging
from dataclasses import replace

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.errors import StartupError
from serve_app.machine.checks import first_failure
from serve_app.machine.inspection import Machine, inspect_machine
from serve_app.machine.requirements import Requirements
from serve_app.settings.configuration import may_use_cpu
from serve_app.settings.schema import Settings

logger = logging.getLogger(__name__)


def choose_device(checkpoint: Checkpoint, settings: Settings) -> str:
    machine = inspect_machine(checkpoint.repository, with_gpus=settings.device != "cpu")
    needs = Requirements.of(checkpoint, settings)
    if may_use_cpu(settings, checkpoint):
        needs = gpu_or_cpu(machine, needs)
    # The loader judges what is free. It can tell what this process holds, and by then a replaced replica has gone.
    if failure := first_failure(machine.emptied(), needs):
        raise StartupError(failure)
    return "cuda" if needs.cards else "cpu"


def gpu_or_cpu(machine: Machine, needs: Requirements) -> Requirements:
    """For a model so small that a CPU will do."""
    failure = first_failure(replace(machine, download=None), needs)
    if failure is None:
        return needs
    if machine.has_gpu_hardware:
        logger.warning("%s runs on the CPU, since %s.", needs.name, failure)
    return replace(needs, settings=needs.settings.model_copy(update={"device": "cpu"}))
