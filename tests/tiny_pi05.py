"""A tiny Pi0.5 or Pi0 with every weight random, in each checkpoint layout, and plain transformers beside it.

Nothing here uses ctxrl: names, prompts and formulas are written out as their sources have them.
"""

import functools
import io
import json
import math

import numpy as np
import safetensors.torch
import sentencepiece
import torch
import transformers
from PIL import Image

VOCABULARY, IMAGE_TOKEN, PATCHES = 96, 96, 16
PROMPTS = [
    "close it",
    " put the_black bowl\non the plate ",
    "open the top drawer and put the mug in it",
    "go",
]
_draw = np.random.default_rng(0).uniform
STATISTICS = {
    group: {
        "mean": _draw(-0.2, 0.2, size),
        "std": _draw(0.1, 0.3, size),
        "q01": _draw(-0.9, -0.4, size),
        "q99": _draw(0.4, 0.9, size),
    }
    for group, size in (("state", 8), ("actions", 7))
}


@functools.cache
def tokenizer_bytes():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [*PROMPTS, "Task: State: Action: -0123456789,; quick fox jumps lazy dove"] * 9
        ),
        model_writer=model,
        vocab_size=VOCABULARY,
        model_type="bpe",
        user_defined_symbols=["\n"],
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        split_digits=True,
        minloglevel=2,
    )
    return model.getvalue()


@functools.cache
def model(family="pi05", horizon=10):
    def gemma(width):
        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 3, "head_dim": 8}
        return {"model_type": "gemma", "num_attention_heads": 4, "num_key_value_heads": 1, **sizes}

    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 16}
    vlm = {
        "model_type": "paligemma",
        "text_config": gemma(48) | {"vocab_size": VOCABULARY},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "patch_size": 56,
            "vision_use_head": False,
            **vision,
        },
        "projection_dim": 48,
        "image_token_id": IMAGE_TOKEN,
    }
    config = getattr(transformers, f"{family.upper()}Config")(
        vlm_config=vlm, dit_config=gemma(24), chunk_size=horizon
    )
    made = getattr(transformers, f"{family.upper()}ForConditionalGeneration")(config).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in made.parameters():  # Left at zero, the gates would hide the whole prefix.
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5
        weight.data = spread * torch.randn(weight.shape, generator=generator)
    return made


def openpi_weights(family="pi05"):
    both = "paligemma_with_expert"
    weights = {f"{both}.gemma_expert.lm_head.weight": torch.ones(VOCABULARY, 24)}
    for name, tensor in model(family).state_dict().items():
        name = name.replace("model.vlm.language_model.embed_tokens", f"{both}.paligemma.lm_head")
        name = name.replace("vision_tower", "vision_tower.vision_model").removeprefix("embed_action_time.")
        name = name.replace("model.vlm", f"{both}.paligemma.model").replace(
            "model.dit", f"{both}.gemma_expert.model"
        )
        if "embed_tokens" not in name:
            weights[name] = tensor
    return weights


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, default=np.ndarray.tolist))


def write(folder, layout="openpi", family="pi05"):
    """A checkpoint as its maker publishes it, plus the tokenizer."""
    folder.mkdir(parents=True)
    (folder / "tokenizer.model").write_bytes(tokenizer_bytes())
    weights, statistics = openpi_weights(family), "physical-intelligence/libero/norm_stats.json"
    if layout == "openpi":
        write_json(
            folder / "config.json", {"action_dim": 32, "action_horizon": 10 if family == "pi05" else 50}
        )
        write_json(folder / "assets" / statistics, {"norm_stats": STATISTICS})
    if layout == "rlinf_sft":  # In two shards, with statistics padded to the network's width.
        padded = {
            group: {name: np.pad(values, (0, 32 - len(values))) for name, values in found.items()}
            for group, found in STATISTICS.items()
        }
        write_json(folder / statistics, {"norm_stats": padded})
        for shard in (1, 2):
            part = dict(list(weights.items())[shard - 1 :: 2])
            safetensors.torch.save_file(part, folder / f"model-0000{shard}-of-00002.safetensors")
    elif layout == "rlinf_rl":
        tied = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"
        weights[tied] = weights["paligemma_with_expert.paligemma.lm_head.weight"]
        (folder / "actor/model_state_dict").mkdir(parents=True)
        torch.save(
            weights | {"value_head.mlp.0.weight": torch.ones(4, 48)},
            folder / "actor/model_state_dict/full_weights.pt",
        )
    else:
        if layout == "lerobot":
            weights = {
                f"model.{name.replace('vision_model.', '')}": tensor for name, tensor in weights.items()
            }
            _describe_for_lerobot(folder, family)
        safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def _describe_for_lerobot(folder, family):
    modes = {"VISUAL": "IDENTITY", "STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    features = {
        f"observation.images.{name}": {"shape": [3, 256, 256]}
        for name in ("image", "image2", "empty_camera_0")
    }
    config = {"type": family, "chunk_size": 50, "n_action_steps": 10, "num_inference_steps": 10}
    write_json(
        folder / "config.json", config | {"input_features": features | {"observation.state": {"shape": [8]}}}
    )
    state_file = "policy_preprocessor_step_2_normalizer_processor.safetensors"
    step = {"registry_name": "normalizer_processor", "config": {"norm_map": modes}, "state_file": state_file}
    write_json(folder / "policy_preprocessor.json", {"steps": [step]})
    tensors = {
        f"{key}.{name}": torch.tensor(values, dtype=torch.float32)
        for group, key in (("state", "observation.state"), ("actions", "action"))
        for name, values in STATISTICS[group].items()
    }
    safetensors.torch.save_file(tensors, folder / state_file)


def observations(rows, seed=0, side=256):
    rng = np.random.default_rng(seed)
    quaternions = rng.normal(size=(rows, 4))
    return {
        "agentview_image": rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8),
        "robot0_eye_in_hand_image": rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8),
        "robot0_eef_pos": rng.uniform(-0.3, 0.3, (rows, 3)),
        "robot0_eef_quat": quaternions / np.linalg.norm(quaternions, axis=1, keepdims=True),
        "robot0_gripper_qpos": rng.uniform(-0.04, 0.04, (rows, 2)),
    }


def rngs(rows):
    return [np.random.default_rng(row) for row in range(rows)]


def noise(rows, horizon=10):
    return np.random.default_rng(1).standard_normal((rows, horizon, 32), np.float32)


def openpi_request(obs, row, smooth=True):
    """What openpi's LIBERO example sends. LeRobot resizes without smoothing."""

    def resized(upright):
        raw = upright[::-1]
        turned = np.ascontiguousarray(raw[::-1, ::-1])
        if smooth:
            return np.asarray(Image.fromarray(turned).resize((224, 224), Image.BILINEAR))
        planes = torch.from_numpy(turned).permute(2, 0, 1)[None].double()
        return torch.nn.functional.interpolate(planes, 224, mode="bilinear")[0].permute(1, 2, 0).numpy()

    *axis, w = obs["robot0_eef_quat"][row]
    rotation = np.array(axis) * 2 * math.acos(w) / math.sqrt(1 - w * w)
    return {
        "observation/image": resized(obs["agentview_image"][row]),
        "observation/wrist_image": resized(obs["robot0_eye_in_hand_image"][row]),
        "observation/state": np.concatenate(
            [obs["robot0_eef_pos"][row], rotation, obs["robot0_gripper_qpos"][row]]
        ),
    }


def plain_inputs(obs, prompts, family="pi05", quantile=True, state_in_prompt=False, smooth=True):
    """Three cameras, the last one masked, and 200 text slots."""
    pieces, known = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_bytes()), STATISTICS["state"]
    pixels, states, ids, masks = [], [], [], []
    for row, prompt in enumerate(prompts):
        scene, wrist, state = openpi_request(obs, row, smooth).values()
        pixels.append(np.stack([scene, wrist, 0 * scene]).transpose(0, 3, 1, 2) / 255 * 2 - 1)
        if quantile:
            state = (state - known["q01"]) / (known["q99"] - known["q01"] + 1e-6) * 2 - 1
        else:
            state = (state - known["mean"]) / (known["std"] + 1e-6 * smooth)
        states.append(np.pad(state, (0, 24)))
        task = prompt.strip().replace("_", " ").replace("\n", " ")
        bins = " ".join(str(min(max(math.floor((value + 1) * 128), -1), 255)) for value in state)
        text = pieces.encode(f"Task: {task}, State: {bins};\nAction: " if state_in_prompt else f"{task}\n")
        tokens = [IMAGE_TOKEN] * 2 * PATCHES + [pieces.bos_id(), *text]
        ids.append(tokens + [0] * (2 * PATCHES + 200 - len(tokens)))
        masks.append(np.arange(2 * PATCHES + 200) < len(tokens))
    inputs = {
        "input_ids": torch.tensor(ids),
        "attention_mask": torch.tensor(np.array(masks)).long(),
        "pixel_values": torch.tensor(np.array(pixels)).float(),
        "pixel_attention_mask": torch.tensor([[True, True, False]] * len(prompts)),
    }
    return inputs | ({"state": torch.tensor(np.array(states)).float()} if family == "pi0" else {})


def plain_actions(obs, prompts, noise, family="pi05", quantile=True, steps=10, relative=False, **formats):
    inputs, known = plain_inputs(obs, prompts, family, quantile, **formats), STATISTICS["actions"]
    scores = model(family, noise.shape[1]).sample_actions(
        noise=torch.from_numpy(noise), num_steps=steps, **inputs
    )
    scores = scores[..., :7].numpy()
    if quantile:
        actions = (scores + 1) / 2 * (known["q99"] - known["q01"] + 1e-6) + known["q01"]
    else:
        actions = scores * (known["std"] + 1e-6) + known["mean"]
    for row in range(len(prompts) if relative else 0):
        actions[row, :, :6] += openpi_request(obs, row)["observation/state"][:6]
    return actions
