from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridsight.core.errors import InputError, SettingsError
from gridsight.settings.camera import CameraSettings
from gridsight.settings.source import Source


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(codec="utf-8"), min_size=1, max_size=30))
def test_any_escaped_password_survives_and_stays_hidden(password):
    source = Source.parse(f"rtsp://admin:{quote(password, safe='')}@cam.local:8554/live")
    assert source.password == password
    assert str(source) == repr(source) == "rtsp://***@cam.local:8554/live"


@pytest.mark.parametrize("password", ["p@ss", "a/b", "123/4", "a#b?c", "100%", "x:y@z/ w", "[ü]"])
def test_passwords_may_be_pasted_as_they_are(password):
    source = Source.parse(f"RTSP://admin:{password}@10.0.0.2/live?channel=1\r\n")
    assert (source.user, source.password, source.host, source.path) == (
        "admin",
        password,
        "10.0.0.2",
        "/live?channel=1",
    )


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://cam/video?user=a&pwd=hunter2&size=1", "http://cam/video?user=a&pwd=***&size=1"),
        ("rtsp://cam/user=admin_password=hunter2_channel=1", "rtsp://cam/user=admin_password=***"),
        ("https://[::1]:81/a@b?access_token=hunter2", None),
        ("http://john.doe:12/hunter2/@cam.lan/v.mjpg", None),
        ("http://admin:p@ss.hunter2/@192.168.1.5/v.mjpg", None),
        ("https://cdn.example:8443/logo@2x.PNG?v=1", "https://cdn.example:8443/logo@2x.PNG?v=1"),
        ("https://cdn.example:8443/@ann/1", None),
        ("http://nas:81/a.jpg?by=ann@mail.example", "http://nas:81/a.jpg?by=ann@mail.example"),
        ("http://me:p@hunter2@nas:81/logo@2x.png", "http://***@nas:81/logo@2x.png"),
        ("http://me:hunter2@10.0.0.2/ann@mail.example/a.jpg", None),
        ("http://admin:123/hunter2@cam/a.jpg", "http://***@cam/a.jpg"),
        ("http://admin:123/hunter2/@cam?file=a.jpg", "http://***@cam?file=a.jpg"),
        ("http://admin:hunter2/a@cam/logo@2x.png", None),
        ("http://admin:123/hunter2@cam/logo@2x.png", None),
        ("http://ann.lee:123/hunter2@cam/a.jpg", None),
        ("http://cam/a#b", "http://cam/a%23b"),
        ("rtsp://cam/a@b", "rtsp://cam/a@b"),
        ("rtsp://10.0.0.2/play?t=12:00&u=a@b", "rtsp://10.0.0.2/play?t=12:00&u=a@b"),
        ("rtsp://admin:hunter2@10.0.0.2/a@b", None),
        ("rtsp://admin:hunter2", None),
        ("rtsp://admin:hunter2@cam:99999/", None),
        ("rtmp://admin:hunter2@cam/", None),
        ("rtsp:/admin:hunter2@cam/", None),
        ("admin:hunter2@10.0.0.2:554/live", None),
        ("rtsp://admin:hunter2@cam/a\r\nHeader: x", None),
        ("v4l2:///dev/video0?size=640x480&fps=15", "/dev/video0"),
        ("csi://0?size=1x1 ! filesink", None),
        ("file:///clips/a%20b.mp4", "/clips/a b.mp4"),
    ],
)
def test_what_is_shown_of_a_source(text, shown):
    if shown:
        assert str(Source.parse(text)) == shown
        assert "hunter2" not in repr(CameraSettings(id="a", source=text))
    else:
        with pytest.raises(InputError):
            Source.parse(text)
        with pytest.raises(SettingsError) as refusal:
            CameraSettings.parse({"id": "a", "source": text})
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("id", ["", "..", "a/b", "a b", "a\n", "x" * 65, None, True])
def test_ids_fit_urls_and_file_names(id):
    with pytest.raises(SettingsError, match="id: must be"):
        CameraSettings.parse({"id": id, "source": "a.mp4"})
