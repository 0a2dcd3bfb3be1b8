"""Embeds sentences with Ray Data. The engine travels to each worker as its file."""

from typing import Any

import numpy as np
import ray
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import castiron

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder:
    def __init__(self, engine: castiron.Engine, tokenizer: Tokenizer) -> None:
        self.engine, self.tokenizer = engine, tokenizer

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        encoded = self.tokenizer.encode_batch(list(batch["text"]))
        ids, mask = (
            np.array([getattr(row, field) for row in encoded]) for field in ("ids", "attention_mask")
        )
        hidden = self.engine(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        total = (hidden * mask[..., None].astype(np.float32)).sum(axis=1)
        return batch | {"embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}


def pretrained() -> tuple[castiron.Engine, Tokenizer]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest in each batch, since one engine serves every length
    return castiron.compile(hf_hub_download(MODEL, "onnx/model.onnx")), tokenizer


def embed(dataset: ray.data.Dataset, *parts: Any, embedder: type = Embedder) -> ray.data.Dataset:
    """Ray restarts a worker that dies, and gives its batches to another."""
    return dataset.map_batches(
        embedder,
        fn_constructor_args=parts,
        batch_size=16,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_gpus=0.5 if ray.cluster_resources().get("GPU") else 0,
    )


def main() -> None:
    ray.init(ignore_reinit_error=True)
    texts = [f"The pan has been seasoned {count} times." for count in range(200)]
    for row in embed(ray.data.from_items([{"text": text} for text in texts]), *pretrained()).take(3):
        print(row["text"], row["embedding"][:4])


if __name__ == "__main__":
    main()
