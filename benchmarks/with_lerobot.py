"""ctxrl against the real LeRobot: python benchmarks/with_lerobot.py FOLDER NEW OLD [PART...]

NEW is an interpreter that has the latest LeRobot with its training and libero extras, and OLD one with 0.3.3,
the last to write v2.1. The parts are `datasets`, `act`, `others`, `speed` and `scale`. Run it again with
the same folder to go on.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from common import ROOT, ctxrl, save, watched
from study_runs import stage

import ctxrl as library

SUITE, TASK, SIDE, CHUNK = "libero_90", 33, 64, 8
WHERE = ("--task", f"{SUITE}/{TASK}")
DEMONSTRATIONS, UPDATES, TESTS, TIMED = 2, 30, 10, 3
NEW_BACKBONE = {"pretrained_backbone_weights": "null"}
SMALL = {
    "act": {"chunk_size": CHUNK, "dim_model": 64, "n_heads": 4, "dim_feedforward": 256, "n_encoder_layers": 1}
    | {"use_vae": False, "optimizer_lr": 3e-4, "optimizer_lr_backbone": 3e-4, **NEW_BACKBONE},
    "diffusion": {"horizon": 16, "down_dims": [32, 64], "num_inference_steps": 3, **NEW_BACKBONE},
    "smolvla": {
        "chunk_size": CHUNK,
        "num_vlm_layers": 2,
        "num_steps": 2,
        "resize_imgs_with_padding": [64, 64],
    },
}


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def theirs(interpreter, *arguments):
    return run(interpreter, Path(__file__).with_name("lerobot_side.py"), *arguments)


def demonstrations(folder):
    pixels = ("--obs", "pixels", "--image-size", SIDE)
    return stage(
        folder / "demos", "collect", *WHERE, "--policy", "scripted", "--episodes", DEMONSTRATIONS, *pixels
    )


def export(folder, version):
    if not (out := folder / f"export-{version}").exists():
        options = ("--format", "lerobot", "--lerobot-version", version, "--libero-keys", "--successes")
        ctxrl("store", "export", demonstrations(folder)["path"], *options, "--out", out)
    return out


def store_of(dataset):
    if not (out := Path(f"{dataset}-store")).exists():
        ctxrl("store", "import", dataset, "--out", out)
    return out


def imported(dataset):
    store = library.open_store(store_of(dataset))
    return [store[number] for number in range(len(store))]


def written(folder, interpreter, name, episodes):
    if not (root := folder / name).exists():
        theirs(interpreter, "write", root, episodes)
    return root


def datasets(folder, new, old):
    """The largest differences between what ctxrl and LeRobot read, of a dataset that either one wrote."""
    found = {}
    for version, interpreter in (("3.0", new), ("2.1", old)):
        filmed = written(folder, interpreter, f"written-{version}", 3)
        for writer, root, ours, camera in (
            ("ctxrl", export(folder, version), "agentview_image", "image"),
            ("lerobot", filmed, "front_image", "front"),
        ):
            if not (steps := Path(f"{root}-read.npz")).exists():
                theirs(interpreter, "read", root, steps)
            read, episodes = np.load(steps), imported(root)
            frames = np.concatenate([each.obs[ours] for each in episodes])
            frames = frames[:, :, ::-1] if writer == "ctxrl" else frames
            gaps = np.abs(255 * read[f"observation.images.{camera}"].transpose(0, 2, 3, 1) - frames)
            actions = np.abs(np.concatenate([each.actions for each in episodes]) - read["action"])
            found[f"{writer} {version}"] = {"levels": float(gaps.max()), "actions": float(actions.max())}
    return found


def trained(folder, new, kind="act"):
    if not (out := folder / kind).exists():
        settings = {"type": kind, "push_to_hub": False, "n_action_steps": CHUNK, **SMALL[kind]}
        options = [f"--policy.{name}={value}" for name, value in settings.items()]
        data = (
            "--dataset.repo_id=local/export",
            f"--dataset.root={export(folder, '3.0')}",
            "--num_workers=0",
        )
        budget = (f"--steps={UPDATES if kind == 'act' else 1}", "--batch_size=8", f"--output_dir={out}")
        run(Path(new).with_name("lerobot-train"), *options, *data, *budget)
    return out / "checkpoints/last/pretrained_model"


def action_gap(folder, new, checkpoint, steps=2 * CHUNK):
    """The largest difference between ctxrl's actions and LeRobot's, on the same inputs and randomness."""
    root, policy = export(folder, "3.0"), library.load_policy(f"lerobot:{checkpoint}?python={new}")
    episode, rng, ours, draws = imported(root)[0], np.random.default_rng(0), [], []
    shape = getattr(policy.batched, "noise_shape", None)
    while len(ours) < steps:
        chunk = policy.act(
            {key: rows[len(ours)] for key, rows in episode.obs.items()}, episode.summary.prompt
        )
        drawn = rng.standard_normal(shape, np.float32) if shape else rng.integers(2**32)
        ours, draws = [*ours, *chunk], draws + [drawn.tolist()] * len(chunk)
    (folder / "draws.json").write_text(json.dumps(draws))
    actions = json.loads(theirs(new, "act", checkpoint, root, folder / "draws.json").splitlines()[-1])
    return float(np.abs(np.array(ours) - actions).max())


def others(folder, new, old):
    """Barely trained, they are cloned into and exported. LeRobot then runs what ctxrl runs."""
    found = {}
    for kind in ("diffusion", "smolvla"):
        base, back = f"lerobot:{trained(folder, new, kind)}?python={new}", folder / f"{kind}-back"
        options = ("--policy", base, "--updates", 2, "--clone-batch", 4)
        cloned = stage(folder / f"{kind}-cloned", "pretrain", export(folder, "3.0"), *options)
        if not back.exists():
            ctxrl("export", cloned["path"], "--out", back)
        found[kind] = {"action_gap": action_gap(folder, new, back)}
    return found


def act(folder, new, old):
    checkpoint = trained(folder, new)
    base = (*WHERE, "--policy", f"lerobot:{checkpoint}?python={new}")
    # So few updates fit the demonstrations, but not the spread of moved layouts.
    options = (
        "--steps 1000 --time-limit 120 --rollouts-only --clone-updates 1300 --clone-batch 9 --no-reclone"
    )
    options += " --image-encoder thumbnail --checkpoints 0"
    shown = store_of(export(folder, "3.0"))
    tuned = stage(folder / "tuned", "finetune", shown, *base, *options.split())
    if not (back := folder / "back").exists():
        ctxrl("export", tuned["path"], "--weights-only", "--out", back)
    policies = {"before": base, "exported": (*WHERE, "--policy", f"lerobot:{back}?python={new}")}
    scores = {
        name: stage(folder / name, "eval", *policy, "--episodes", TESTS) for name, policy in policies.items()
    }
    return {
        **{name: score["successes"] for name, score in scores.items()},
        "during_finetune": {side: tuned["change"][side] for side in ("before", "after")},
        "env_steps": tuned["env_steps"],
        "action_gap": {
            "trained": action_gap(folder, new, checkpoint),
            "exported": action_gap(folder, new, back),
        },
    }


def speed(folder, new, old):
    """Whole commands, each on one core, with the same start states and resolution."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    checkpoint, out = trained(folder, new), folder / f"timed-{time.time_ns()}"
    policy = f"lerobot:{checkpoint}?python={new}"
    ours = ctxrl("eval", policy, *WHERE, "--episodes", TIMED, "--workers", 1, "--out", out / "ctxrl")
    scene = ("--env.type=libero", f"--env.task={SUITE}", f"--env.task_ids=[{TASK}]")
    frames = (f"--env.observation_height={SIDE}", f"--env.observation_width={SIDE}")
    episodes = (f"--eval.n_episodes={TIMED}", "--eval.batch_size=1", f"--output_dir={out / 'lerobot'}")
    started = time.perf_counter()
    run(Path(new).with_name("lerobot-eval"), f"--policy.path={checkpoint}", *scene, *frames, *episodes)
    seconds, scores = time.perf_counter() - started, json.loads((out / "lerobot/eval_info.json").read_text())
    os.sched_setaffinity(0, cores)
    return {
        "ctxrl": {key: ours[key] for key in ("seconds", "successes", "env_steps")},
        "lerobot": {"seconds": seconds, "successes": round(scores["overall"]["pc_success"] * TIMED / 100)},
    }


def scale(folder, new, old):
    found = {}
    for episodes in (20, 200):
        root = written(folder, new, f"written-{episodes}", episodes)
        result = watched("store", "import", root)
        shutil.rmtree(result["path"])
        found[episodes] = {key: result[key] for key in ("seconds", "own_peak_gb")}
    return found


if __name__ == "__main__":
    folder, saved = Path(sys.argv[1]).absolute(), ROOT / "benchmarks/results/with_lerobot.json"
    parts = {part.__name__: part for part in (datasets, act, others, speed, scale)}
    for part in sys.argv[4:] or parts:
        result = parts[part](folder, *sys.argv[2:4])
        print(part, result, flush=True)
        save(
            "with_lerobot",
            (json.loads(saved.read_text())["results"] if saved.exists() else {}) | {part: result},
        )
