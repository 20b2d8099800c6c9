"""Adapters that are written into reserved room while the engine runs."""

from dataclasses import replace

import pytest
import torch

from serve_app.checkpoints.adapter import Adapter
from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.engine.kernels.lora import Lora
from serve_app.engine.kernels.self_check import Disagreement, SelfCheck
from serve_app.engine.loading.adapters import AdapterWeights
from serve_app.engine.model.weights import tensors_in
from serve_app.engine.model.workload import workload_of
from serve_app.engine.options import EngineOptions
from serve_app.errors import StartupError
from tests.support import adapters
from tests.support.adapters import NEMO, factors, load_with
from tests.support.checkpoints import CANVAS
from tests.support.driving import Run, assert_same_replies, core_of, finish, job_of, run_alone

ROOM = EngineOptions(max_adapters=1, max_adapter_rank=6)
JOB = job_of(30, 40, top_logprobs=0, branch_points=(21,))


@pytest.fixture
def folders(tmp_path):
    made = {"wide": factors(rank=6), "narrow": factors(NEMO, rank=2, seed=1), "other": factors(seed=2)}
    return {name: adapters.write(tmp_path / name, tensors) for name, tensors in made.items()}


def install(core, key, folder, spared=()):
    slots = core.model.weights.adapters
    updates = AdapterWeights.for_slots(Adapter.of(key, str(folder)), slots).updates_for(slots)
    return core.install_adapter(key, updates, spared)


def reply(core, adapter):
    return run_alone(core, replace(JOB, adapter=adapter))


def test_each_adapter_that_takes_over_a_place_says_what_it_says_when_deployed(tiny, tiny_folder, folders):
    core = core_of(load_with(tiny_folder, ROOM))
    addresses = [each.data_ptr() for each in tensors_in(core.model.weights)]
    for name, folder in folders.items():
        assert install(core, name, folder)
        assert_same_replies([reply(core, name)], [reply(core_of(load_with(tiny_folder, a=folder)), "a")])
    assert_same_replies([reply(core, None)], [reply(core_of(tiny), None)])
    assert [each.data_ptr() for each in tensors_in(core.model.weights)] == addresses


def test_a_place_is_not_taken_while_a_request_uses_it(tiny_folder, folders):
    core = core_of(load_with(tiny_folder, ROOM, wide=folders["wide"]))
    expected = reply(core, "wide")
    run = Run(core, replace(JOB, adapter="wide"))
    core.step()
    assert install(core, "narrow", folders["narrow"])
    assert not install(core, "other", folders["other"], spared=["narrow"])
    finish(core)
    assert_same_replies([run], [expected])
    assert install(core, "other", folders["other"], spared=["narrow"])
    assert "no adapter 'wide'" in reply(core, "wide").error.message


def test_a_rank_beyond_the_room_is_refused_at_start_up_too(tiny_folder, folders):
    with pytest.raises(StartupError, match=r"adapters: a: .* has the rank 6 in layers.*max_adapter_rank is 5"):
        load_with(tiny_folder, replace(ROOM, max_adapter_rank=5), a=folders["wide"])


def test_an_update_that_overflows_is_refused_since_it_would_spoil_other_requests(tiny_folder, tmp_path):
    with pytest.raises(StartupError, match="overflows"):
        load_with(tiny_folder, a=adapters.write(tmp_path, lora_alpha=1e300))


def test_the_room_takes_the_memory_that_the_fit_check_counts(tiny, tiny_folder):
    def held(model):
        return sum(each.nbytes for each in tensors_in(model.weights) if each.is_floating_point())

    footprint = Checkpoint(str(tiny_folder)).footprint()
    counted = footprint.under(ROOM).weight_bytes() - footprint.weight_bytes()
    assert held(load_with(tiny_folder, ROOM)) - held(tiny) == counted


def test_the_self_check_finds_a_wrong_kernel_while_the_room_is_still_empty(tiny_folder):
    class Idle(Lora):
        def add(self, outputs, *operands):
            return outputs

    check = SelfCheck(workload_of(load_with(tiny_folder, ROOM).weights, CANVAS))
    with torch.inference_mode(), pytest.raises(Disagreement):
        check.lora(Idle())
