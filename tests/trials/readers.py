"""Every reader of ours, with good inputs to start from. Hypothesis and atheris share this table.

A reader takes bytes and a folder. It gives a result or raises one of gridsight's errors, and opens no connection.
"""

import io
import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Callable, NamedTuple

import numpy as np
from PIL import Image

from gridsight.core.layout import Tensor
from gridsight.engines.caffe.importer import to_onnx
from gridsight.engines.caffe.prototxt import Prototxt
from gridsight.engines.int8 import read_cache
from gridsight.media.datasets import read_dataset
from gridsight.media.photos import Photo
from gridsight.media.sample import sample_picture
from gridsight.media.video.rtsp_messages import RedirectError, read_head, readdressed, vetted_reply
from gridsight.pipeline.camera_store import CameraStore
from gridsight.service import kserve_messages
from gridsight.service.uploads import _parse_form
from gridsight.settings.configs import read_model_config
from gridsight.settings.labels import read_labels
from gridsight.settings.loader import load_settings
from gridsight.settings.model import ModelSettings
from gridsight.settings.resolve import resolve
from gridsight.settings.source import Source
from tests.engines.test_photos import bmp_of_runs, saved

SAMPLES = Path(__file__).with_name("samples")
# What readers tend to trip over.
WORDS = [
    *(
        word.encode()
        for word in ("", "-1", "0", "1e999", "1e-999", "1e39", "nan", "-inf", ".inf", "0x1f", "²", "٣", "é")
    ),
    *(
        word.encode()
        for word in ("null", "true", "[]", "{}", "[[1]]", '""', "~", "~nobody9/x", "..", "/", "%00", "%ff")
    ),
    *(word.encode() for word in ("*a", "&a [*a]", "<<", "? [a]", "!!bool x", "!!timestamp x", "!!binary /w==", "!x")),
    *(word.encode() for word in (r'"\0"', r'"\ud800"', r'"\udfff"', r'"a\u0000.b"', r"\xff", "2001-13-45", "@", ":")),
    *(b"\0", b"\xff", b"\xff\xff\xff\x7f", b"\r", b"\n", b"\xef\xbb\xbf", b"4294967296", b"9" * 30, b"9" * 5000),
    *(b"a" * 300, b"[" * 2000, b"a{" * 2000),
]


class Reader(NamedTuple):
    read: Callable
    seeds: list


def _file(name, read):
    def write_and_read(data, folder):
        (folder / name).write_bytes(data)
        return read(folder / name)

    return Reader(write_and_read, [(SAMPLES / name).read_bytes()])


def _model_config(path):
    path.with_name("m.onnx").touch()
    settings = resolve(ModelSettings(config=path, model=str(path.with_name("m.onnx"))))
    return read_model_config(path).model_dump(mode="json"), settings.rules(["car", "person"])


def _kitti(path):
    path.with_suffix(".jpg").touch()
    return read_dataset(path.parent)


def _coco(path):
    path.with_name("a.jpg").touch()
    return read_dataset(path)


def _prototxt(path):
    def lacking_large_weights(layer, turn, shapes):
        if any(np.prod(shape, dtype=float) > 1e5 for shape in shapes):
            raise _NoWeightsError
        return [np.ones(shape, np.float32) for shape in shapes]

    with suppress(_NoWeightsError):
        return to_onnx(Prototxt(path), lacking_large_weights)
    return None


class _NoWeightsError(BaseException):
    """A real caffemodel is compared with the shapes, and not made to fit them."""


def _cameras(path):
    for spare in path.parent.glob(f"{path.name}.*"):  # it would stand in for the damaged file
        spare.unlink()
    with CameraStore(path).editing() as content:
        return content


def _source(data, folder):
    source = Source.parse(data.decode(errors="surrogateescape"))  # as a command line is
    return str(source), source.is_network and source.url()


def _kserve(data, folder):
    length, _, body = data.partition(b"\n")
    tensors = [Tensor(name, (-1, 1, 1, 2), "float32", name == "in") for name in ("in", "cov", "box")]
    layout = SimpleNamespace(**dict(zip(("input", "coverage", "boxes"), tensors)))
    model = SimpleNamespace(name="m", recipe=SimpleNamespace(layout=layout))
    length = kserve_messages.json_length(body, length.decode("latin-1"))
    kserve_messages.working_bytes(body, length)
    return kserve_messages.infer(SimpleNamespace(model=model, infer=lambda batch: (batch, batch)), body, length)


def _kserve_seed(binary, **tensor):
    inputs = [{"name": "in:0", "datatype": "FP32", "shape": [1, 1, 1, 2], **tensor}]
    outputs = [{"name": "cov", "parameters": {"binary_data": True}}, {"name": "box"}]
    text = json.dumps({"id": "a", "inputs": inputs, "outputs": outputs}).encode()
    return b"%d\n%b%b" % (len(text), text, binary)


def _form(data, folder):
    boundary, _, body = data.partition(b"\n")
    return _parse_form(body, boundary.decode("latin-1") or "b")


def _rtsp_reply(data, folder):
    with suppress(RedirectError):
        return vetted_reply(SimpleNamespace(recv=io.BytesIO(data).read), [b"DESCRIBE rtsp://camera/a RTSP/1.0"])
    return None


def _rtsp_request(data, folder):
    request = read_head(SimpleNamespace(recv=io.BytesIO(data).read))
    return request and readdressed(request, "rtsp://127.0.0.1:1", Source.parse("rtsp://a:b@camera/a"))


def _photo(format, *variants):
    def read(data, folder):
        photo = Photo(data)
        photo.compressed()
        # A picture of many megapixels is slow by right.
        return photo.decoding_bytes < 50 << 20 and photo.decode().to_bgr()

    image, exif = Image.fromarray(sample_picture(64, 64)).resize((24, 16)), Image.Exif()
    exif[0x0112] = 5
    seeds = [saved(image.convert(mode), format, exif=exif, **options) for mode, options in variants]
    return Reader(read, seeds + [bmp_of_runs(b"\4\1\0\0" * 4 + b"\0\1", side=4)] * (format == "BMP"))


_SOURCES = [
    b"rtsp://admin:p%40ss@camera.example:554/live?channel=1&token=a",
    b"https://[::1]:81/video",
    b"v4l2:///dev/video0?size=640x480&fps=15",
    b"csi://0?fps=30",
    b"file:///clips/a%20b.mp4",
]
_FORM = (
    b'b\n--b\r\nContent-Disposition: form-data; name="threshold"\r\nContent-Length: 3\r\n\r\n0.5\r\n'
    b'--b\r\nContent-Disposition: form-data; name="image"; filename="a.jpg"\r\n'
    b"Content-Type: image/jpeg; charset=utf-8\r\n\r\npixels\r\n--b--\r\n"
)
_SDP = b"v=0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track1\r\n"
_REPLIES = [
    b"$\0\0\2abRTSP/1.0 200 OK\r\nCSeq: 2\r\nContent-Length: %d\r\n\r\n%b" % (len(_SDP), _SDP),
    b'RTSP/1.0 401 No\r\nWWW-Authenticate: Digest nonce="a", algorithm=SHA-256\r\nWWW-Authenticate: Basic\r\n\r\n',
    b"RTSP/1.0 302 Moved\r\nLocation: rtsp://camera/b\r\n\r\n",
]
_REQUEST = (
    b'DESCRIBE rtsp://127.0.0.1:1/a RTSP/1.0\r\nAuthorization: Digest username="a", realm="r", nonce="n", '
    b'uri="rtsp://127.0.0.1:1/a", response="00", algorithm="MD5-sess", qop="auth", cnonce="c", nc=00000001\r\n\r\n'
)

READERS = {
    "settings": _file("settings.yaml", load_settings),
    "nvinfer-ini": _file("nvinfer.txt", _model_config),
    "nvinfer-yaml": _file("nvinfer.yml", _model_config),
    "tao-inference": _file("tao_inference.txt", _model_config),
    "tao-training": _file("tao_training.txt", _model_config),
    "tao-clustering": _file("tao_clustering.txt", _model_config),
    "labels": _file("labels.txt", read_labels),
    "calibration": _file("calibration.txt", read_cache),
    "kitti": _file("kitti.txt", _kitti),
    "coco": _file("coco.json", _coco),
    "prototxt": _file("deploy.prototxt", _prototxt),
    "cameras": _file("cameras.json", _cameras),
    "source": Reader(_source, _SOURCES),
    "kserve": Reader(
        _kserve, [_kserve_seed(b"", data=[[1, 2.5]]), _kserve_seed(bytes(8), parameters={"binary_data_size": 8})]
    ),
    "form": Reader(_form, [_FORM]),
    "rtsp-reply": Reader(_rtsp_reply, _REPLIES),
    "rtsp-request": Reader(_rtsp_request, [_REQUEST]),
    "jpeg": _photo("JPEG", ("RGB", {}), ("L", {"progressive": True}), ("CMYK", {})),
    "png": _photo("PNG", ("RGBA", {}), ("P", {"transparency": 0}), ("1", {})),
    "webp": _photo("WEBP", ("RGBA", {}), ("RGB", {"lossless": True})),
    "bmp": _photo("BMP", ("RGB", {}), ("P", {})),
    "tiff": _photo("TIFF", ("P", {}), ("RGB", {"compression": "tiff_lzw"}), ("RGB", {"compression": "jpeg"})),
}
