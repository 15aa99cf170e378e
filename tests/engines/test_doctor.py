import json

import numpy as np
import pytest

from gridsight import Detector, Network
from gridsight.core.errors import DeviceError
from gridsight.kernels.plugins import LAYERS
from gridsight.pipeline.doctor import networks
from gridsight.pipeline.doctor.machine import jetpack
from gridsight.pipeline.doctor.selftest import compare
from tests.engines.test_commands import gridsight, report_of


def test_without_a_gpu_all_that_is_missing_has_a_remedy(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    findings = report_of("doctor", "--self-test")
    assert findings["CUDA"]["verdict"] == "absent"
    assert "install its driver" in findings["CUDA"]["detail"]
    tests = {name: finding["verdict"] for name, finding in findings.items() if name.startswith("test")}
    assert tests == {"test: H.264, software": "ok", "test: H.265, software": "ok", "test: encoder": "ok"}


def test_a_failure_sets_the_exit_code(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GRIDSIGHT_STATE_DIR", str(tmp_path / "file/state"))
    process = gridsight("doctor", "--json")
    assert process.returncode == 1
    assert "set GRIDSIGHT_STATE_DIR" in json.loads(process.stdout)["state"]["detail"]


def test_jetpack_versions():
    assert jetpack("# R35 (release), REVISION: 4.1, GCID: 1, BOARD: t186ref") == "5 (L4T R35.4.1)"
    with pytest.raises(DeviceError, match=r"R32.*flash JetPack 5"):
        jetpack("# R32 (release), REVISION: 7.1, GCID: 1")


@pytest.mark.parametrize("wrong", [[1, 2.1], [1, np.nan], [1]])
def test_a_wrong_result_fails_the_self_test(wrong):
    with pytest.raises(DeviceError):
        compare(wrong, [1, 2], 0.01)


def test_the_self_tests_networks_are_worth_comparing(tmp_path):
    content, inputs = networks.custom_layers()
    assert all(name.encode() in content for name, layer in LAYERS.items() if "gridsight" in layer.__module__)
    (tmp_path / "layers.onnx").write_bytes(content)
    (tmp_path / "detectnet.onnx").write_bytes(networks.detectnet())
    with Network(tmp_path / "layers.onnx", backend="cpu") as network:
        assert all(array.std() > 0.1 for array in network(inputs).values())
    with Detector(tmp_path / "detectnet.onnx", backend="cpu") as detector:
        outputs = detector.model.infer(np.random.default_rng(0).random((1, 3, 64, 64)))
        assert all(array.std() > 0.04 for array in outputs)


@pytest.mark.gpu
def test_the_self_test_passes_on_a_gpu():
    process = gridsight("doctor", "--self-test", "--json")
    findings = json.loads(process.stdout)
    assert process.returncode == 0, [finding for finding in findings.values() if finding["verdict"] == "failed"]
    assert {"test: preprocess kernel", "test: cluster kernel", "test: gpu0", "test: H.265, hardware"} <= set(findings)
