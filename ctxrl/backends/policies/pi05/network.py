"""The forward pass over the weights of transformers' model, for rollouts and updates alike.

It comes in three parts, so that each can be shared: `see` the cameras, `read` them with a prompt, and
find the `velocity` against that prefix. Nothing here waits for the device, so a CUDA graph can record it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from ctxrl.backends.policies.pi05 import blocks, compiler
from ctxrl.backends.policies.pi05.lora import DOWN, UP, Factors
from ctxrl.backends.policies.pi05.weights import VLM
from ctxrl.core.nets import flow
from ctxrl.core.nets.tensors import Tensors

HIDDEN = -1e30  # Added to the score of a token that must not be attended to.


class Prefix(NamedTuple):
    """What the expert and the value head need of the frames and the prompt."""

    keys_values: Tensor  # [batch, layer, 2, tokens, head]
    lengths: Tensor  # [batch]: the tokens that are not padding
    summary: Tensor  # [batch, width]

    @classmethod
    def join(cls, parts: Sequence["Prefix"]) -> "Prefix":
        return parts[0] if len(parts) == 1 else cls(*map(torch.cat, zip(*parts, strict=True)))

    def widened(self, slots: int) -> "Prefix":
        """With that many more slots of padding, or fewer."""
        return self._replace(keys_values=F.pad(self.keys_values, (0, 0, 0, slots))) if slots else self

    @property
    def tokens(self) -> int:
        return self.keys_values.shape[3]


class Expert(NamedTuple):
    """The expert's weights, as its blocks use them."""

    layers: list[blocks.GemmaWeights]
    modulations: Tensor  # [step, norm, 3, 1, width]: scale, shift and gate at each time of the sampler


class Network:
    def __init__(
        self, model: Any, weights: Tensors, steps: int, device: torch.device, dtype: torch.dtype, tuned: bool
    ) -> None:
        """`model` is on the meta device."""
        self.model, self.steps, self.device, self.dtype, self._tuned = model, steps, device, dtype, tuned
        placed = {name: tensor.to(device, _precision(name, dtype)) for name, tensor in weights.items()}
        model.requires_grad_(False).load_state_dict(placed, assign=True)
        self._vlm, self._dit, self._embed = model.model.vlm, model.model.dit, model.embed_action_time
        # Buffers are not in checkpoints, so those of a model made on the meta device hold nothing.
        self._rotary = type(self._dit.rotary_emb)(self._dit.config).to(device)
        self._embed.sinusoid_embeds = type(self._embed.sinusoid_embeds)(model.config).to(device)
        self._reads_state = hasattr(self._embed, "state_proj")  # Pi0 does; Pi0.5 modulates by time instead.
        self.image_size = self._vlm.config.vision_config.image_size
        self.camera_tokens = self._vlm.vision_tower.embeddings.num_patches
        self.width, self.action_width = self._vlm.config.text_config.hidden_size, model.config.max_action_dim
        feed_width = self._vlm.config.text_config.intermediate_size
        self.working_bytes = 4 * 2 * self.camera_tokens * feed_width * dtype.itemsize  # Of a row's prefix.
        self.trainable: dict[str, nn.Parameter] = {}
        self.prefix_is_frozen = True
        self._fixed_expert: Expert | None = None
        self._fixed_expert = self.expert()

    def unfreeze(self, weights: Tensors) -> None:
        """Train these weights, in float32: bfloat16 would round a small update away.

        Of a weight that comes with factors, only those are trained.
        """
        self._fixed_expert, self.prefix_is_frozen = None, not any(name.startswith(VLM) for name in weights)
        for name, parameter in list(self.model.named_parameters()):
            if name + UP in weights:
                parameter.data = weights[name].to(parameter)
                factors = Factors(*(weights[name + part].to(self.device, copy=True) for part in (DOWN, UP)))
                parametrize.register_parametrization(
                    self.model.get_submodule(name.removesuffix(".weight")), "weight", factors, unsafe=True
                )
                self.trainable |= {name + DOWN: factors.down, name + UP: factors.up}
            elif name in weights:
                parameter.data = weights[name].to(self.device, torch.float32, copy=True)
                self.trainable[name] = parameter.requires_grad_()

    def see(self, pixels: Tensor) -> Tensor:
        """pixels [batch, camera, 3, side, side] from 0 to 255, as tokens [batch, camera·patches, width]."""
        tower, projector = self._vlm.vision_tower, self._vlm.multi_modal_projector.linear
        # A product rather than a convolution, which cuDNN would round to TF32.
        embedding, side = tower.embeddings.patch_embedding, tower.config.patch_size
        squares = (pixels.flatten(0, 1) / 127.5 - 1).unfold(2, side, side).unfold(3, side, side)
        squares = squares.movedim(1, 3).flatten(3).flatten(1, 2)
        patches = F.linear(squares, embedding.weight.flatten(1), embedding.bias)
        x = (patches + tower.embeddings.position_embedding.weight).to(self.dtype)
        for layer in tower.encoder.layers:
            weights = blocks.siglip_weights(layer, self.dtype)
            x = self._backbone(blocks.vision_block)(x, weights, tower.config.num_attention_heads)
        x = tower.post_layernorm(x.float()).to(self.dtype)
        x = F.linear(x, projector.weight.to(self.dtype), projector.bias.to(self.dtype))
        return x.reshape(len(pixels), -1, self.width)

    def read(self, seen: Tensor, tokens: Tensor, lengths: Tensor) -> Prefix:
        """tokens [batch, longest], padded on the right, and their lengths [batch]."""
        language = self._vlm.language_model
        words = F.embedding(tokens, language.embed_tokens.weight) * self.width**0.5
        x, lengths = torch.cat([seen, words.to(self.dtype)], dim=1), lengths + seen.shape[1]
        positions = torch.arange(x.shape[1], device=self.device)[None]
        real = (positions < lengths[:, None])[:, None]
        rotation, bias = self._rotation(positions), torch.where(real, 0.0, HIDDEN).to(self.dtype)
        keys_values = []
        for layer in language.layers:
            block = blocks.last_prefix_block if layer is language.layers[-1] else blocks.prefix_block
            norms = torch.stack([layer.input_layernorm.weight, layer.post_attention_layernorm.weight])
            x, found = self._backbone(block)(
                x, blocks.gemma_weights(layer, self.dtype), norms, rotation, bias
            )
            keys_values.append(found)
        summary = (real.float() @ blocks.rms(x.detach()))[:, 0] / lengths[:, None]
        return Prefix(torch.stack(keys_values, dim=1), lengths, summary)

    def expert(self) -> Expert:
        """Prepared once while frozen. Once trainable, for every pass, so that it is never out of date."""
        if self._fixed_expert:
            return self._fixed_expert
        times = flow.times(torch.arange(self.steps, device=self.device), self.steps)
        layers = [blocks.gemma_weights(layer, self.dtype) for layer in self._dit.layers]
        return Expert(layers, self._modulations(times))

    def velocity(
        self, expert: Expert, prefix: Prefix, state: Tensor, any_time: bool = False
    ) -> flow.Velocity:
        """Unless `any_time`, it takes only the sampler's times, whose modulations are ready."""
        horizon = self.model.config.chunk_size
        places = torch.arange(horizon + self._reads_state, device=self.device)
        rotation = self._rotation(prefix.lengths[:, None] + places)
        sees_prefix = torch.arange(prefix.tokens, device=self.device) < prefix.lengths[:, None, None]
        acts = places >= self._reads_state
        sees_own = acts[:, None] | ~acts  # Pi0's state token does not see the actions.
        sees = [part.expand(len(state), len(places), -1) for part in (sees_prefix, sees_own)]
        bias = torch.where(torch.cat(sees, dim=-1), 0.0, HIDDEN)
        block = compiler.compiled(blocks.expert_block) if self._tuned else blocks.expert_block

        def at(x: Tensor, time: Tensor) -> Tensor:
            step = ((1 - time) * self.steps).round().long()
            modulations = self._modulations(time) if any_time else expert.modulations[step]
            x = (
                self._embed(self._widened(state), x, time)
                if self._reads_state
                else self._embed.action_in_proj(x)
            )
            *pairs, last = modulations.split(2, dim=1)
            for weights, pair, keys_values in zip(
                expert.layers, pairs, prefix.keys_values.unbind(1), strict=True
            ):
                x = block(x, weights, pair.flatten(1, 2), rotation, bias, keys_values)
            scale, shift, _ = last[:, 0].unbind(1)
            return self.model.action_out_proj(blocks.rms(x[:, -horizon:]) * (1 + scale) + shift)

        return at

    def _modulations(self, times: Tensor) -> Tensor:
        """[times, norm, 3, 1, width]"""
        layers, embed = self._dit.layers, self._embed
        norms = [norm for layer in layers for norm in (layer.input_layernorm, layer.post_attention_layernorm)]
        norms.append(self._dit.norm)
        if self._reads_state:  # A plain norm is one with no shift and an open gate.
            scale = torch.stack([norm.weight for norm in norms])
            plain = torch.stack([scale, torch.zeros_like(scale), torch.ones_like(scale)], dim=1)
            return plain[:, :, None].repeat(len(times), 1, 1, 1, 1)
        condition = F.silu(embed.time_mlp_out(F.silu(embed.time_mlp_in(embed.sinusoid_embeds(times)))))
        return torch.stack([norm.dense(condition) for norm in norms], dim=1).unflatten(-1, (3, 1, -1))

    def _widened(self, state: Tensor) -> Tensor:
        return F.pad(state, (0, self._embed.state_proj.in_features - state.shape[1]))

    def _rotation(self, positions: Tensor) -> blocks.Rotation:
        return self._rotary(self._rotary.inv_freq, positions)  # The first argument gives only the dtype.

    def _backbone(self, block: Callable[..., Any]) -> Callable[..., Any]:
        block = compiler.compiled(block) if self._tuned else block
        if torch.is_grad_enabled() and not self.prefix_is_frozen:  # Its activations take a gigabyte a row.
            return functools.partial(checkpoint, block, use_reentrant=False)
        return block


def _precision(name: str, dtype: torch.dtype) -> torch.dtype:
    """As in openpi, only the towers' large matrices are ever below float32."""
    large = any(part in name for part in (".self_attn.", ".mlp.", "embed_tokens", "multi_modal_projector"))
    return dtype if large else torch.float32
