"""Scaling, rolling out and rotating keys under traffic. The tests follow one server's life, in order."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.support.cluster import application, is_gone, write_config
from tests.support.manual import blocks, recipes
from tests.support.serving import Clients, eventually
from tests.support.traffic import HELLO, copy_of_demo, renumbered_demo, traffic

BLUE = {"model": "easel-demo", "served_model_name": "blue", "max_ingress_replicas": 1, "upscale_delay_s": 600}


@pytest.fixture(scope="module")
def green(tmp_path_factory):
    return BLUE | {
        "model": str(renumbered_demo(tmp_path_factory.mktemp("green") / "model")),
        "served_model_name": "green",
    }


@pytest.fixture(scope="module")
def spoilt(tmp_path_factory):
    """Only a replica can find what is wrong with it."""
    folder = tmp_path_factory.mktemp("spoilt") / "model"
    copy_of_demo(folder, lambda tensors: tensors["model.decoder.norm.weight"].fill_(float("nan")))
    return BLUE | {"model": str(folder), "served_model_name": "spoilt"}


def processes(cluster, deployment="Model", name="easel"):
    return [cluster.process_of(replica) for replica in cluster.replicas(deployment, name=name)]


def target(cluster):
    return cluster.application()["deployments"]["Model"]["target_num_replicas"]


def test_the_manuals_recipe_deploys_the_shipped_file(cluster):
    _, (write_file, deploy) = recipes("operations.md", "A cluster by `ray start`")
    cluster.run(write_file)
    assert yaml.safe_load((cluster.home / "serve_config.yaml").read_text())["applications"] == [application()]
    write_config(cluster.home / "serve_config.yaml", cluster.port, application(**BLUE))  # the operator's edits
    cluster.run(deploy)
    assert cluster.settled() == "RUNNING"
    eventually(lambda: cluster.http.get("/health").is_success)
    assert cluster.chat("Hello").model == "blue"


def test_scaling_restarts_nothing_and_outlasts_the_controller(cluster):
    cluster.deploy(**BLUE)
    before = processes(cluster) + processes(cluster, "Ingress")
    with traffic(cluster.url) as clients:
        ((scale,),) = recipes("scaling.md", "Changing the limits")
        assert "from 2 to 4 model replicas" in cluster.run(scale)
        eventually(lambda: len(cluster.replicas()) == target(cluster) == 2, 120)
        (controller,) = cluster.head.descendants("ServeController")
        controller.kill()
        eventually(lambda: is_gone(controller) and len(cluster.replicas()) == 2, 120)
        assert "from 2 to 4 model replicas. Running now: 2" in cluster.run("easel scale")
        assert target(cluster) == 2
        assert not any(map(is_gone, before))
        assert "from 1 to 1" in cluster.run("easel scale --max 1")  # at once, whatever downscale_delay_s is
        eventually(lambda: len(cluster.replicas(state=None)) == 1)
    assert clients.health.keys() == {200}


def test_with_a_spare_gpu_another_checkpoint_takes_over_without_a_gap(cluster, green):
    old = processes(cluster)
    with traffic(cluster.url) as clients:
        clients.reaches("blue")
        cluster.deploy(wait=False, **green)
        eventually(lambda: cluster.replicas(state="STARTING"), 120)
        assert not any(map(is_gone, old))
        assert cluster.settled() == "RUNNING"
        clients.reaches("green")
    assert clients.health.keys() == {200}
    assert all(map(is_gone, old))
    assert "from 1 to 1" in cluster.run("easel scale")


def test_a_bad_deploy_does_no_harm_and_is_rolled_back(cluster, green, spoilt, tmp_path):
    cut_off = copy_of_demo(tmp_path / "cut") / "model.safetensors"
    cut_off.write_bytes(cut_off.read_bytes()[:-9])
    old = processes(cluster)
    with traffic(cluster.url) as clients:
        for bad, cause in (
            (BLUE | {"model": str(cut_off.parent)}, "cut off or damaged"),
            (green | {"kv_cache_gb": 0.000001}, "kv_cache_gb is 1e-06"),
            (spoilt, "holds NaN"),
        ):
            cluster.deploy(wait=False, **bad)
            assert cluster.settled() == "DEPLOY_FAILED"
            assert cause in str(cluster.application())
            clients.reaches("green")
        assert "the last deploy of easel failed" in cluster.run("easel scale --min 2", status=1)
        cluster.deploy(**green)
        clients.reaches("green")
    assert clients.health.keys() == {200}
    assert clients.right.keys() == {"green"}
    assert processes(cluster) == old


def test_without_a_spare_gpu_requests_wait_for_the_new_checkpoint(cluster):
    with traffic(cluster.url) as clients:
        clients.reaches("green")
        cluster.deploy(**BLUE, gpus_per_replica=2)
        clients.reaches("blue")


def test_requests_that_wait_for_a_deploy_that_fails_get_503(cluster, spoilt):
    cluster.deploy(wait=False, **spoilt, gpus_per_replica=2)
    eventually(lambda: cluster.http.get("/health").status_code == 503, 120)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(httpx.post, f"{cluster.url}/chat", json=HELLO, timeout=300, trust_env=False)
        assert cluster.settled() == "DEPLOY_FAILED"
        refusal = waiting.result(20)  # and not after replica_wait_s
    assert refusal.status_code == 503
    assert "could not be started" in refusal.text


def test_rays_own_way_scales_in_place_and_keys_rotate(cluster, tmp_path):
    (entry,) = map(yaml.safe_load, blocks("scaling.md", "Ray's own way", "yaml"))
    keys_file = tmp_path / "keys.yaml"
    keys_file.write_text("ann: secret-one\nbob: secret-bob\n")
    keyed = BLUE | {"api_keys_file": str(keys_file)}
    cluster.deploy(**keyed, **entry)
    first = processes(cluster)
    one = {"x-api-key": "secret-one"}
    two = {"x-api-key": "secret-two"}
    stored = cluster.post("/v1/responses", {"input": "Hello"}, headers=one).json()["id"]
    with traffic(cluster.url, {"x-api-key": "secret-bob"}) as clients:
        entry["deployments"][0]["autoscaling_config"]["min_replicas"] = 2
        cluster.deploy(wait=False, **keyed, **entry)
        keys_file.write_text("ann: [secret-two]\nbob: secret-bob\n")
        eventually(lambda: cluster.http.get(f"/v1/responses/{stored}", headers=two).is_success)
        assert cluster.http.get("/metrics", headers=one).status_code == 401
        assert "a `deployments:` entry" in cluster.run("easel scale --min 1", status=1)
        eventually(lambda: len(cluster.replicas()) == 2, 120)
    assert clients.health.keys() == {200}
    assert not any(map(is_gone, first))
    assert "secret-" not in cluster.run("serve config") + str(cluster.application())


def test_blue_and_green_swap_their_prefixes_in_place(cluster, green):
    (layout,) = map(yaml.safe_load, blocks("rollouts.md", "Blue-green", "yaml"))
    names = [each["name"] for each in layout["applications"]]
    prefixes = [each["route_prefix"] for each in layout["applications"]]

    def deploy(prefixes):
        both = zip(names, prefixes, (BLUE, green), strict=True)
        cluster.deploy_all(
            [application(name=name, route_prefix=at, **args, api_keys=["unused"]) for name, at, args in both]
        )

    deploy(prefixes)
    beside = Clients(cluster.url + prefixes[1])
    eventually(lambda: beside.http.get("/health").is_success)
    assert beside.chat("Hello").model == "green"
    assert f'src="{prefixes[1]}/playground/app.js"' in beside.http.get("/playground").text
    assert beside.http.get("/playground/app.js").status_code == 200
    assert beside.http.get("/v1/models").status_code == 401
    assert "--name" in cluster.run("easel scale", status=1)
    before = [processes(cluster, name=name) for name in names]
    with traffic(cluster.url, {"x-api-key": "unused"}) as clients:
        clients.reaches("blue")
        deploy(prefixes[::-1])
        clients.reaches("green")
    assert [processes(cluster, name=name) for name in names] == before
