"""Scores a text file with a language model, without ever holding its logits.

Needs torch, transformers and tqdm. It then repeats the work with the model's own loss.
"""

import argparse
import math
import resource
import sys
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusedloss.transformers import patch

IGNORED = -100


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", type=int, default=4, help="windows of text at a time")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    if len(tokens) < 2:
        parser.error(f"{options.text} needs at least two tokens")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    windows = [
        w for w in tokens.split(min(model.config.max_position_embeddings, 1024)) if len(w) > 1
    ]
    batches = torch.nn.utils.rnn.pad_sequence(windows, True, IGNORED).split(options.batch)

    def measure(name: str) -> float:
        start, total, count = time.perf_counter(), 0.0, 0
        for batch in tqdm(batches, name):
            scored = (batch[:, 1:] != IGNORED).sum().item()
            total += scored * model(batch.clamp(min=0), labels=batch, use_cache=False).loss.item()
            count += scored
        loss, seconds = total / count, time.perf_counter() - start
        print(
            f"{name}: loss {loss:.6f}, perplexity {math.exp(loss):.3f}, {seconds:.1f} "
            f"s, peak memory {peak_megabytes():,.0f} MB"
        )
        return loss

    # A process's peak only rises, so the smaller goes first.
    print(f"{len(tokens):,} tokens")
    patch(model, "high")
    fused = measure("patched")
    del model.forward
    difference = abs(fused - measure("unpatched"))
    print(f"the losses differ by {difference:.1e}")
    sys.exit(difference > 1e-4)


if __name__ == "__main__":
    main()
