"""All that the checks need to know of a machine, as plain data that can travel between nodes."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace

import psutil

from serve_app.checkpoints import hub, shards
from serve_app.checkpoints.memory_budget import Holding
from serve_app.checkpoints.repository import Repository
from serve_app.machine.gpus import Card, Driver, find_gpus, gpus_are_hidden, has_nvidia_hardware
from serve_app.machine.software import Software, find_software
from serve_app.utils.stages import begin_stage, run_in_stages

_TIME_LIMIT_S = 45


@dataclass(frozen=True)
class PendingDownload:
    """Of a checkpoint that is not all here yet."""

    cached_bytes: int
    free_bytes: int  # on the disk of the hub's cache


@dataclass(frozen=True)
class Machine:
    driver: Driver | None
    cards: tuple[Card, ...]  # in the order in which Ray and torch take them
    software: Software
    host_bytes: int
    has_gpu_hardware: bool = False  # that nobody has hidden
    download: PendingDownload | None = None

    def emptied(self) -> "Machine":
        return self.reclaiming({}, len(self.cards))

    def reclaiming(self, holdings: Mapping[str, Holding], whole_cards: int) -> "Machine":
        """As it will be once those replicas have gone, and with the fullest few of the other cards empty."""
        others = [card for card in self.cards if card.uuid not in holdings]
        fullest = sorted(others, key=lambda card: card.free_bytes - card.empty_bytes)[:whole_cards]

        def free_bytes(card: Card) -> int:
            if holding := holdings.get(card.uuid):
                return min(card.free_bytes + holding.most_bytes, holding.free_without, card.empty_bytes)
            return card.empty_bytes if card in fullest else card.free_bytes

        return replace(self, cards=tuple(replace(card, free_bytes=free_bytes(card)) for card in self.cards))


def inspect_machine(repository: Repository | None, with_gpus: bool = True) -> Machine:
    """`repository` is None for weights that are known to be absent."""
    driver = None
    cards: tuple[Card, ...] = ()
    if with_gpus:
        driver, cards = run_in_stages(_ask_the_driver, _TIME_LIMIT_S)
    return Machine(
        driver=driver,
        cards=cards,
        software=find_software(),
        host_bytes=psutil.virtual_memory().total,
        has_gpu_hardware=with_gpus and not gpus_are_hidden() and (bool(cards) or has_nvidia_hardware()),
        download=_download_of(repository),
    )


def _ask_the_driver() -> tuple[Driver | None, tuple[Card, ...]]:
    begin_stage("asking NVIDIA's driver for its cards", advice="If `nvidia-smi` hangs too, run `sudo reboot`")
    return find_gpus()


def _download_of(repository: Repository | None) -> PendingDownload | None:
    if repository and (repository.folder or shards.is_downloaded(repository)):
        return None
    cache = hub.cache_folder()
    nearest = next(folder for folder in (cache, *cache.parents) if folder.exists())
    cached_bytes = shards.cached_bytes(repository) if repository else 0
    return PendingDownload(cached_bytes, shutil.disk_usage(nearest).free)
