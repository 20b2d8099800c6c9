from importlib.metadata import version

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from deployments.cli.main import app
from serve_app.errors import StartupError
from serve_app.settings.configuration import configure
from serve_app.settings.reference import config_file, settings_page
from serve_app.settings.schema import Settings
from tests.support.cluster import ROOT


def test_each_source_wins_over_the_one_before():
    args = {"model": "a"}
    plain = {"MODEL_PATH": "b"}
    own = {"EASEL_MODEL": "c"}
    found = [
        configure(args, {}),
        configure(args, plain),
        configure(args, plain | own),
        configure(args, own, {"model": "d"}),
    ]
    assert [(each.settings.model, each.sources["model"]) for each in found] == [
        ("a", "args"),
        ("b", "MODEL_PATH"),
        ("c", "EASEL_MODEL"),
        ("d", "the command line"),
    ]


def test_values_as_people_write_them():
    args = {"max_replicas": "3", "served_model_name": 2.5, "api_keys": 1234, "dtype": None, "min_replicas": 1}
    variables = {"MODEL_ALIASES": "a, b,\r", "CORS_ALLOW_ORIGINS": '["*"]', "EASEL_COMPILE": "no", "MODEL_PATH": ""}
    found = configure(args, variables)
    expected = {"max_replicas": 3, "served_model_name": "2.5", "api_keys": ["1234"], "compile": False}
    expected |= {"model_aliases": ["a", "b"], "cors_allow_origins": ["*"]}
    assert found.settings == Settings(**expected)
    assert found.sources.keys() == expected.keys()


@pytest.mark.parametrize("written", ["sql=./a, Poems = ann/b@v1,\r", '{"sql": "./a", "Poems": "ann/b@v1"}'])
def test_adapters_and_quantization_in_variables(written):
    settings = configure({}, {"EASEL_ADAPTERS": written, "EASEL_QUANTIZATION": "NVFP4"}).settings
    assert settings.adapters == {"sql": "./a", "Poems": "ann/b@v1"}
    assert settings.quantization == "nvfp4"


@pytest.mark.parametrize(
    ("args", "variables", "message"),
    [
        ({"max_replica": 2}, {}, "Did you mean max_replicas?"),
        ({"port": 2}, {}, "http_options"),
        ({}, {"EASEL_API_KEY": "sesame"}, "Did you mean EASEL_API_KEYS?"),
        ({}, {"EASEL_API_KEYS": '["sesame"'}, "api_keys (from EASEL_API_KEYS)"),
        ({}, {"EASEL_DEVICE": "tpu"}, "device (from EASEL_DEVICE): Input should be 'auto', 'cuda' or 'cpu'"),
        ({"min_replicas": 3, "max_replicas": 2}, {}, "min_replicas is above max_replicas"),
        ({}, {"EASEL_ADAPTERS": "./sql"}, "write each as name=folder"),
        ({}, {"EASEL_ADAPTERS": "a=./x,a=./y"}, "with its own name"),
        ({"adapters": {"sql": "./x", "SQL": "./y"}}, {}, "SQL is also the name of the model or of another adapter"),
        ({"adapters": {"Gemma": "./x"}}, {}, "Gemma is also the name of the model"),
        ({"store": "mysql://me:sesame@db"}, {}, "redis://"),
    ],
)
def test_a_mistake_is_one_line_that_names_it_and_no_secret(args, variables, message):
    with pytest.raises(StartupError) as raised:
        configure(args, variables)
    assert message in str(raised.value)
    assert not any(text in str(raised.value) for text in ("\n", "sesame"))


def test_kubernetes_own_variables_only_warn():
    assert len(configure({}, {"EASEL_SERVICE_HOST": "10.0.0.1", "EASEL_PORT": "tcp://10.0.0.1:80"}).warnings) == 2
    assert len(configure({}, {"EASEL_MODEL_OWN_PORT": "tcp://10.0.0.1:80"}).warnings) == 1  # though it is a near miss


def test_the_shipped_file_and_the_reference_have_not_drifted():
    assert (ROOT / "serve_config.yaml").read_text() == config_file(), "run `make docs`"
    assert (ROOT / "docs/settings.md").read_text() == settings_page(), "run `make docs`"
    saved_on_windows = config_file().replace("\n", "\r\n").encode("utf-8-sig")
    args = yaml.safe_load(saved_on_windows)["applications"][0]["args"]
    assert args.keys() == Settings.model_fields.keys()
    assert configure(args, {}).settings == Settings()


def test_the_kuberay_manifest_holds_valid_settings_and_drains_for_as_long_as_they_promise():
    spec = yaml.safe_load((ROOT / "docs/deploy/rayservice.yaml").read_text())["spec"]
    (application,) = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    settings = configure(application.args, {}).settings
    cluster = spec["rayClusterConfig"]
    assert settings.device == "cuda"
    assert spec["rayClusterDeletionDelaySeconds"] >= settings.drain_timeout_s
    for pod in (group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])):
        variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        rays_drain_s = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert settings.drain_timeout_s <= rays_drain_s < pod["terminationGracePeriodSeconds"]


def test_the_command_has_a_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"easel {version('easel-serve')}\n"
