"""Scores a text file with a language model, from its hidden states and without its logits.

Needs torch, transformers and tqdm. It then repeats the work with the model's own loss.
"""

import argparse
import math
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedloss as fl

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
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    windows = [
        w for w in tokens.split(min(model.config.max_position_embeddings, 1024)) if len(w) > 1
    ]
    batches = torch.nn.utils.rnn.pad_sequence(windows, True, IGNORED).split(options.batch)

    def fused() -> float:
        meter, weight = (
            fl.Meter(fl.LinearCrossEntropy()),
            model.get_output_embeddings().weight.detach(),
        )
        for batch in tqdm(batches, "fusedloss"):
            hidden = model.base_model(batch.clamp(min=0), use_cache=False).last_hidden_state
            # Shift the labels, not the hidden states: position t predicts token t + 1.
            labels = torch.nn.functional.pad(batch[:, 1:], (0, 1), value=IGNORED)
            meter.update((hidden.numpy(), weight.numpy()), labels.numpy())
        return meter.mean

    def own() -> float:
        total = count = 0
        for batch in tqdm(batches, "transformers"):
            scored = (batch[:, 1:] != IGNORED).sum().item()
            total += scored * model(batch.clamp(min=0), labels=batch, use_cache=False).loss.item()
            count += scored
        return total / count

    def measure(name: str, score: Callable[[], float]) -> float:
        start, loss = time.perf_counter(), score()
        seconds = time.perf_counter() - start
        print(
            f"{name}: loss {loss:.6f}, perplexity {math.exp(loss):.3f}, {seconds:.1f} "
            f"s, peak memory {peak_megabytes():,.0f} MB"
        )
        return loss

    # A process's peak only rises, so the smaller goes first.
    print(f"{len(tokens):,} tokens")
    difference = abs(measure("fusedloss", fused) - measure("transformers", own))
    print(f"the losses differ by {difference:.1e}")
    sys.exit(difference > 1e-4)


if __name__ == "__main__":
    main()
