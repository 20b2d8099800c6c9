"""Fill a table with this card's winners, from the cache or by timing them now. A failure costs only the tuning."""

import logging
from pathlib import Path

import torch

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.kernels.workload import Workload
from serve_app.engine.tuning.cache import Results, TuningCache, cache_key
from serve_app.engine.tuning.search import TIME_LIMIT_S, Search, Untimed
from serve_app.engine.tuning.trials import Trial, trials_of
from serve_app.errors import describe

logger = logging.getLogger(__name__)


def tune(workload: Workload, backends: Backends, table: TileTable, search: Search, folder: Path) -> dict[str, object]:
    """Returns what `/server_info` says of it."""
    trials = trials_of(workload, backends)
    candidates = {str(trial.entry): table.candidates(trial.entry, workload.dtype) for trial in trials}
    cache = TuningCache(folder, cache_key(workload, backends.names))
    results: Results = {}
    try:
        with cache.lock:  # Replicas that start together wait here for the first one's results.
            cached = cache.read(candidates)
            if cached is None:
                _search(trials, search, cache, results)
    except OSError as error:  # A lock's timeout is one too.
        cached = None if results else cache.read(candidates)
        if cached is None:
            logger.warning("The kernels are not fully tuned, since %s cannot be used (%s).", folder, describe(error))
    results = cached or results
    for trial in trials:
        if label := results.get(str(trial.entry)):
            table.tuned[trial.entry] = label
    if cached is not None:
        source = "cache"
    elif results:
        source = "timed"
    else:
        source = "defaults"
    return {"source": source, "tiles": [_describe(trial, table, workload.dtype, results) for trial in trials]}


def _search(trials: list[Trial], search: Search, cache: TuningCache, results: Results) -> None:
    logger.info("Tuning the kernels for this card. It takes up to %d s, and happens once.", TIME_LIMIT_S)
    search.start()
    for trial in trials:
        if not search.has_time:
            return
        # Written beforehand too, so that a candidate that brings the process down is never tried again.
        cache.write(results | {str(trial.entry): None})
        try:
            results[str(trial.entry)] = search.winner(trial)
        except Untimed as error:
            logger.warning("%s keeps its default tiles, since it cannot be timed (%s).", trial.entry, error)
        cache.write(results)


def _describe(trial: Trial, table: TileTable, dtype: torch.dtype, results: Results) -> dict[str, object]:
    default = "torch" if trial.is_torchs else table.candidates(trial.entry, dtype)[0]
    return {
        "entry": str(trial.entry),
        "chosen": table.tuned.get(trial.entry, default),
        "default": default,
        "timed": str(trial.entry) in results,
    }
