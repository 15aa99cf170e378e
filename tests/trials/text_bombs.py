"""Text that is built to cost its reader as much as possible.

By name: one of `READERS`, "read" or words of the refusal, and a maker.
"""

_MB = 1_000_000


def _numbered(line, size=_MB - 200):
    return "".join(line.format(number) for number in range(size // len(line.format(99_999))))


def _doubled(form, first):
    """Each anchor holds the one before it twice, forty times over."""
    return ", ".join([f"&a0 {first}", *(f"&a{n + 1} {form.format(f'*a{n}')}" for n in range(40))])


_PROPERTY = "[property]\nnum-detected-classes=99999\n"
_INPUT = 'input: "x" input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }\n'

TEXT_BOMBS = {
    "aliases": (
        "settings",
        "too many values",
        (lambda: f"events: {{receivers: [{{headers: {{a: [{_doubled('[{0}, {0}]', 'x')}]}}}}]}}"),
    ),
    "merges": ("settings", "too many values", (lambda: f"cameras: [{_doubled('{{<<: [{0}, {0}]}}', '{id: a}')}]")),
    "own-alias": ("settings", "part of itself", (lambda: "models: [&a {cascade: *a}]")),
    "deep-settings": ("settings", "too deeply", (lambda: "models: " + "[" * _MB)),
    "deep-cascade": ("settings", "cascade", (lambda: "models: [" + "{cascade: " * 280 + "}" * 280 + "]")),
    "deep-aliases": (
        "settings",
        "too deeply",
        (
            lambda: (
                "events: {receivers: [{mqtt_version: [&a0 a"
                + "".join(f", &a{n + 1} {'[' * 100}*a{n}{']' * 100}" for n in range(20))
                + "]}]}"
            )
        ),
    ),
    "long-settings": ("settings", "1 MiB", (lambda: "allowed_hosts: [" + "a," * 20 * _MB + "]")),
    "long-number": ("settings", "integer", (lambda: "port: 1" + ":1" * (_MB // 4))),
    "aliased-groups": (
        "nvinfer-yaml",
        "too many values",
        (lambda: "property: &a\n" + _numbered(" k{}: 1\n", 50_000) + _numbered("class-attrs-{}: *a\n", 50_000)),
    ),
    "unknown-keys": ("nvinfer-ini", "5000 groups", (lambda: _PROPERTY + _numbered("net-scale-{}=1\n"))),
    "bad-lines": ("nvinfer-ini", "line 3", (lambda: _PROPERTY + "a\n" * (_MB // 2))),
    "long-blank": ("nvinfer-ini", "line 3", (lambda: _PROPERTY + "a" + " " * _MB + "b")),
    "many-groups": ("nvinfer-ini", "5000 groups", (lambda: _PROPERTY + _numbered("[class-attrs-{}]\neps=1\n"))),
    "many-groups-of-many-keys": (
        "nvinfer-ini",
        "5000 groups",
        (
            lambda: (
                f"{_PROPERTY}[class-attrs-all]\n{_numbered('k{}=1;', 400_000)}".replace(";", "\n")
                + _numbered("[class-attrs-{}]\n", 400_000)
            )
        ),
    ),
    "deep-spec": ("tao-training", "recursion", (lambda: "postprocessing_config {" + "a {" * (_MB // 4))),
    "open-quotes": ("tao-training", "not a valid", (lambda: "postprocessing_config { a: " + '"\\' * (_MB // 4))),
    "long-digits": ("kitti", "KITTI line", (lambda: "car " + "1" * _MB + "x")),
    "deep-coco": ("coco", "recursion", (lambda: '{"categories": ' + "[" * _MB)),
    "wrong-boxes": (
        "coco",
        "annotations.0",
        (lambda: '{"categories": [], "images": [], "annotations": [' + "{}," * 400_000 + "{}]}"),
    ),
    "deep-prototxt": ("prototxt", "recursion", (lambda: "a {" * _MB)),
    "many-old-types": ("prototxt", "no layers", (lambda: _numbered("# type: A{}\n"))),
    "many-layers": (
        "prototxt",
        "accepted",
        (lambda: _INPUT + 'layer { type: "Dropout" bottom: "x" top: "x" }\n' * 3000),
    ),
    "deep-request": ("kserve", "not JSON", (lambda: "0\n" + "[" * _MB)),
    "many-inputs": ("kserve", "at most 1", (lambda: '0\n{"inputs": [' + "{}," * _MB + "{}]}")),
    "many-sizes": ("kserve", "inputs.0", (lambda: '0\n{"inputs": [{"shape": [' + "null," * _MB + "1]}]}")),
    "near-boundaries": (
        "form",
        "truncated",
        (lambda: 'bb\n--bb\r\nContent-Disposition: form-data; name="a"\r\n\r\n' + "\r\n--b" * _MB),
    ),
    "long-preamble": ("form", "malformed", (lambda: "bb\n" + "\r\n-" * _MB + "--bb")),
    "long-challenge": (
        "rtsp-reply",
        "accepted",
        (lambda: "RTSP/1.0 401 -\nWWW-Authenticate: Digest" + " algorithm" * 6000 + "\n\n"),
    ),
}
