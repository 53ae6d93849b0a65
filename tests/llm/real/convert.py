"""Download SmolLM2-135M-Instruct and write it as the GGUF file that llama.cpp serves: convert.py OUT."""

import json
import sys
from pathlib import Path

import gguf
import numpy
from huggingface_hub import snapshot_download
from safetensors import deserialize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def convert(out):
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    ids, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in deserialize((folder / "model.safetensors").read_bytes()):
        # numpy has no bfloat16, which is the upper half of a float32.
        bits = numpy.frombuffer(stored["data"], numpy.uint16).astype(numpy.uint32) << 16
        weights = bits.view(numpy.float32).reshape(stored["shape"])
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring pairs of a head, where transformers rotates its halves.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        small = weights.astype(numpy.float16) if weights.ndim == 2 else weights
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), small)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    partial = Path(sys.argv[1] + ".partial")
    convert(partial)
    partial.rename(sys.argv[1])
