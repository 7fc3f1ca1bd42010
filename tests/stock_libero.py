"""The oracle: LIBERO as its users run it, with nothing of ctxrl's but `correct_libero`."""

import numpy as np

from ctxrl import correct_libero
from ctxrl.backends.sims.libero import catalog
from ctxrl.backends.sims.libero.libraries import import_simulator

IDLE = [0, 0, 0, 0, 0, 0, -1]


def make(task_name, image_size=None):
    correct_libero()
    wrappers = import_simulator()
    path = str(catalog.bddl_file(task_name))
    if image_size:
        return wrappers.OffScreenRenderEnv(
            bddl_file_name=path, camera_heights=image_size, camera_widths=image_size
        )
    return wrappers.ControlEnv(path, use_camera_obs=False, has_offscreen_renderer=False)


def begin(env, seed, init_state):
    """The layout that the seed gives, and the first observation from `init_state`."""
    env.seed(seed)
    env.reset()
    layout = env.get_sim_state()
    env.set_init_state(init_state)
    for _ in range(10):
        observation = env.step(IDLE)[0]
    return layout, observation


def replay(task_name, seed, init_state, actions, image_size=None):
    """In a new environment: the state and observation before each action, and success after it."""
    env = make(task_name, image_size)
    layout, observation = begin(env, seed, init_state)
    states, observations, successes = [], [], []
    for action in actions:
        states.append(env.get_sim_state())
        observations.append(observation)
        observation, _, success, _ = env.step(action)
        successes.append(bool(success))
    env.close()
    return {
        "layout": layout,
        "states": np.array(states),
        "observations": observations,
        "successes": successes,
    }
