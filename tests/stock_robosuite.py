"""The oracle: robosuite as robomimic sets it up, with nothing of ctxrl's but the contacts."""

import numpy as np

import ctxrl

NAMES = {"robosuite/Lift": "Lift", "robosuite/Can": "PickPlaceCan", "robosuite/Square": "NutAssemblySquare"}


def make(task_name, image_size=None):
    ctxrl.correct_libero()
    import robosuite

    return robosuite.make(
        NAMES[task_name],
        robots="Panda",
        controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
        use_camera_obs=bool(image_size),
        has_offscreen_renderer=bool(image_size),
        camera_names=["agentview", "robot0_eye_in_hand"],
        camera_heights=image_size,
        camera_widths=image_size,
    )


def replay(task_name, seed, actions, image_size=None):
    """In a new environment: the state and observation before each action, and success after it."""
    env = make(task_name, image_size)
    np.random.seed(seed)
    observation = env.reset()
    states, observations, successes = [], [], []
    for action in actions:
        states.append(env.sim.get_state().flatten())
        observations.append(observation | {"object": observation["object-state"]})
        observation = env.step(action)[0]
        successes.append(bool(env._check_success()))
    env.close()
    return {"states": np.array(states), "observations": observations, "successes": successes}
