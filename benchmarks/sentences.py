"""Embed WordNet's definitions with all-MiniLM-L6-v2: python -m benchmarks.sentences FILE.npy

It needs Debian's wordnet-base, and huggingface-hub, onnxruntime and tokenizers 1. WordNet is by
Princeton University.
"""

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

MODEL, WORDNET, BATCH = "Xenova/all-MiniLM-L6-v2", Path("/usr/share/wordnet"), 64


def definitions() -> list[str]:
    lines = (line for file in sorted(WORDNET.glob("data.*")) for line in file.open())
    return [line.partition("| ")[2].partition(";")[0].strip() for line in lines if "| " in line]


def embed(sentences: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = Padding()
    encode = tokenizer.compile().encode_batch
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    by_length, sums = np.argsort([len(sentence) for sentence in sentences]), []
    for start in range(0, len(sentences), BATCH):
        batch = encode([sentences[i] for i in by_length[start : start + BATCH]])
        ids, mask = np.array([(tokens.ids, tokens.attention_mask) for tokens in batch]).swapaxes(
            0, 1
        )
        given = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums.append((model.run(None, given)[0] * mask[..., None]).sum(axis=1))
    rows = np.concatenate(sums)[np.argsort(by_length)]
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, help="a seeded sample of this many, not all")
    options = parser.parse_args()
    sentences = np.random.default_rng(0).permutation(definitions())[: options.rows]
    np.save(options.file, embed(sentences.tolist()))


if __name__ == "__main__":
    main()
