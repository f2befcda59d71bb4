"""SigLIP's towers as OpenVINO graphs, built from safetensors so that CPU inference needs no torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

from memorability_core.array_type import Array
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_worker.networks.memory_mapping import MemoryMappedTensors
from memorability_worker.runtimes.network import OpenvinoGraph
from memorability_worker.weights.downloads import HUB_WEIGHTS_FILE

GraphNode = Any
# config.json lists only the values that differ from these defaults.
_DEFAULT_CONFIG = {
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_GELU_APPROXIMATIONS = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "erf"}


def _create_constant(values: Array) -> GraphNode:
    """Return a constant node that shares memory with `values` if they are contiguous."""
    return ops.constant(np.ascontiguousarray(values), shared_memory=True)


def _apply_affine_transform(inputs: GraphNode, weight: Array, bias: Array) -> GraphNode:
    """Return a node that computes `inputs @ weight.T + bias`."""
    return ops.add(
        ops.matmul(inputs, _create_constant(weight), False, True), _create_constant(bias[None, None])
    )


class _TowerGraphBuilder:
    """A builder of the graph layers that both towers share. Token nodes have shape (1, token_count, width).

    `tower_name` is "vision" or "text". The `name` that a method takes is the layer's key in the checkpoint.
    """

    def __init__(self, model_directory: Path, tower_name: str) -> None:
        config = json.loads((model_directory / "config.json").read_bytes())
        self._config = _DEFAULT_CONFIG | config.get(f"{tower_name}_config", config)
        self._tensors = MemoryMappedTensors(model_directory / HUB_WEIGHTS_FILE)
        self._prefix = f"{tower_name}_model."

    def __getitem__(self, name: str) -> Array:
        """Return the tensor `name`. Its key may lack the tower prefix if the tower was saved separately."""
        return self._tensors[name if name in self._tensors else self._prefix + name]

    def apply_linear(self, tokens: GraphNode, name: str) -> GraphNode:
        return _apply_affine_transform(tokens, self[f"{name}.weight"], self[f"{name}.bias"])

    def apply_layer_norm(self, tokens: GraphNode, name: str) -> GraphNode:
        normalized = ops.mvn(tokens, np.array([-1]), True, self._config["layer_norm_eps"], "inside_sqrt")
        scale, shift = (
            _create_constant(self[f"{name}.{suffix}"][None, None]) for suffix in ("weight", "bias")
        )
        return ops.add(ops.multiply(normalized, scale), shift)

    def apply_mlp(self, tokens: GraphNode, name: str) -> GraphNode:
        hidden = ops.gelu(
            self.apply_linear(tokens, f"{name}.fc1"), _GELU_APPROXIMATIONS[self._config["hidden_act"]]
        )
        return self.apply_linear(hidden, f"{name}.fc2")

    def apply_attention(self, queries: GraphNode, keys: GraphNode, values: GraphNode) -> GraphNode:
        """Return the multi-head attention of the projected `queries`, `keys` and `values`."""
        head_shape = np.array([0, 0, self._config["num_attention_heads"], -1])
        axis_order = np.array([0, 2, 1, 3])
        inputs_by_head = [
            ops.transpose(ops.reshape(node, head_shape, True), axis_order) for node in (queries, keys, values)
        ]
        attention_output = ops.scaled_dot_product_attention(*inputs_by_head)
        return ops.reshape(ops.transpose(attention_output, axis_order), np.array([0, 0, -1]), True)

    def apply_encoder(self, embeddings: GraphNode) -> list[GraphNode]:
        """Add position embeddings to `embeddings`, and return that input followed by each layer's output."""
        position_embeddings = self["embeddings.position_embedding.weight"][None, : embeddings.shape[1]]
        hidden_states = [ops.add(embeddings, _create_constant(position_embeddings))]
        for layer_name in (f"encoder.layers.{index}" for index in range(self._config["num_hidden_layers"])):
            normalized = self.apply_layer_norm(hidden_states[-1], f"{layer_name}.layer_norm1")
            attention_output = self.apply_attention(
                *(
                    self.apply_linear(normalized, f"{layer_name}.self_attn.{projection}_proj")
                    for projection in "qkv"
                )
            )
            tokens = ops.add(
                hidden_states[-1], self.apply_linear(attention_output, f"{layer_name}.self_attn.out_proj")
            )
            normalized = self.apply_layer_norm(tokens, f"{layer_name}.layer_norm2")
            hidden_states.append(ops.add(tokens, self.apply_mlp(normalized, f"{layer_name}.mlp")))
        return hidden_states

    def build_graph(
        self, embedding: GraphNode, layer_outputs: list[GraphNode], input_node: GraphNode
    ) -> OpenvinoGraph:
        """Return a graph from `input_node` to `embedding` and the mean token of each of `layer_outputs`."""
        outputs = [embedding, *(ops.reduce_mean(tokens, np.array([1])) for tokens in layer_outputs)]
        flat_outputs = [ops.reshape(output, np.array([1, -1]), False) for output in outputs]
        return OpenvinoGraph(openvino.Model(flat_outputs, [input_node]), self._tensors.release_pages)


@contextmanager
def _translate_build_errors(model_directory: Path) -> Iterator[None]:
    """Convert graph construction errors to a `MemorabilityError` that names `model_directory`."""
    try:
        yield
    except (LookupError, OSError, ValueError, RuntimeError) as error:
        cause = (
            f"Missing or unsupported key: {error}"
            if isinstance(error, KeyError)
            else str(error).splitlines()[-1]
        )
        raise MemorabilityError(
            ErrorCode.WEIGHTS_INVALID,
            f"{model_directory} has no SigLIP model that fits this extractor. {cause}",
        ) from error


def build_vision_graph(
    model_directory: Path, frame_size: int, layer_indices: tuple[int, ...]
) -> OpenvinoGraph:
    """Return the graph of the vision tower in `model_directory`, for one square frame of `frame_size` pixels.

    Its outputs are the embedding and the mean token of each of `layer_indices`.
    """
    with _translate_build_errors(model_directory):
        builder = _TowerGraphBuilder(model_directory, "vision")
        kernel = builder["embeddings.patch_embedding.weight"]
        patch_size = kernel.shape[-1]
        patches_per_side = frame_size // patch_size
        if patches_per_side**2 != len(builder["embeddings.position_embedding.weight"]):
            raise ValueError(f"Its position embeddings do not match frames of {frame_size} pixels.")
        frame = ops.parameter([1, frame_size, frame_size, 3], np.uint8)
        pixels = ops.subtract(ops.divide(ops.convert(frame, "f32"), np.float32(127.5)), np.float32(1))
        grid = ops.reshape(
            pixels, np.array([patches_per_side, patch_size, patches_per_side, patch_size, 3]), False
        )
        patches = ops.transpose(grid, np.array([0, 2, 4, 1, 3]))
        flat_patches = ops.reshape(patches, np.array([1, patches_per_side**2, -1]), False)
        bias = builder["embeddings.patch_embedding.bias"]
        hidden_states = builder.apply_encoder(
            _apply_affine_transform(flat_patches, kernel.reshape(len(kernel), -1), bias)
        )
        tokens = builder.apply_layer_norm(hidden_states[-1], "post_layernorm")
        # Attention pooling with one learned query.
        weights, biases = (
            np.split(builder[f"head.attention.in_proj_{suffix}"], 3) for suffix in ("weight", "bias")
        )
        attention_inputs = map(
            _apply_affine_transform,
            [_create_constant(builder["head.probe"]), tokens, tokens],
            weights,
            biases,
        )
        pooled = builder.apply_linear(builder.apply_attention(*attention_inputs), "head.attention.out_proj")
        embedding = ops.add(
            pooled, builder.apply_mlp(builder.apply_layer_norm(pooled, "head.layernorm"), "head.mlp")
        )
        layer_outputs = [hidden_states[layer_index] for layer_index in layer_indices]
        return builder.build_graph(embedding, layer_outputs, frame)


def build_text_graph(
    model_directory: Path, token_count: int, layer_indices: tuple[int, ...]
) -> OpenvinoGraph:
    """Return the graph of the text tower in `model_directory`, for one caption of `token_count` tokens.

    Its outputs are the embedding and the mean token of each of `layer_indices`.
    """
    with _translate_build_errors(model_directory):
        builder = _TowerGraphBuilder(model_directory, "text")
        # Look up embeddings outside the graph: compilation would read the whole table, which is 0.8 GB in
        # SigLIP 2.
        embedding_table = builder["embeddings.token_embedding.weight"]
        token_embeddings = ops.parameter([1, token_count, embedding_table.shape[1]], np.float32)
        hidden_states = builder.apply_encoder(token_embeddings)
        last_token = builder.apply_layer_norm(
            ops.gather(hidden_states[-1], np.array([token_count - 1]), 1), "final_layer_norm"
        )
        graph = builder.build_graph(
            builder.apply_linear(last_token, "head"),
            [hidden_states[layer_index] for layer_index in layer_indices],
            token_embeddings,
        )
        return graph._replace(prepare_input=embedding_table.__getitem__)
