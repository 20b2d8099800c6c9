"""`easel serve`: run the graph in the foreground, on the running cluster or on one of its own."""

import json
import time
from contextlib import suppress
from typing import Any

import ray
from ray import serve
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from deployments.addresses import Address, addresses, choose_address, reachable
from deployments.app import announce, graph
from deployments.cli.connection import connect
from deployments.cli.stopping import drain, withdraw
from deployments.logs import RAY_LOGGING, cause_in
from deployments.ray_internals import Controller, token_headers
from deployments.rollout import MODEL, Predecessor
from serve_app.api.auth.keys_file import read_keys_file
from serve_app.checkpoints.checkpoint import DEMO_MODEL, Checkpoint
from serve_app.errors import StartupError
from serve_app.generation.model_names import served_name
from serve_app.machine.port import port_fault
from serve_app.settings.configuration import Configuration, named_checkpoint

APPLICATION = "easel"
_LABEL_WIDTH = 18
_CURL_INDENT = " " * (_LABEL_WIDTH + 4)


def launch(configuration: Configuration, host: str, port: int, console: Console) -> None:
    settings = configuration.settings
    if settings.model:  # before Ray starts, so that a mistake costs no wait
        named_checkpoint(settings, settings.model)
    if settings.api_keys_file:
        read_keys_file(settings.api_keys_file)
    must_withdraw = False
    ingress = None
    try:
        own_cluster, dashboard = connect("easel serve")
        controller = Controller.of(APPLICATION, MODEL)
        if controller:
            _require_not_deployed(controller)
        address = choose_address(Address(host, port), controller, settings.has_keys, console)
        choice = announce(configuration, Predecessor(), may_grow=not own_cluster)
        settings = choice.settings
        checkpoint = choice.checkpoint
        if own_cluster:
            if fault := port_fault(host, port):
                raise StartupError(fault)
            checkpoint.tensor_files()  # Here the hub can draw its progress bars.
        application = graph(APPLICATION, choice, Predecessor())
        must_withdraw = not own_cluster  # Our own cluster stops with us, without waiting for a replica that is loading.
        ingress = _deploy(application, address, console)
        must_withdraw = True
        welcome = _welcome(configuration, checkpoint, address, dashboard)
        console.print(welcome, soft_wrap=True, markup=False, highlight=False)
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        if ingress:
            console.print("Stopping once the open replies have ended. Press Ctrl-C again to end them now.")
            drain(ingress, settings.drain_timeout_s)
            ingress.shutdown()
        else:
            console.print("Stopping.")
    finally:
        if must_withdraw:
            withdraw(APPLICATION)
        ray.shutdown()


def _deploy(application: object, address: Address, console: Console) -> Any:
    """Returns a handle to the ingress."""
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    try:
        with Progress(*columns, console=console, transient=True) as progress:
            progress.add_task("Loading the model and warming up")
            serve.start(proxy_location="HeadOnly", http_options=address._asdict(), logging_config=RAY_LOGGING)
            return serve.run(application, name=APPLICATION)
    except Exception as error:
        failure = "\n".join([str(error), *_failure_messages()])
        raise StartupError(cause_in(failure) or type(error).__name__) from None


def _failure_messages() -> list[str]:
    """Serve's own error names only the deployment that failed."""
    with suppress(Exception):
        deployments = serve.status().applications[APPLICATION].deployments.values()
        return [deployment.message for deployment in deployments if deployment.status == "DEPLOY_FAILED"]
    return []


def _require_not_deployed(controller: Controller) -> None:
    """We would replace it, and delete it when we stop. After a failed deploy its old replicas go on serving."""
    running = serve.status().applications.get(APPLICATION)
    if not running or running.status == "DELETING":
        return
    if running.status != "DEPLOY_FAILED" or controller.application_has_deployments():
        raise StartupError("the running Ray cluster already serves Easel. Stop that first, or set RAY_ADDRESS=local")


def _welcome(configuration: Configuration, checkpoint: Checkpoint, address: Address, dashboard: str | None) -> str:
    url = reachable(f"http://{address}")
    name = served_name(configuration.settings, checkpoint)
    key = " -H 'Authorization: Bearer YOUR_KEY'" if configuration.settings.has_keys else ""
    toy = " (a toy for trying the server)" if checkpoint.model == DEMO_MODEL else ""
    body = json.dumps({"model": name, "messages": [{"role": "user", "content": "Hello"}]})
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n{_CURL_INDENT}-d '{body}'"
    lines = addresses(url)
    if dashboard:
        token = " (`ray get-auth-token` prints its token)" if token_headers() else ""
        lines["Ray's dashboard"] = f"http://{dashboard}{token}"
    lines["Chat here"] = f"easel chat --url {url}"
    lines["Or try"] = curl
    listed = "".join(f"  {label + ':':<{_LABEL_WIDTH}}{text}\n" for label, text in lines.items())
    return f"\nEasel is serving {name}{toy} at {url}\n\n{listed}"
