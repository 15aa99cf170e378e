import base64
import json
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.programs import CHECKOUT, attempt, find_program, run, running
from tests.server import Server, serve, wait_until
from tests.video.clips import write_clip

pytestmark = pytest.mark.once

CHART = CHECKOUT / "deploy/helm/gridsight"
CAMERA = {"id": "door", "source": "rtsp://user:hunter2@camera.example/stream"}


@pytest.fixture
def helm(tmp_path):
    def command(*words, **values):
        (tmp_path / "values.json").write_text(json.dumps({"image": "gridsight:cpu", **values}))
        return find_program("helm"), *words, "gridsight", CHART, "--values", tmp_path / "values.json"

    return command


def by_kind_and_name(manifests):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(manifests) if each}


def test_a_real_api_server_takes_the_chart_and_its_pods_and_an_upgrade_keeps_the_key(helm, cluster):
    def get(path):
        return cluster.get(path.replace("*", "v1/namespaces/default")).raise_for_status().json()

    def create(path, content):
        reply = cluster.post(path, json=content, params={"fieldValidation": "Strict"})
        assert reply.is_success, reply.text

    strictest = [{"op": "add", "path": "/metadata/labels/pod-security.kubernetes.io~1enforce", "value": "restricted"}]
    patch = {"Content-Type": "application/json-patch+json"}
    cluster.patch("/api/v1/namespaces/default", json=strictest, headers=patch).raise_for_status()
    create("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"})

    run(*helm("install"))
    key = get("/api/*/secrets/gridsight-key")["data"]["api-key"]
    assert len(base64.b64decode(key)) >= 32
    claim = {"persistentVolumeClaim": {"claimName": "models"}}
    run(*helm("upgrade", replicas=2, shards=3, settings={"cameras": [CAMERA]}, modelsVolume=claim))
    assert get("/api/*/secrets/gridsight-key")["data"]["api-key"] == key

    for path, service, count in (
        ("deployments/gridsight-api", "", 2),
        ("statefulsets/gridsight-cameras", "-cameras", 3),
    ):
        workload = get(f"/apis/apps/*/{path}")["spec"]
        pod = workload["template"]
        assert workload["replicas"] == count
        assert get(f"/api/*/services/gridsight{service}")["spec"]["selector"] == pod["metadata"]["labels"]
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
        assert "hunter2" not in json.dumps(workload)
        # As the controller would make it.
        for name in (each["metadata"]["name"] for each in workload.get("volumeClaimTemplates", ())):
            pod["spec"]["volumes"].append({"name": name, **claim})
        create("/api/v1/namespaces/default/pods", {"metadata": {"generateName": "pod-"}, "spec": pod["spec"]})


def test_three_processes_started_as_the_pods_are_split_the_cameras_evenly(helm, tmp_path):
    write_clip(tmp_path / "clip.mp4", "libx264", (160, 120), 5)
    ids = [f"camera{number}" for number in range(7)]
    cameras = [{"id": id, "source": str(tmp_path / "clip.mp4")} for id in ids]
    made = by_kind_and_name(run(*helm("template", shards=3, settings={"cameras": cameras})))
    (tmp_path / "gridsight.yaml").write_bytes(base64.b64decode(made["Secret", "gridsight-settings"]["data"]["cameras"]))
    container = made["StatefulSet", "gridsight-cameras"]["spec"]["template"]["spec"]["containers"][0]
    command = [word.replace("/etc/gridsight", str(tmp_path)) for word in container["command"]]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "GRIDSIGHT_PORT": "0", "GRIDSIGHT_BACKEND": "cpu"}

    def detected(server):
        streams = server.http.get("/v1/streams").raise_for_status().json()["streams"]
        return all(stream["frames"] for stream in streams) and [stream["id"] for stream in streams]

    with ExitStack() as stack:
        logs = [tmp_path / f"gridsight-cameras-{ordinal}" for ordinal in range(3)]
        processes = [stack.enter_context(running(command, log, env={**env, "POD": log.name})) for log in logs]
        shares = []
        for server in map(Server, processes, logs):
            server.wait_until_ready()
            with server.http:
                shares.append(wait_until(lambda server=server: detected(server), 120))
    assert [len(share) for share in shares] == [3, 2, 2]
    assert sorted(id for share in shares for id in share) == ids


def test_no_key_is_a_default_and_one_of_your_own_is_used(helm):
    first, second = (by_kind_and_name(run(*helm("template")))["Secret", "gridsight-key"] for _ in range(2))
    assert first != second
    made = by_kind_and_name(run(*helm("template", keySecret="mine", gpus=0)))
    pod = made["Deployment", "gridsight-api"]["spec"]["template"]["spec"]
    assert ("Secret", "gridsight-key") not in made
    assert pod["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]["name"] == "mine"
    assert "nvidia" not in json.dumps(pod)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "set image"),
        ({"shard": 3}, "shard"),
        ({"settings": {"cameras": [CAMERA]}}, "set shards"),
        ({"settings": {"api_key": "ignored"}}, "keySecret"),
    ],
)
def test_values_that_would_not_work_are_refused(helm, values, message):
    result = attempt(*helm("template", **values))
    assert result.returncode and message in result.stderr


def test_replicas_get_no_settings_that_need_state(helm):
    settings = {"access_log": True, "cameras": [CAMERA], "events": {}}
    files = by_kind_and_name(run(*helm("template", shards=1, settings=settings)))["Secret", "gridsight-settings"][
        "data"
    ]
    api, cameras = (yaml.safe_load(base64.b64decode(files[role])) for role in ("api", "cameras"))
    assert (api, cameras) == ({"access_log": True}, settings)


def test_a_replica_refuses_a_camera(helm, tmp_path):
    pod = by_kind_and_name(run(*helm("template")))["Deployment", "gridsight-api"]["spec"]["template"]["spec"]
    env = {each["name"]: each["value"] for each in pod["containers"][0]["env"] if "value" in each}
    with serve("--backend", "cpu", env=env) as server:
        assert server.http.post("/v1/streams", json={"id": "door", "source": "rtsp://127.0.0.1:0/"}).status_code == 403
