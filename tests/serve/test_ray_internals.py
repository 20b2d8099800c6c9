"""Ray's private names stay in one module, which says so when Ray has lost one."""

import ast
import re
from types import SimpleNamespace

import pytest

from deployments import ray_internals
from deployments.ray_internals import OrderingRouter, UnsupportedRay
from tests.support.cluster import ROOT

UNSTABLE_MODULE = re.compile(r"ray\b.*\.(_|experimental|generated|context\b)")
PYTHONS_OWN = {"_asdict", "_replace"}


def is_private(name):
    return bool(name) and name.startswith("_") and not name.endswith("__") and name not in PYTHONS_OWN


def private_names_in(source):
    """Any object might be Ray's, so every private attribute counts unless it is of `self`."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                found += filter(UNSTABLE_MODULE.match, (each.name for each in names))
            case ast.ImportFrom(module=module, names=names):
                found += filter(UNSTABLE_MODULE.match, (f"{module}.{each.name}" for each in names))
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                pass
            case ast.Attribute() if UNSTABLE_MODULE.match(ast.unparse(node)):
                found.append(ast.unparse(node))
            case ast.Attribute(attr=name) | ast.keyword(arg=name) if is_private(name):
                found.append(name)
            case ast.Constant(value=str(text)) if "__internal" in text:
                found.append(text)
    return found


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.worker",
        "from ray import _raylet",
        "from ray.serve._private.common import DeploymentID",
        "from ray.experimental import internal_kv",
        "ray.experimental.internal_kv",
        "handle._router",
        "serve.delete(name, _blocking=False)",
        "{'node:__internal_head__': 1}",
    ],
)
def test_the_search_finds_each_way_to_use_a_private_name(source):
    assert private_names_in(source)


def test_rays_private_names_are_in_one_module():
    using = [each.name for each in (ROOT / "deployments").rglob("*.py") if private_names_in(each.read_text())]
    assert using == ["ray_internals.py"]


def test_a_router_whose_hook_has_gone_is_refused(monkeypatch):
    monkeypatch.setattr(ray_internals, "ConsistentHashRouter", object)
    with pytest.raises(UnsupportedRay, match="_choose_replica_for_request"):
        type("Router", (OrderingRouter,), {})


def test_a_builder_in_a_task_does_not_guess_its_applications_name(monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_task_id=lambda: "task"))
    with pytest.raises(UnsupportedRay, match="build_serve_application"):
        ray_internals.application_being_built()


def test_a_builder_that_is_called_by_hand_says_which_name_it_takes(monkeypatch, caplog):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    assert ray_internals.application_being_built() == ("default", None)
    assert "takes it to be `default`" in caplog.text
