"""The deployment files, as far as they can be tried with no container engine."""

import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from hlod_schemas.settings import Settings
from tests.service.processes import ROOT, clean_environment
from tests.service.programs import assert_works

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
KUBERNETES = ROOT / "deploy" / "kubernetes"


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_docker_compose_accepts_the_file_and_insists_on_keys():
    def config(*flags, **settings):
        command = ["docker-compose", *flags, "config", "--services"]
        return subprocess.run(command, cwd=ROOT, env=clean_environment(**settings), capture_output=True, text=True)

    assert set(config(api_keys="k").stdout.split()) == {"redis", "api", "worker"}
    assert "gpu-worker" in config("--profile", "gpu", api_keys="k").stdout.split()
    assert "set HLOD_API_KEYS" in config().stderr


def test_no_two_services_build_one_tag():
    tags = [service["image"] for service in SERVICES.values() if "build" in service]
    assert len(set(tags)) == len(tags) == 3


def test_the_compose_files_commands_make_a_cluster(site):
    redis = site.start_redis(command=SERVICES["redis"]["command"])
    del site.settings["redis"], site.settings["data"]  # the commands must say these themselves
    here = {"redis://redis:6379": redis.url, "/data": site.data, "0.0.0.0": "127.0.0.1"}

    def command(service):
        words = " ".join(SERVICES[service]["command"]).replace(" --port 8470", "").split()
        return [here.get(word, word) for word in words]

    worker, api = site.start_worker(command("worker")), site.start_api(command("api"), api_keys="secret")
    assert worker.ready().http.get("/healthz").status_code == 200
    api.ready().http.headers["Authorization"] = "Bearer secret"
    assert_works(api)


def test_the_kubernetes_manifests_are_valid_and_name_real_settings():
    files = yaml.safe_load((KUBERNETES / "kustomization.yaml").read_text())["resources"]
    objects = [each for file in files for each in yaml.safe_load_all((KUBERNETES / file).read_text())]
    for each in objects:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    (variables,) = (each["data"] for each in objects if each["kind"] == "ConfigMap")
    fields = {name.removeprefix("HLOD_").lower(): value for name, value in variables.items()}
    settings = Settings.model_validate(fields)
    for deployment in (each["spec"] for each in objects if each["kind"] == "Deployment"):
        pod = deployment["template"]["spec"]
        (container,) = pod["containers"]
        port = settings.port if container["args"][0] == "serve" else settings.probe_port
        assert container["ports"][0]["containerPort"] == port
        assert ("cuda:0" in container["args"]) == ("nvidia.com/gpu" in container["resources"]["limits"])
        assert pod["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"
        pause = 0
        if container["args"][0] == "serve":
            assert container["readinessProbe"]["httpGet"]["path"] == "/readyz?need_worker=false"
            pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
        if "cuda:0" in container["args"]:
            assert deployment["strategy"]["rollingUpdate"]["maxSurge"] == 0
        assert pod["terminationGracePeriodSeconds"] > pause + settings.drain_seconds
