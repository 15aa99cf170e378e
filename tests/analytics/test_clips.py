"""PeopleNet on the real clips. The visits are model-labelled, from a sheet of every twelfth frame."""

from functools import partial
from itertools import islice

import pytest

from gridsight import Detector, open_video
from gridsight.pipeline.analysis import Analysis
from gridsight.settings.analytics import AnalyticsSettings
from tests.truth import count

PEOPLE, CARS, SHOP = "one-by-one-person-detection.mp4", "car-detection.mp4", "Retail02_short.mp4"
TABLE = {"name": "table", "classes": ["person"], "points": [[0.4, 0.6], [0.8, 0.6], [0.8, 0.97], [0.4, 0.97]]}
# Six people walk to the table in turn: a frame before each is in view, and one in which they stand there.
ARRIVALS = [(48, 84), (216, 252), (492, 528), (732, 768), (912, 948), (1224, 1260)]


def run(detector, data, clip, frames=(None,), **settings):
    analysis, events = Analysis(detector, AnalyticsSettings.parse(settings)), []
    analysis.listen(lambda event: events.append((event.kind, round(10 * event.time))))
    with open_video(data / "clips" / clip, decoder=detector.video_decoder()) as video:
        return [result.detections for result in analysis.results(islice(video, *frames))], events


@pytest.fixture(scope="module")
def analyse(data, peoplenet, backend):
    with Detector(peoplenet, backend=backend) as detector:
        yield partial(run, detector, data)


def assert_boxes_kept(clip, gated, plain):
    """Gives the number of inferences."""
    kept = sum(
        count(ours.boxes[ours.class_id == kind], theirs.boxes[theirs.class_id == kind])[0]
        for ours, theirs in zip(gated, plain)
        for kind in set(theirs.class_id.tolist())
    )
    boxes, inferences = sum(map(len, plain)), sum(not found.carried for found in gated)
    print(f"{clip}: {inferences} inferences for {len(plain)} frames; {kept} of {boxes} boxes kept")
    assert kept >= 0.98 * boxes
    return inferences


def assert_entries(events, arrivals):
    entries = [frame for kind, frame in events if kind == "zone_entered"]
    assert len(entries) == len(arrivals), entries
    assert all(before < entry <= there for entry, (before, there) in zip(entries, arrivals)), entries
    assert sum(kind == "zone_left" for kind, _ in events) == len(arrivals)


def test_the_first_visit_is_one_entry(analyse):
    assert_entries(analyse(PEOPLE, (72, 100, 6), zones=[TABLE])[1], ARRIVALS[:1])


def test_the_empty_room_needs_the_model_once_a_second(analyse):
    results, _ = analyse(PEOPLE, (20, 40), motion_gate=True)
    assert [number for number, found in enumerate(results) if not found.carried] == [0, 10]


@pytest.mark.whole
@pytest.mark.timeout(3600)
def test_the_gate_halves_the_inferences_and_keeps_the_boxes_and_the_entries(analyse):
    inferences = frames = 0
    for clip in (PEOPLE, CARS, SHOP):
        (plain, events), (gated, gated_events) = (analyse(clip, zones=[TABLE], motion_gate=on) for on in (False, True))
        needed = assert_boxes_kept(clip, gated, plain)
        if clip != SHOP:
            inferences, frames = inferences + needed, frames + len(plain)
        if clip == PEOPLE:
            assert_entries(events, ARRIVALS)
            assert_entries(gated_events, ARRIVALS)
    assert inferences <= frames / 2


@pytest.mark.whole
def test_the_gate_keeps_the_cars_that_peoplenet_does_not_look_for(data):
    with Detector(backend="cpu") as detector:
        plain, gated = (run(detector, data, CARS, motion_gate=on)[0] for on in (False, True))
    assert any("vehicle" in found.labels for found in plain)
    assert_boxes_kept(CARS, gated, plain)
