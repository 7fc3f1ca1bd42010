"""A checkpoint with everything that it needs, and what finetuning has changed in it."""

import dataclasses
import functools
import shutil
import uuid
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch

from ctxrl.backends.hub import absolute, holds
from ctxrl.backends.policies.pi05 import lora
from ctxrl.backends.policies.pi05 import weights as naming
from ctxrl.backends.policies.pi05.files import find_checkpoint, holds_adapter
from ctxrl.backends.policies.pi05.options import Options, at_commits, canonical, parse
from ctxrl.backends.policies.pi05.recipe import RECIPE_FILE, Recipe, determine
from ctxrl.backends.policies.pi05.text import FILE_NAMES, Prompter, find_tokenizer
from ctxrl.backends.policies.specs import validated
from ctxrl.core.errors import UsageError
from ctxrl.core.files import read_json, write_json
from ctxrl.core.nets.tensors import Tensors, load_tensors, save_tensors

CHANGED_FILE = "changed.safetensors"
VALUE_HEAD = "value_head."
OPENPI_STATISTICS = "assets/physical-intelligence/libero/norm_stats.json"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    source: str
    options: Options
    recipe: Recipe
    prompter: Prompter
    base: Tensors
    digest: str  # Of `base`.
    changed: Tensors = dataclasses.field(default_factory=dict)
    value_head: Tensors = dataclasses.field(default_factory=dict)
    instructions: tuple[str, ...] = ()

    @property
    def weights(self) -> Tensors:
        return lora.merged(self.base | self.changed)

    @classmethod
    def open(cls, spec: str, recipe: Recipe | None = None) -> Self:
        source, options = parse(spec)
        folder, files = find_checkpoint(source)
        adapters = [folder] if holds_adapter(folder) and not Path(source).is_file() else []
        adapters += [find_checkpoint(options.adapter)[0]] if options.adapter else []
        home, name = folder, source
        if not files:
            home, files = find_checkpoint(base_name := absolute(lora.base_of(folder)))
            if not (
                folder / "config.json"
            ).exists():  # LeRobot saves one with its adapter, but PEFT does not.
                folder, name = home, base_name
        base = functools.reduce(lora.with_adapter, dict.fromkeys(adapters), naming.read_weights(files))
        recipe = recipe or determine(folder, name, naming.model_of(base), options)
        vocabulary = naming.shape_of(base, naming.EMBEDDING)[0]
        prompter = Prompter(
            find_tokenizer(folder if holds(folder, FILE_NAMES) else home, options.tokenizer),
            recipe,
            vocabulary,
        )
        return cls(*at_commits(source, options), recipe, prompter, base, naming.sampled_digest(base))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """What `save` wrote."""
        path = directory / "policy.json"
        saved = read_json(path)
        if missing := {"spec", "recipe", "base", "instructions"} - saved.keys():
            raise UsageError(f"{path} is damaged: it lacks {min(missing)}")
        recipe = validated(Recipe, saved["recipe"], f"bad recipe in {path}")
        try:
            opened = cls.open(saved["spec"], recipe)
            if opened.digest != saved["base"]:
                raise UsageError(f"{opened.source} no longer holds the weights that this policy started from")
        except UsageError as error:
            raise UsageError(f"{error}; if the files have moved, correct the spec in {path}") from error
        tensors, _ = load_tensors(directory / CHANGED_FILE)
        head = {
            name.removeprefix(VALUE_HEAD): tensors.pop(name) for name in list(tensors) if VALUE_HEAD in name
        }
        return dataclasses.replace(
            opened, changed=tensors, value_head=head, instructions=tuple(saved["instructions"])
        )

    def save(self, directory: Path) -> None:
        """Only what changed, and where the rest is."""
        head = {VALUE_HEAD + name: tensor for name, tensor in self.value_head.items()}
        save_tensors(directory / CHANGED_FILE, self.changed | head, None)
        description = {
            "family": "pi05",
            "spec": canonical(self.source, self.options),
            "base": self.digest,
            "recipe": self.recipe.model_dump(),
            "instructions": self.instructions,
        }
        write_json(directory / "policy.json", description)

    def export(self, out: Path) -> dict[str, Any]:
        """Write a whole checkpoint in openpi's layout. Returns the settings that openpi needs to run it."""
        recipe, weights = self.recipe, self.weights
        if recipe.prompt == "padded_state" or not recipe.mirror or recipe.wrist_first:
            raise UsageError(
                "openpi cannot run prompt=padded_state, mirror=false or the wrist camera first; "
                "deploy with 'ctxrl serve'"
            )
        config = naming.empty_model(weights, recipe.horizon).config
        tensors = {naming.openpi_name(name): tensor.contiguous() for name, tensor in weights.items()}
        # openpi never uses the expert's head, but refuses a file without one.
        head = config.vlm_config.text_config.vocab_size, config.dit_config.hidden_size
        tensors[naming.OPENPI_EXPERT_HEAD] = torch.zeros(head, dtype=torch.bfloat16)
        settings = {
            "pi05": recipe.model == "pi05",
            "action_horizon": recipe.horizon,
            "discrete_state_input": recipe.prompt == "state",
            "extra_delta_transform": recipe.relative,
        }
        scalings = {"state": recipe.state.for_openpi(), "actions": recipe.actions.for_openpi()}

        partial = out.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            write_json(partial / "config.json", settings | {"action_dim": config.max_action_dim})
            write_json(partial / RECIPE_FILE, recipe.model_dump())
            write_json(partial / OPENPI_STATISTICS, {"norm_stats": scalings})
            shutil.copyfile(self.prompter.path, partial / FILE_NAMES[0])
            safetensors.torch.save_file(tensors, partial / "model.safetensors", {"format": "pt"})
            shutil.copymode(partial / "config.json", partial / "model.safetensors")
            partial.replace(out)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {out}: {error}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return settings
