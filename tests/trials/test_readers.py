"""Whatever a reader is given, it gives a result or one of gridsight's errors. GRIDSIGHT_SOAK=1 tries much more."""

import re
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from gridsight.core.errors import GridsightError
from tests.programs import attempt
from tests.trials.readers import READERS, WORDS

_VALUE = re.compile(rb'"[^"\n]*"|[\w./@%-]+')


@st.composite
def damaged(draw, seeds):
    """A few times, a value or a few bytes give way to a hard word, to noise or to another part of the seed."""
    data = draw(st.sampled_from(seeds))
    # Hypothesis favours small integers, which would leave the end of a seed alone.
    rng = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 3))):
        place, other = (rng.randint(0, len(data)) for _ in range(2))
        start, end = rng.choice([match.span() for match in _VALUE.finditer(data)] or [(0, 0)])
        new = draw(st.sampled_from(WORDS) | st.binary(max_size=4) | st.just(data[other : other + 40]))
        start, end = draw(st.sampled_from([(start, end), (place, place), (place, place + len(new)), (place, other)]))
        data = data[:start] + new + data[end:]
    return data


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("examples", [25, pytest.param(3000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("name", READERS)
def test_damaged_input_gives_a_result_or_our_error(tmp_path, caplog, name, examples):
    caplog.set_level("CRITICAL")  # warnings quote stray bytes, which pytest-xdist cannot pass on
    read, seeds = READERS[name]
    for whole in seeds:
        read(whole, tmp_path)

    @seed(0)
    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(damaged(seeds))
    def survives(data):
        try:
            read(data, tmp_path)
        except GridsightError as error:
            assert str(error)

    survives()


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("settings", b"8001", b"!!bool x", "tags are not supported"),
        ("settings", b"8001", b"!!int x", "tags are not supported"),
        ("settings", b"8001", b"!!map x", "not valid YAML"),
        ("settings", b"labels.txt", rb'"C:\0001\labels.txt"', "not valid YAML"),
        ("settings", b"name: cars", rb'name: "\ud800"', "stands for no character"),
        ("settings", b"eps: 0.5", b"eps: 1e39", "eps: must be at most"),
        ("settings", b"eps: 0.5", b"top_k: " + b"9" * 30, "top_k: must be at most"),
        ("nvinfer-ini", b"post-cluster-threshold=0.4", b"detected-min-w=1e39", "must be at most"),
        ("nvinfer-ini", b"m.onnx", b"m\0.onnx", "not an nvinfer config"),
        ("tao-inference", b"INT8", b"\xff", "not a valid TAO"),
        ("tao-inference", b"m.onnx", rb"m\000.onnx", "NUL"),
        ("coco", b"sub", rb"\u0000", "NUL"),
        ("prototxt", b"INNER_PRODUCT", "Aé".encode(), "not a valid prototxt"),
        ("source", b"rtsp://admin:p%40ss@camera.example:554", b"file:///%00", "a source is"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_rare_damage_is_named(tmp_path, name, old, new, cause):
    read, seeds = READERS[name]
    with pytest.raises(GridsightError, match=cause):
        read(seeds[0].replace(old, new), tmp_path)


@pytest.mark.parametrize("name", ["settings", "nvinfer-ini", "tao-inference", "coco"])
@pytest.mark.parametrize("start", [b"~nobody9/", b"a" * 300])
def test_a_path_that_cannot_be_looked_up_is_a_missing_file(tmp_path, name, start):
    read, (whole,) = READERS[name]
    with suppress(GridsightError):
        assert read(re.sub(rb"[\w/]+\.(txt|onnx|jpg|mp4)", start + rb"\g<0>", whole), tmp_path)


@pytest.mark.parametrize("text", ["010", "1.10", "1_0", "0x1F", "12:30", "y", "2026-05-01", "12345678901234567890123"])
def test_text_in_the_settings_is_taken_as_written(tmp_path, text):
    read, (whole,) = READERS["settings"]
    content = whole.decode().replace("Bearer hunter2", text).replace("key: hunter2", f"key: {text}")
    found = read(content.replace("Küche", text).replace("vélo", text).encode(), tmp_path)
    secrets = [found.api_key, found.events.receivers[1].headers["Authorization"]]
    texts = {found.models[0].labels[0], found.cameras[0].zones[0].name, *(each.get_secret_value() for each in secrets)}
    assert texts == {text}
    assert (found.port, found.models[0].threshold, found.cameras[1].loop) == (8001, 0.25, True)


@pytest.mark.parametrize("name", [name for name, reader in READERS.items() if reader.read.__name__ == "write_and_read"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, name):
    read, (whole,) = READERS[name]
    assert read(b"\xef\xbb\xbf\r\n" + whole.replace(b"\n", b" \r\n") + b"\r\n", tmp_path) == read(whole, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("name", READERS)
def test_atheris(tmp_path, name):
    pytest.importorskip("atheris")
    result = attempt(sys.executable, "-m", "tests.trials.fuzz", name, tmp_path, "-max_total_time=20")
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]


def test_a_file_name_in_another_encoding_can_be_shown_as_json(tmp_path):
    assert READERS["source"].read("café.mp4".encode("latin-1"), tmp_path)[0] == "caf?.mp4"
