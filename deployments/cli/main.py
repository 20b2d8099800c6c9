"""The `easel` command. Each command imports what it needs, so that `--help` is instant."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from rich.console import Console

from deployments.logs import FAILURE_MARK
from serve_app.errors import StartupError
from serve_app.jobs import Decoding

if TYPE_CHECKING:
    from deployments.cli.adapters import AdapterCommands
    from serve_app.settings.configuration import Configuration
    from serve_app.settings.schema import Settings

app = typer.Typer(no_args_is_help=True, add_completion=False)
app.pretty_exceptions_enable = False
adapters = typer.Typer(no_args_is_help=True, help="Change a running server's LoRA adapters. Nothing restarts.")
app.add_typer(adapters, name="adapters")
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
_LAUNCH_VARIABLES = ("EASEL_HOST", "EASEL_PORT")
_SHOWN_CHARACTERS = 40  # of a malformed --set
Device = Annotated[str | None, typer.Option(help="auto, cuda or cpu.")]
Quantization = Annotated[str | None, typer.Option(help="fp8 for a card of 40 GB or more, nvfp4 for 24 GB.")]
OtherSettings = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Any other setting.")]
ServerName = Annotated[str | None, typer.Option(help="The Serve application, if the cluster has several.")]
RayAddress = Annotated[str | None, typer.Option(envvar="RAY_ADDRESS", help="The Ray cluster's HOST:PORT.")]
AdapterName = Annotated[str, typer.Argument(metavar="NAME", help="What requests give as their model.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"easel {version('easel-serve')}")
        raise typer.Exit


@app.callback()
def easel(
    _: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A server for DiffusionGemma."""
    if os.environ.get("EASEL_PORT", "").startswith("tcp://"):  # Kubernetes sets it for a service named easel.
        del os.environ["EASEL_PORT"]


@app.command()
def serve(
    model: Annotated[str | None, typer.Argument(help="A folder, a hub id or easel-demo.")] = None,
    host: Annotated[str, typer.Option(envvar="EASEL_HOST")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="EASEL_PORT", min=1, max=65535)] = 9999,
    api_key: Annotated[list[str] | None, typer.Option(help="Require this key. May be repeated.")] = None,
    device: Device = None,
    quantization: Quantization = None,
    set_: OtherSettings = None,
) -> None:
    """Serve a model until Ctrl-C. Flags win over EASEL_* variables, and both reach a running cluster."""
    try:
        configuration = _configured(set_, model=model, api_keys=api_key, device=device, quantization=quantization)
        from deployments.cli.serve import launch

        launch(configuration, host, port, Console())
    except StartupError as error:
        _fail(f"{FAILURE_MARK}{error}")


@app.command()
def doctor(
    model: Annotated[str | None, typer.Argument(help="A folder, a hub id or easel-demo. Default: Google's.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with no secrets or paths.")] = False,
    host: Annotated[str, typer.Option(envvar="EASEL_HOST")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="EASEL_PORT", min=1, max=65535)] = 9999,
    device: Device = None,
    quantization: Quantization = None,
    set_: OtherSettings = None,
    time_limit: Annotated[float, typer.Option(min=1, help="Seconds for the checks that run on the GPU.")] = 300,
) -> None:
    """Check that this machine can serve a model, and say what to change if not. It downloads no weights."""
    from serve_app.doctor import report
    from serve_app.doctor.examination import examine
    from serve_app.machine.checks import Check

    settings = None
    checks = []
    try:
        settings = _configured(set_, model=model, device=device, quantization=quantization).settings
        found = examine(settings, host, port, time_limit)
    except StartupError as error:
        found = iter([Check("settings", False, str(error).rstrip("."))])
    for check in found:
        checks.append(check)
        if not as_json:
            typer.echo(report.as_line(check))
    if as_json:
        typer.echo(report.as_json(checks, settings, host))
    if not all(check.ok for check in checks):
        raise typer.Exit(1)


@app.command()
def batch(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="The results. Its finished rows are kept.")],
    model: Annotated[str, typer.Option(help="A folder, a hub id or easel-demo.")],
    device: Device = None,
    quantization: Quantization = None,
    set_: OtherSettings = None,
) -> None:
    """Answer a file of requests, with one engine for each GPU. After a crash, run it again to do the rest."""
    from serve_app.offline.batch_input import BatchError

    if not all(map(find_spec, ("pandas", "pyarrow"))):
        _fail("easel batch needs Ray Data. Install Easel with its extra: pip install '.[batch]'")
    try:
        settings = _configured(set_, model=model, device=device, quantization=quantization).settings
        from deployments.cli.batch import run_batch

        summary = run_batch(source, target, settings)
    except (StartupError, BatchError) as error:
        _fail(f"The batch cannot go on: {error}")
    except KeyboardInterrupt:
        _fail("Stopped. The finished rows are kept, and the same command does the rest.")
    typer.echo(summary)
    if summary.has_only_failures:
        raise typer.Exit(1)


@app.command()
def compare(
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="As for batch. A row may have `expected`.")],
    model: Annotated[str, typer.Option(help="A folder, a hub id or easel-demo.")],
    tries: Annotated[
        list[str] | None, typer.Option("--try", metavar="KEY=VALUE,...", help="Run again with these. May be repeated.")
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the figures here.")] = None,
    html_file: Annotated[Path | None, typer.Option("--html", help="Write a plot and the replies here.")] = None,
    device: Device = None,
    quantization: Quantization = None,
    set_: OtherSettings = None,
) -> None:
    """Run a file of requests under several settings, and compare their speed, replies and accuracy."""
    from deployments.cli.compare import run_comparison
    from serve_app.offline.batch_input import BatchError

    def configure(changes: Mapping[str, str]) -> "Settings":
        pairs = [*(set_ or []), *map("=".join, changes.items())]
        return _configured(pairs, model=model, device=device, quantization=quantization).settings

    try:
        has_succeeded = run_comparison(source, tries or [], configure, json_file, html_file)
    except (StartupError, BatchError) as error:
        _fail(f"The comparison cannot go on: {error}")
    except KeyboardInterrupt:
        _fail("Stopped. The runs that had finished are reported.")
    if not has_succeeded:
        raise typer.Exit(1)


@app.command()
def scale(
    least: Annotated[int | None, typer.Option("--min", min=0, max=1000, help="The fewest model replicas.")] = None,
    most: Annotated[int | None, typer.Option("--max", min=1, max=1000, help="The most model replicas.")] = None,
    name: ServerName = None,
    address: RayAddress = None,
) -> None:
    """Change how many model replicas a running server may have. Nothing restarts."""
    from deployments.cli.running import CommandError
    from deployments.cli.scale import rescale

    try:
        typer.echo(rescale(least, most, name, address))
    except CommandError as error:
        _fail(f"Easel cannot scale: {error}")


@adapters.command("load")
def load_adapter(
    adapter: AdapterName,
    source: Annotated[str, typer.Argument(help="A folder that peft saved, or a hub id, which may end in @revision.")],
    name: ServerName = None,
    address: RayAddress = None,
) -> None:
    """Load an adapter, or replace the one of that name. It returns once every replica has it."""
    with _adapter_commands(f"Easel cannot load {adapter}", name, address) as commands:
        typer.echo(f"{adapter} is loaded, as version {commands.load(adapter, source).version}.")


@adapters.command("unload")
def unload_adapter(adapter: AdapterName, name: ServerName = None, address: RayAddress = None) -> None:
    """Unload an adapter. The replies that are using it go on to their end."""
    with _adapter_commands(f"Easel cannot unload {adapter}", name, address) as commands:
        commands.unload(adapter)
        typer.echo(f"{adapter} is unloaded.")


@adapters.command("list")
def list_adapters(name: ServerName = None, address: RayAddress = None) -> None:
    """Print each adapter's name, version and source, with tabs between."""
    with _adapter_commands("Easel cannot list the adapters", name, address) as commands:
        serving = commands.serving()
    for each in serving:
        typer.echo(f"{each.name}\t{each.version or 'deployed'}\t{each.source}")
    if not serving:
        typer.echo("The server has no adapters.", err=True)


@app.command()
def chat(
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:9999",
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", show_envvar=True)] = None,
    think: Annotated[bool, typer.Option(help="Let the model think first.")] = False,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    decoding: Annotated[Decoding | None, typer.Option(help="Default: the server's.", case_sensitive=False)] = None,
) -> None:
    """Chat in the terminal, and watch each canvas sharpen."""
    from serve_app.terminal.chat import Chat

    raise typer.Exit(Chat(url, api_key, think, system, Console(), decoding).run())


@app.command(context_settings=_PASS_THROUGH)
def bench(context: typer.Context) -> None:
    """Time the engine beside transformers, or load-test a server with --url."""
    from serve_app.tools.bench import main

    raise typer.Exit(main(context.args))


@app.command(context_settings=_PASS_THROUGH)
def verify(context: typer.Context) -> None:
    """Compare Easel's logits and speed with transformers', on your weights."""
    from serve_app.tools.verify import main

    raise typer.Exit(main(context.args))


@app.command()
def config(markdown: Annotated[bool, typer.Option(help="Print the settings reference instead.")] = False) -> None:
    """Print a serve_config.yaml with every setting explained."""
    from serve_app.settings.reference import config_file, settings_page

    typer.echo(settings_page() if markdown else config_file(), nl=False)


@contextmanager
def _adapter_commands(failure: str, name: str | None, address: str | None) -> Iterator["AdapterCommands"]:
    from deployments.cli.adapters import AdapterCommands
    from deployments.cli.running import CommandError, running_server

    try:
        with running_server(name, address) as server:
            yield AdapterCommands(server, tell=lambda line: typer.echo(line, err=True))
    except (CommandError, StartupError, OSError) as error:
        _fail(f"{failure}: {error}")


def _configured(pairs: list[str] | None, **flags: object) -> "Configuration":
    """It also prepares the environment, for a command that goes on to start Ray."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # Or a thread of Ray's may start a new cluster as we stop.
    os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's processes warn about Ray.
    from serve_app.settings.configuration import configure

    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise StartupError(f"--set takes KEY=VALUE, and {pair[:_SHOWN_CHARACTERS]} has no value")
        flags[key.replace("-", "_")] = value
    environment = {name: value for name, value in os.environ.items() if name not in _LAUNCH_VARIABLES}
    return configure({}, environment, flags)


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)
