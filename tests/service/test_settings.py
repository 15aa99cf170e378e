from pathlib import Path

import pytest
import yaml

from gridsight.core.errors import SettingsError
from gridsight.settings.loader import load_settings, override
from gridsight.settings.model import ModelSettings
from gridsight.settings.service import ServiceSettings

EXAMPLE = Path(__file__).parents[2] / "config/gridsight.yaml"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        (tmp_path / "settings.yaml").write_bytes(text.encode(encoding))
        return load_settings(tmp_path / "settings.yaml", ModelSettings.parse(flags))

    return load


def test_the_example_shows_every_key_with_its_default(load):
    text = EXAMPLE.read_text().replace("#: ", "")
    shown = yaml.safe_load(text)
    assert set(shown) == set(ServiceSettings.model_fields)
    assert set(shown["models"][0]) == set(ModelSettings.model_fields)
    assert load(text).model_dump() == ServiceSettings().model_dump()


def test_the_example_overrides_nothing_that_a_model_recommends():
    assert load_settings(EXAMPLE).models[0].model_fields_set <= {"model", "classes"}


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("prot: 80", "'prot' .did you mean 'port'"),
        ("models: [{treshold: 0.5}]", "models.0: unknown key 'treshold'"),
        ("models: [{classes: {car: {epsilon: 1}}}]", "car: unknown key 'epsilon'"),
        ("port: 1\nport: 2", "'port' is repeated.*line 2"),
        ("models:\n- eps: 1\n  eps: 2", "'eps' is repeated"),
        ("threshold: 0.5", "'threshold' is a model's key"),
        ("port: eighty", "port: "),
        ("version: 2", "version: "),
        ("api_key: ' '", "api_key: "),
        ("api_key: false", "set auth to key or none"),
        ("- a list", "dictionary"),
        ('api_key: "hunter2', "not valid YAML"),
    ],
)
def test_a_mistake_is_named(load, text, named):
    with pytest.raises(SettingsError, match=named) as caught:
        load(text)
    assert "hunter2" not in str(caught.value)


def test_a_merge_of_a_merge_overrides_and_repeats_nothing(load):
    text = """
models:
- name: a
  classes:
    person: &person {threshold: 0.2, eps: 0.1}
    bag: &bag {<<: *person, threshold: 0.3}
- {<<: *bag, name: b}
"""
    first, second = load(text).models
    assert first.classes["bag"].given() == {"threshold": 0.3, "eps": 0.1}
    assert (second.threshold, second.eps) == (0.3, 0.1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load("\r\nmodels:\r\n  - labels: [vélo]\r\n\r\n", encoding).models[0].labels == ["vélo"]


def test_flags_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("GRIDSIGHT_PORT", "2")
    monkeypatch.setenv("GRIDSIGHT_HOST", "::1")
    settings = override(load("{port: 1, host: a, auth: key}"), "options", port=3, host=None)
    assert (settings.port, settings.host, settings.auth) == (3, "::1", "key")
    monkeypatch.setenv("GRIDSIGHT_PORT", "x")
    with pytest.raises(SettingsError, match="GRIDSIGHT_PORT"):
        load("")


def test_paths_start_at_the_file_and_unset_keys_stay_unset(load, tmp_path):
    text = "models: [{model: a.onnx, labels: l.txt, config: /c.txt, plugins: [p.so]}, {model: lpdnet, eps: 1}]"
    first, second = load(text, threshold=0.4).models
    assert (first.model, first.labels) == (str(tmp_path / "a.onnx"), tmp_path / "l.txt")
    assert (first.config, first.plugins) == (Path("/c.txt"), [tmp_path / "p.so"])
    assert second.given() == {"model": "lpdnet", "eps": 1, "threshold": 0.4, "classes": {}}


def test_the_model_flag_picks_one_of_several(load, tmp_path):
    text = "models: [{model: a.onnx, name: one}, {model: b.onnx, name: two}]"
    assert [model.model for model in load(text, model="two").models] == [str(tmp_path / "b.onnx")]
    with pytest.raises(SettingsError, match="ambiguous"):
        load(text, model="c.onnx")
