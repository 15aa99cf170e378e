import pytest

from tests.analytics.scenes import bytetrack_ids, crowd, our_ids, switches


@pytest.mark.parametrize("fps", [30, 10])
def test_ids_switch_no_more_often_than_a_published_bytetracks(fps):
    ours = theirs = 0
    for seed in range(2):
        # It counts frames, not seconds, so it is spared dropped ones.
        shots, _ = crowd(seed, 16, fps, dropped=0)
        changes, named = switches(shots, our_ids(shots))
        assert named > 0.93
        ours, theirs = ours + changes, theirs + switches(shots, bytetrack_ids(shots, fps))[0]
    assert ours <= theirs
