from collections import Counter

import numpy as np
import pytest

from gridsight.core.errors import SettingsError
from gridsight.settings.analytics import Regions
from tests.analytics.scenes import MIDDLE_LINE, MIDDLE_ZONE, crowd, detections, frame_at, observer, standing_at


def follow(places, fps=30, start=0.0, watcher=None, jitter=0, **settings):
    """One person at `places`, where None is a miss. Gives the observer, its events and its results."""
    watcher, events = watcher or observer(**settings)
    random, results = np.random.default_rng(0), []
    for number, place in enumerate(places):
        boxes = [standing_at(*place) + random.normal(0, jitter, 4)] if place else []
        results.append(watcher.update(frame_at(start + number / fps, number), detections(boxes)))
    return watcher, events, results


def way(*corners, steps=60):
    return [tuple(place) for a, b in zip(corners, corners[1:]) for place in np.linspace(a, b, steps).tolist()]


def kinds(events):
    return [event.direction or event.kind for event in events]


@pytest.mark.parametrize("fps", [30, 10, 5])
@pytest.mark.parametrize("seed", range(4))
def test_a_crowd_is_counted_exactly_through_jitter_misses_and_occlusion(seed, fps):
    shots, rightwards = crowd(seed, 12, fps)
    watcher, events = observer(zones=[MIDDLE_ZONE], lines=[MIDDLE_LINE])
    for shot in shots:
        watcher.update(frame_at(shot.time), shot.found)
    scene = watcher.scene.to_dict()
    assert scene["lines"]["middle"] == {"in": {"person": rightwards}, "out": {"person": 12 - rightwards}}
    zone = scene["zones"]["middle"]
    assert (zone["entered"], zone["left"], zone["occupancy"]) == ({"person": 12}, {"person": 12}, {"person": 0})
    told = Counter(event.kind for event in events)
    assert told["line_crossed"] == told["zone_entered"] == 12 and told["track_began"] == told["track_ended"]


def test_lingering_on_a_line_or_a_zones_edge_counts_once():
    places = way((600, 700), (768, 700)) + [(768, 700)] * 300 + way((768, 700), (960, 700)) + [(960, 700)] * 300
    _, events, _ = follow(places + way((960, 700), (1100, 700)), jitter=6, zones=[MIDDLE_ZONE], lines=[MIDDLE_LINE])
    assert kinds(events) == ["track_began", "zone_entered", "in"]


def test_there_and_back_counts_each_way_but_round_the_end_does_not():
    door = {"name": "door", "points": [[0.4, 0.5], [0.6, 0.5]]}
    _, events, _ = follow(way((960, 400), (960, 700), (960, 400), (1400, 400), (1400, 700), (960, 700)), lines=[door])
    assert kinds(events) == ["track_began", "in", "out"]


def test_crossing_while_hidden_or_just_before_vanishing_counts():
    places = way((700, 700), (1200, 700))
    _, events, _ = follow([None if 860 < x < 1060 else (x, y) for x, y in places], lines=[MIDDLE_LINE])
    assert kinds(events) == ["track_began", "in"]
    _, events, _ = follow(way((700, 700), (970, 700)) + [None] * 70, lines=[MIDDLE_LINE])
    assert kinds(events) == ["track_began", "in", "track_ended"]


def test_dwell_is_the_time_inside():
    watcher, events, results = follow(way((568, 700), (1368, 700), steps=121), zones=[MIDDLE_ZONE])
    assert results[60].to_dict()["detections"][0]["dwell"]["middle"] == pytest.approx(1, abs=0.05)
    assert results[60].to_dict()["zones"]["middle"]["occupancy"] == {"person": 1}
    assert events[-1].kind == "zone_left" and events[-1].seconds == pytest.approx(2, abs=0.1)
    assert watcher.scene.zones[0].counts["dwell_seconds"] == {"person": events[-1].seconds}


def test_a_zone_up_to_the_pictures_edge_holds_someone_cut_off_by_it():
    _, events, _ = follow([(960, 1080)] * 200, jitter=4, zones=[MIDDLE_ZONE])
    assert kinds(events) == ["track_began", "zone_entered"]


def test_classes_are_tracked_and_counted_apart():
    watcher, _ = observer(zones=[{**MIDDLE_ZONE, "classes": ["CAR"]}], lines=[MIDDLE_LINE])
    for number, place in enumerate(way((700, 700), (1100, 700))):
        found = watcher.update(frame_at(number / 30), detections([standing_at(*place)] * 2, classes=[0, 1]))
    assert found.track_id.tolist() == [1, 2]
    assert found.scene.lines[0].counts["in"] == {"person": 1, "car": 1}
    assert found.scene.zones[0].counts["entered"] == {"car": 1}


def test_weak_boxes_continue_a_track_but_begin_none_and_nor_does_a_flash():
    watcher, events = observer(track=True)
    for number in range(200):
        boxes = [standing_at(300, 700), standing_at(900, 700), standing_at(1500, 700)][: 2 + (number == 50)]
        found = watcher.update(
            frame_at(number / 30), detections(boxes, [0.9 if number < 10 else 0.2, 0.2, 0.9][: len(boxes)])
        )
    assert found.track_id.tolist() == [1, 0] and kinds(events) == ["track_began"]
    assert "track_id" not in found.to_dict()["detections"][1]


@pytest.mark.parametrize(("start", "same"), [(100.9, True), (101.5, True), (0, False), (4000, False)])
def test_a_jump_in_time_ends_the_tracks_but_a_clocks_jitter_does_not(start, same):
    watcher, events, _ = follow([(960, 700)] * 30, start=100, zones=[MIDDLE_ZONE])
    _, _, results = follow([(960, 700)] * 30, start=start, watcher=(watcher, events))
    assert results[-1].track_id.tolist() == [1 if same else 2]
    assert watcher.scene.zones[0].counts["occupancy"] == {"person": 1}


def test_redrawing_keeps_the_tracks_and_the_counts_of_what_is_unchanged():
    watcher, events, _ = follow(way((700, 700), (1100, 700)), zones=[MIDDLE_ZONE], lines=[MIDDLE_LINE])
    behind = {"name": "behind", "points": [[0.45, 1], [0.45, 0]]}
    watcher.set_regions(Regions.parse({"lines": [behind, MIDDLE_LINE]}))
    _, _, results = follow([(1100, 700)] * 10, start=2, watcher=(watcher, events))
    assert kinds(events) == ["track_began", "zone_entered", "in", "zone_left"]
    assert [line.counts["in"] for line in results[-1].scene.lines] == [{}, {"person": 1}]


def test_an_event_shows_the_best_view():
    watcher, events = observer(track=True)
    for number in range(30):
        watcher.update(frame_at(number / 30, number), detections([standing_at(300, 700)], 0.95 - abs(number - 17) / 50))
    watcher.end_tracks()
    assert events[-1].to_dict() == {
        "kind": "track_ended",
        "time": 0.966667,
        "track_id": 1,
        "label": "person",
        "seconds": 0.967,
        "frame": 17,
        "width": 1920,
        "height": 1080,
        "confidence": 0.95,
        "box": [260, 500, 340, 700],
    }


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (
            {"zones": [{"name": "a", "points": [[0, 0], [640, 0], [640, 480]]}]},
            "zones.0.points: .* not pixels",
        ),
        ({"lines": [{"name": "a", "points": [[-0.1, 0], [1, 1]]}]}, "from 0 to 1"),
        ({"zones": [{"name": "a", "points": [[0, 0], [0.5, 0.5], [1, 1]]}]}, "one line"),
        ({"zones": [MIDDLE_LINE]}, "at least 3"),
        ({"lines": [{"name": "a", "points": [[1, 1], [1, 1]]}]}, "same point"),
        ({"lines": [{**MIDDLE_LINE, "name": "a\nb"}]}, "one line of text"),
        ({"lines": [MIDDLE_LINE] * 2}, "two are named 'middle'"),
        ({"lines": [{**MIDDLE_LINE, "classes": ["dog"]}]}, "line 'middle': the model has no class 'dog'"),
    ],
)
def test_bad_regions_are_refused_with_the_cause(values, cause):
    with pytest.raises(SettingsError, match=cause):
        observer(**values)
