"""Choose a replica's backends, and on a GPU tune them."""

from importlib.util import find_spec

from serve_app.engine.kernels.backends import Backends
from serve_app.engine.kernels.choice import choose_backends
from serve_app.engine.kernels.tiles import TileTable
from serve_app.engine.kernels.workload import Workload
from serve_app.engine.options import EngineOptions
from serve_app.engine.tuning.timing import timer_for
from serve_app.utils.stages import begin_stage

_FOLDER = "easel-tuning"  # within Triton's cache, so that a volume that keeps the one keeps the other


def tuned_backends(
    workload: Workload, options: EngineOptions, table: TileTable
) -> tuple[Backends, dict[str, object] | None]:
    """Fills `table`. Also returns what was tuned, if that was tried."""
    if not _compiles_for_a_card(workload, options):
        return choose_backends(workload, options, table), None
    # Imported only now, since torch's builds for a CPU come without Triton.
    from serve_app.engine.kernels.triton_setup import prepare_launcher, prepare_triton_cache
    from serve_app.engine.tuning.search import Search
    from serve_app.engine.tuning.tuner import tune

    folder = prepare_triton_cache() / _FOLDER
    prepare_launcher()
    backends = choose_backends(workload, options, table)
    if not options.tune:
        return backends, None
    begin_stage("tuning the kernels", advice="Set tune to false, and run `easel doctor`")
    search = Search(table, workload, timer_for(workload.embedding.device))
    return backends, tune(workload, backends, table, search, folder)


def _compiles_for_a_card(workload: Workload, options: EngineOptions) -> bool:
    return workload.embedding.is_cuda and options.kernels != "torch" and find_spec("triton") is not None
