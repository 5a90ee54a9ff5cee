"""A LiteRT-LM bundle of a tiny transformer with random weights, and functions that run it in an engine."""

import json
import string

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from neonlite.converter.litertlm_file import MAIN_MODEL_NAME, build_bundle
from neonlite.graph.tensor import F32, I32

from support.net import generate_values
from support.transformer import Transformer

litert_lm = pytest.importorskip("litert_lm")
metadata_proto = pytest.importorskip("litert_lm_builder.runtime.proto.llm_metadata_pb2")

VOCABULARY = string.ascii_letters + " .,?"
WIDTH, HEAD_DEPTH, PREFILL_LENGTH = 32, 8, 8
RESIZABLE_LENGTH = 1031
"""LiteRT-LM replaces a cache length that is a prime number with the engine's `max_num_tokens`."""
PROMPT = "Is this longer than one prefill?"


def build_decoder(cache_length, has_embedder, seed):
    """Return a one-layer decoder with the signatures that LiteRT-LM expects, and the model of its token embeddings."""
    net, embedder = Transformer(), Transformer()
    table = generate_values((len(VOCABULARY), WIDTH), F32, np.random.default_rng(seed))
    for signature, rows in ((f"prefill_{PREFILL_LENGTH}", PREFILL_LENGTH), ("decode", 1)):
        if rows == 1:
            net.start_subgraph()
        random = np.random.default_rng(seed + 1)

        def add_projection(x, output_count, random=random):
            return net.add_linear(x, net.add_constant(generate_values((output_count, WIDTH), F32, random) / 10))

        inputs = {"input_pos": net.add_input((rows,), I32), "mask": net.add_input((1, 1, rows, cache_length), F32)}
        if has_embedder:
            x = inputs["embeddings"] = net.add_input((1, rows, WIDTH), F32)
        else:
            inputs["tokens"] = net.add_input((1, rows), I32)
            x = net.add_op("GATHER", [net.add_constant(table), inputs["tokens"]], "Gather")
        normalized = net.add_rms_norm(x, WIDTH)
        start = net.add_op("SLICE", [inputs["input_pos"], net.add_ints([0]), net.add_ints([1])])
        origin = net.add_op("CONCATENATION", [net.add_ints([0]), start, net.add_ints([0, 0])], "Concatenation")
        outputs = {}
        for name in ("kv_cache_k_0", "kv_cache_v_0"):
            inputs[name] = net.add_input((1, cache_length, 2, HEAD_DEPTH), F32)
            update = net.add_reshape(add_projection(normalized, 2 * HEAD_DEPTH), 1, rows, 2, HEAD_DEPTH)
            outputs[name] = net.add_op("DYNAMIC_UPDATE_SLICE", [inputs[name], update, origin])
            net.subgraph.tensors[outputs[name]].shape = [1, cache_length, 2, HEAD_DEPTH]
        if rows == 1:
            queries = net.add_reshape(add_projection(normalized, WIDTH), 1, rows, 4, HEAD_DEPTH)
            sizes = (rows, cache_length, 2, 2, HEAD_DEPTH)
            y = net.add_grouped_attention(queries, *outputs.values(), inputs["mask"], sizes)
            outputs["logits"] = add_projection(net.add_sum(x, net.add_reshape(y, 1, rows, WIDTH)), len(VOCABULARY))
            net.subgraph.tensors[outputs["logits"]].shape = [1, rows, len(VOCABULARY)]
        net.add_signature(signature, inputs, outputs)
    tokens = embedder.add_input((1, 1), I32)
    embeddings = embedder.add_op("GATHER", [embedder.add_constant(table), tokens], "Gather")
    embedder.subgraph.tensors[embeddings].shape = [1, 1, WIDTH]
    return net, embedder.add_signature("embedder", {"token_ids": tokens}, {"embeddings": embeddings})


def externalize_weights(net):
    """Move the matrices of `net` to external buffers, and return their bytes."""
    model, weights = net._model, b""
    model.externalBufferGroups = [schema.ExternalBufferGroupT(""), schema.ExternalBufferGroupT("tflite_weights")]
    model.externalBuffers = []
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.buffer and len(tensor.shape) == 2:
            data, model.buffers[tensor.buffer].data = model.buffers[tensor.buffer].data.tobytes(), None
            tensor.buffer, tensor.externalBuffer = 0, 2**31 + len(model.externalBuffers)
            buffer = schema.ExternalBufferT(tensor.externalBuffer, 1, len(weights), len(data), "unpacked")
            model.externalBuffers.append(buffer)
            weights += data
    return weights


def write_bundle(path, cache_length=600, has_embedder=False, has_external_weights=False, seed=0):
    """Write a bundle to `path`, and return that as a string. Its tokens are single characters, and "?" stops it."""
    metadata = metadata_proto.LlmMetadata(max_num_tokens=cache_length)
    metadata.stop_tokens.add().token_ids.ids.append(VOCABULARY.index("?"))
    metadata.llm_model_type.generic_model.SetInParent()
    metadata.jinja_prompt_template = (
        "{% for message in messages %}{{ message.role }} {{ message.content }}.{% endfor %}"
    )
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(VOCABULARY)}, "merges": []},
    }
    decoder, embedder = build_decoder(cache_length, has_embedder, seed)
    weights = {MAIN_MODEL_NAME: externalize_weights(decoder)} if has_external_weights else {}
    models = {MAIN_MODEL_NAME: decoder.to_bytes()}
    if has_embedder:
        models["embedder"] = embedder.to_bytes()
    path.write_bytes(build_bundle(metadata.SerializeToString(), json.dumps(tokenizer), models, weights))
    return str(path)


def create_engine(path, thread_count=1, **settings):
    return litert_lm.Engine(path, litert_lm.Backend.CPU(thread_count=thread_count), **settings)


def create_greedy_session(engine, max_output_tokens=12):
    sampler = litert_lm.SamplerConfig(top_k=1)
    return engine.create_session(
        apply_prompt_template=False, sampler_config=sampler, max_output_tokens=max_output_tokens
    )


def generate_text(engine):
    with create_greedy_session(engine) as session:
        session.run_prefill([PROMPT])
        return session.run_decode().texts[0]


def compute_score(engine):
    """Return the log probability of a fixed continuation of `PROMPT`."""
    with create_greedy_session(engine) as session:
        session.run_prefill([PROMPT])
        return session.run_text_scoring(["Yes, it is."]).scores[0]
