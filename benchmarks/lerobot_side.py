"""LeRobot's half of with_lerobot.py, which runs this under LeRobot's own interpreter."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

CAMERA = "observation.images.front"


def read(root, out):
    """Every step, as LeRobot's loader gives it."""
    dataset = LeRobotDataset("local/export", root=root, video_backend="pyav")
    steps = [dataset[number] for number in range(len(dataset))]
    columns = {key: np.stack([step[key] for step in steps]) for key in ("action", *dataset.meta.camera_keys)}
    np.savez(out, **columns, state=np.stack([step["observation.state"] for step in steps]))


def write(root, episodes):
    """A filmed dataset, in which a square moves."""
    features = {
        name: {"dtype": "float32", "shape": (2,), "names": None} for name in ("action", "observation.state")
    }
    features[CAMERA] = {"dtype": "video", "shape": (96, 128, 3), "names": ["height", "width", "channels"]}
    dataset = LeRobotDataset.create("local/written", 30, root=root, features=features)
    for episode in range(int(episodes)):
        for step in range(40):
            frame, numbers = np.full((96, 128, 3), (200, 120, 40), np.uint8), np.float32([episode, step])
            frame[episode % 10 * 6 :][:30, step * 2 :][:, :30] = 0
            row = {"action": numbers, "observation.state": -numbers, CAMERA: frame}
            if "task" in dataset.add_frame.__code__.co_varnames:  # Before v3.0.
                dataset.add_frame(row, task="move the square")
            else:
                dataset.add_frame(row | {"task": "move the square"})
        dataset.save_episode()
    getattr(dataset, "finalize", lambda: None)()


def act(checkpoint, root, draws):
    """Prints the policy's actions over the dataset's first steps, by LeRobot's usual loop."""
    from lerobot.configs import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class, make_pre_post_processors

    config = PreTrainedConfig.from_pretrained(checkpoint)
    policy = get_policy_class(config.type).from_pretrained(checkpoint)
    before, after = make_pre_post_processors(config, checkpoint)
    dataset, actions = LeRobotDataset("local/export", root=root), []
    for step, drawn in enumerate(json.loads(Path(draws).read_text())):
        obs = {
            key: value
            for key, value in dataset[step].items()
            if key.startswith("observation") or key == "task"
        }
        noise = {"noise": torch.tensor([drawn])} if isinstance(drawn, list) else {}
        torch.manual_seed(0 if noise else drawn)
        actions.append(after(policy.select_action(before(obs), **noise))[0].tolist())
    print(json.dumps(actions))


if __name__ == "__main__":
    {"read": read, "write": write, "act": act}[sys.argv[1]](*sys.argv[2:])
