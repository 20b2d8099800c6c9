"""The quick checks. Each failure gives its cause, and then the command that mends it."""

from dataclasses import dataclass, replace

from serve_app.checkpoints.footprint import GIB
from serve_app.checkpoints.memory_budget import MemoryBudget
from serve_app.machine.gpus import NO_DEVICE, Card
from serve_app.machine.inspection import Machine
from serve_app.machine.requirements import Requirements
from serve_app.machine.software import Software
from serve_app.settings.schema import TENSOR_PARALLEL_SIZES

NOT_NEEDED = "not needed on a CPU"
_OLDEST_CARD = 80
_BLACKWELL = 100
_BLACKWELL_CUDA = (12, 8)
_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each release of CUDA
_SUPPORTED = "Easel needs an NVIDIA card from the A100 or RTX 3090 on. The CPU is far slower (`--device cpu`)"
_CUDA_ERRORS = {
    34: "only its stub library was found. Take the CUDA toolkit's stubs out of the path: `unset LD_LIBRARY_PATH`",
    802: "its fabric manager is not running. Run `sudo systemctl start nvidia-fabricmanager`",
    803: "its library and its kernel module differ, as after an upgrade. Run `sudo reboot`",
    804: "these cards cannot use a cuda-compat package. Run `sudo apt-get remove 'cuda-compat*'`",
    999: "it is in an unknown state, as after a suspend. Run `sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm`",
}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def quick_checks(machine: Machine, needs: Requirements) -> list[Check]:
    checks = _driver, _cards, _memory, _disk, _compiler
    return [check(machine, needs) for check in checks]


def first_failure(machine: Machine, needs: Requirements) -> str | None:
    return next((check.detail for check in quick_checks(machine, needs) if not check.ok), None)


def usable_budgets(machine: Machine, needs: Requirements) -> list[MemoryBudget]:
    """One for each replica. Ray hands cards out in order, so those after an unusable one do not count."""
    budgets = []
    for start in range(0, len(machine.cards) - needs.cards + 1, needs.cards):
        cards = machine.cards[start : start + needs.cards]
        if not _can_serve(cards, machine, needs):
            break
        budgets.append(needs.budget_on(cards))
    return budgets


def _driver(machine: Machine, needs: Requirements) -> Check:
    driver = machine.driver
    software = machine.software
    if not needs.cards:
        return Check("driver", True, NOT_NEEDED)
    if driver is None or driver.error:
        return Check("driver", False, _why_no_driver(machine))
    if software.torch_cuda is None:
        reinstall = f"pip install --force-reinstall torch=={_release(software)}"
        return Check("driver", False, f"torch {software.torch} is built without CUDA. Run `{reinstall}`")
    versions = (
        f"NVIDIA's driver {driver.version or 'here'} supports CUDA {_dotted(driver.cuda)}, "
        f"and torch {software.torch} is built for CUDA {_dotted(software.torch_cuda)}"
    )
    if driver.cuda[0] >= software.torch_cuda[0]:  # A driver runs every minor release of its own CUDA.
        return Check("driver", True, versions)
    remedy = _install_a_driver(software)
    if driver.cuda[0] in _OLDEST_DRIVERS and all(card.capability < _BLACKWELL for card in machine.cards):
        remedy += f". Or, in Easel's environment, get a CUDA 12 build of torch: `{_cuda_12_command(software)}`"
    return Check("driver", False, f"{versions}. {remedy}")


def _why_no_driver(machine: Machine) -> str:
    error = machine.driver.error if machine.driver else 0
    if error and error != NO_DEVICE:
        cause = _CUDA_ERRORS.get(error, "see `sudo dmesg | grep NVRM`")
        return f"NVIDIA's driver does not start (CUDA error {error}): {cause}"
    if error:
        return "NVIDIA's driver shows this process no card. Run `unset CUDA_VISIBLE_DEVICES`, and see `nvidia-smi`"
    if machine.has_gpu_hardware:
        container = "Start a container with `docker run --gpus all`"
        return f"there is an NVIDIA GPU, but no driver for it. {_install_a_driver(machine.software)}. {container}"
    return f"there is no NVIDIA GPU. {_SUPPORTED}"


def _install_a_driver(software: Software) -> str:
    major = max(_OLDEST_DRIVERS)
    if software.torch_cuda:
        major = software.torch_cuda[0]
    if major not in _OLDEST_DRIVERS:
        return f"Install a driver for CUDA {major}, on Ubuntu with `sudo ubuntu-drivers install`"
    oldest = _OLDEST_DRIVERS[major]
    return f"Install driver {oldest} or later, on Ubuntu with `sudo ubuntu-drivers install`"


def _cuda_12_command(software: Software) -> str:
    options = "--reinstall-package torch --torch-backend cu126"
    return f"pip install uv && python -m uv pip install {options} torch=={_release(software)}"


def _cards(machine: Machine, needs: Requirements) -> Check:
    if not needs.cards:
        return Check("cards", True, NOT_NEEDED)
    listed = "; ".join(f"{_named(card)}, with {card.free_bytes / GIB:.1f} GiB free" for card in machine.cards)
    if not machine.cards:
        return Check("cards", False, "no card is visible. Mend the driver first, until `nvidia-smi` lists one")
    if len(machine.cards) < needs.cards:
        remedy = _use_fewer_cards(len(machine.cards), needs)
        return Check("cards", False, f"a replica needs {needs.cards} cards, and there is only {listed}. {remedy}")
    for card in machine.cards[: needs.cards]:
        if fault := _generation_fault(card, machine.software):
            return Check("cards", False, f"{_named(card)} {fault}{_other_cards(machine, needs)}")
        if needs.settings.fp4_activations and card.capability < _BLACKWELL:
            remedy = "Leave it out: `--set fp4_activations=false`"
            return Check(
                "cards", False, f"fp4_activations needs a Blackwell card, and {_named(card)} is older. {remedy}"
            )
    generations = {card.capability for card in machine.cards[: needs.cards]}
    if needs.settings.tensor_parallel_size > 1 and len(generations) > 1:
        remedy = "Name such cards in `CUDA_VISIBLE_DEVICES`, or use gpus_per_replica in its place"
        return Check("cards", False, f"tensor_parallel_size needs cards of one kind, and there is {listed}. {remedy}")
    return Check("cards", True, listed)


def _use_fewer_cards(found: int, needs: Requirements) -> str:
    if needs.settings.tensor_parallel_size == 1:
        return f"Lower gpus_per_replica: `--set gpus_per_replica={found}`"
    fitting = max(size for size in TENSOR_PARALLEL_SIZES if size <= found)
    return f"Lower tensor_parallel_size: `--set tensor_parallel_size={fitting}`"


def _generation_fault(card: Card, software: Software) -> str | None:
    if card.capability < _OLDEST_CARD:
        return f"is too old. {_SUPPORTED}"
    if card.capability >= _BLACKWELL and software.torch_cuda and software.torch_cuda < _BLACKWELL_CUDA:
        return f"is newer than torch's CUDA. Run `pip install --force-reinstall torch=={_release(software)}`"
    return None


def _memory(machine: Machine, needs: Requirements) -> Check:
    if not needs.cards:
        return _host_memory(machine, needs)
    cards = machine.cards[: needs.cards]
    if len(cards) < needs.cards:
        return Check("memory", False, "there are too few cards to judge by. Mend those first, and run `easel doctor`")
    budget = needs.budget_on(cards)
    fitting = needs.fitting(budget)
    if not fitting:
        cause = _other_programs(machine, needs) or _shortage(budget, needs)
        return Check("memory", False, cause + _other_cards(machine, needs))
    dtype = needs.settings.dtype
    choices = []
    for quantization in dict.fromkeys([fitting[0], *budget.fitting(needs.footprint, dtype)]):
        tokens = budget.context(needs.footprint, quantization, dtype)
        choices.append(f"{_form(quantization)}, for about {round(tokens, -3):,} tokens")
    return Check("memory", True, f"{needs.name} fits {'; or '.join(choices)}")


def _host_memory(machine: Machine, needs: Requirements) -> Check:
    budget = MemoryBudget(machine.host_bytes)
    fitting = needs.fitting(budget)
    if not fitting:
        return Check("memory", False, _shortage(budget, needs))
    return Check("memory", True, f"{needs.name} fits in {machine.host_bytes / GIB:.1f} GiB {_form(fitting[0])}")


def _shortage(budget: MemoryBudget, needs: Requirements) -> str:
    shortage = budget.shortage(needs.footprint, needs.quantizations[-1], needs.settings.dtype, needs.tokens)
    return f"{needs.name} {shortage}"


def _other_cards(machine: Machine, needs: Requirements) -> str:
    """A sentence to add, if hiding some cards would leave enough good ones."""
    good = [card for card in machine.cards if _can_serve((card,) * needs.cards, machine, needs)]
    if len(good) < needs.cards:
        return ""
    selectors = ",".join(card.selector for card in good)
    return f". Or use the {good[0].name}: run `export CUDA_VISIBLE_DEVICES={selectors}` before Ray or Easel starts"


def _other_programs(machine: Machine, needs: Requirements) -> str:
    """The whole cause, if the model would fit without them."""
    cards = machine.cards[: needs.cards]
    empty = tuple(replace(card, free_bytes=card.empty_bytes) for card in cards)
    if not needs.fitting(needs.budget_on(empty)):
        return ""
    taken = sum(card.empty_bytes - card.free_bytes for card in cards)
    budget = needs.budget_on(cards)
    cause = (
        f"{needs.name} does not fit in the {budget.total_bytes / GIB:.1f} GiB that are free. "
        f"Other programs hold {taken / GIB:.1f} GiB. Stop those that `nvidia-smi` lists"
    )
    if beside := budget.fitting(needs.footprint, needs.settings.dtype, needs.tokens):
        cause += f", or quantise the model (`--set quantization={beside[0]}`)"
    return cause


def _disk(machine: Machine, needs: Requirements) -> Check:
    if machine.download is None:
        return Check("disk", True, "the weights are here")
    missing = max(needs.footprint.download_bytes - machine.download.cached_bytes, 0)
    free = machine.download.free_bytes
    sizes = f"the download takes {missing / 1e9:.1f} GB, and the hub's cache has {free / 1e9:.1f} GB free"
    if missing <= free:
        return Check("disk", True, sizes)
    return Check("disk", False, f"{sizes}. Make room, or name a folder on a larger disk: `export HF_HOME=FOLDER`")


def _compiler(machine: Machine, needs: Requirements) -> Check:
    software = machine.software
    if not needs.cards:
        return Check("compiler", True, NOT_NEEDED)
    if needs.settings.kernels == "torch":
        return Check("compiler", True, "not needed with kernels: torch")
    slowly = "or set kernels to torch, which is ten or more times slower"
    if not software.has_triton:
        return Check("compiler", False, f"Triton is not installed. Run `pip install triton`, {slowly}")
    if not software.missing_packages:
        return Check("compiler", True, "a C compiler and Python's headers are here")
    missing = " and ".join(software.missing_packages)
    if software.has_cuda_bindings:
        return Check("compiler", True, f"without {missing}, the kernels are launched through cuda-bindings")
    install = f"sudo apt-get install {' '.join(software.missing_packages)}"
    return Check("compiler", False, f"the kernels need {missing}, or else cuda-bindings. Run `{install}`, {slowly}")


def _can_serve(cards: tuple[Card, ...], machine: Machine, needs: Requirements) -> bool:
    is_supported = not any(_generation_fault(card, machine.software) for card in cards)
    return is_supported and bool(needs.fitting(needs.budget_on(cards)))


def _named(card: Card) -> str:
    return f"{card.name} (sm_{card.capability})"


def _form(quantization: str | None) -> str:
    return f"with quantization: {quantization}" if quantization else "as it is"


def _release(software: Software) -> str:
    return software.torch.partition("+")[0]


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
