import numpy as np
import pytest

from ctxrl.core.episode import Episode, Plan, Summary
from ctxrl.core.errors import CtxrlError
from ctxrl.core.protocols import Task
from ctxrl.core.rollout.video import own_frames, rendered

TASK = Task("made/up", "touch it", "test", 9, 0, 1, "none", ())


def episode(**parts):
    summary = Summary.of(Plan(TASK, 0, 0, TASK.instruction), "test", "failure", 9)
    return Episode(summary, np.empty(0), np.zeros((9, 1)), np.empty((9, 0)), np.array([0, 4, 8]), **parts)


def test_a_step_gets_the_latest_look_of_a_live_camera_and_the_last_gets_the_ending():
    frames = np.arange(1, 4, dtype=np.uint8).reshape(3, 1, 1, 1)
    obs, steps = {"a_image": 0 * frames, "b_image": frames}, np.array([8, 0, 3, 4, 7])
    assert own_frames(episode(obs=obs), steps).ravel().tolist() == [3, 1, 1, 2, 2]
    ended = episode(obs=obs, final_obs={"b_image": 9 * frames[0]})
    assert own_frames(ended, steps).ravel().tolist() == [9, 1, 1, 2, 2]


def test_an_episode_with_neither_frames_nor_states_is_refused():
    assert own_frames(episode(), np.array([0])) is None
    with pytest.raises(CtxrlError, match="--obs pixels"):
        rendered(TASK, episode(), np.array([0]), workers=object())
