"""Each thing that Easel asks of Ray, once, to try a release of Ray. The tests share one server, in order."""

import signal

from transformers import DiffusionGemmaConfig

from serve_app.checkpoints.checkpoint import Checkpoint
from serve_app.demo import lessons
from serve_app.tools.local_server import running
from tests.support import adapters
from tests.support.cluster import application, is_gone, program, write_config
from tests.support.serving import eventually

SERVER = {"model": "easel-demo", "max_ingress_replicas": 1, "upscale_delay_s": 600, "api_keys": ["unused"]}
SERVER |= {"max_adapters": 1, "max_adapter_rank": 4, "model_aliases": ["any"]}
KEY = {"x-api-key": "unused"}


def test_serve_deploy_starts_it(cluster):
    cluster.run(f"serve deploy {write_config(cluster.home / 'config.yaml', cluster.port, application(**SERVER))}")
    assert cluster.settled() == "RUNNING", cluster.application()
    eventually(lambda: cluster.http.get("/health").is_success)


def test_several_choices_pass_the_router(cluster):
    reply = cluster.chat("Hello", n=3, temperature=0)
    assert [choice.message.content for choice in reply.choices] == [lessons.GREETING] * 3


def test_a_response_is_stored(cluster):
    stored = cluster.respond("Hello")
    assert cluster.openai.responses.retrieve(stored.id) == stored


def test_metrics_are_gathered_with_the_clusters_token(cluster):
    eventually(lambda: "ray_easel_requests_total" in cluster.http.get("/metrics", headers=KEY).text)


def test_easel_scale_reaches_the_policy(cluster):
    def wanted():
        return cluster.application()["deployments"]["Model"]["target_num_replicas"]

    assert "from 2 to 2 model replicas" in cluster.run("easel scale --min 2")
    eventually(lambda: wanted() == 2)
    cluster.run("easel scale --max 1")
    eventually(lambda: len(cluster.replicas(state=None)) == 1)


def test_an_adapter_is_loaded_and_a_handle_reaches_it(cluster):
    config = DiffusionGemmaConfig.from_dict(Checkpoint("easel-demo").config())
    cluster.run(f"easel adapters load sql {adapters.write(cluster.home / 'sql', adapters.factors(config=config))}")
    call = "serve.get_app_handle('easel').completions.remote({'model': 'sql', 'prompt': 'Hi'})"
    assert cluster.run(f"python -c \"from ray import serve; print({call}.result()['model'])\"").endswith("sql\n")


def test_a_roll_out_starts_the_new_replica_beside_the_old(cluster):
    (old,) = map(cluster.process_of, cluster.replicas())
    cluster.deploy(wait=False, **SERVER, served_model_name="new")
    eventually(lambda: cluster.replicas(state="STARTING"), 120)
    assert not is_gone(old)
    assert cluster.settled() == "RUNNING"
    eventually(lambda: cluster.chat("Hello").model == "new")
    assert cluster.openai.completions.create(model="sql", prompt="Hi").model == "sql"


def test_easel_serve_joins_the_cluster_and_deletes_its_application(cluster):
    cluster.deploy_all([])
    eventually(lambda: not cluster.application())
    with running([program("easel"), "serve", "easel-demo"], cluster.environment, cluster.home) as child:
        eventually(lambda: "Or try" in child.log or child.process.poll() is not None, 180)
        assert f"at {cluster.url}\n" in child.log
        assert f"{cluster.dashboard.base_url} (`ray get-auth-token` prints its token)" in child.log
        child.process.send_signal(signal.SIGTERM)
        assert child.process.wait(90) == 0
    assert not cluster.application()
