"""Compares a language model with a smaller one on a text file, without the logits of either.

Needs torch, transformers and tqdm. The models must share a vocabulary, and neither may scale or cap
its logits.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedloss as fl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--other", default="distilbert/distilgpt2")
options = parser.parse_args()

text, names = options.text.read_text(encoding="utf-8-sig"), (options.model, options.other)
tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
if len(tokens) < 2:
    parser.error(f"{options.text} needs at least two tokens")
models = [AutoModelForCausalLM.from_pretrained(name).requires_grad_(False) for name in names]
heads = [model.get_output_embeddings() for model in models]

meters = [fl.Meter(fl.LinearCrossEntropy(precision="high")) for _ in models]
divergence, comparisons = fl.Linear(fl.KLDivergence()), []
for window, labels in tqdm([*zip(tokens[:-1].split(512), tokens[1:].split(512), strict=True)]):
    layers = [
        (
            model.base_model(window[None], use_cache=False).last_hidden_state[0],
            head.weight,
            head.bias,
        )
        for model, head in zip(models, heads, strict=True)
    ]
    for meter, layer in zip(meters, layers, strict=True):
        meter.update(layer, labels)
    comparisons.append(divergence.statistics(layers[1], layers[0]))

found = {name: np.concatenate([x[name] for x in comparisons]) for name in comparisons[0]}
for name, meter in zip(names, meters, strict=True):
    print(f"{name}: perplexity {np.exp(meter.mean):.2f}")
print(f"KL divergence: {found['divergence'].mean():.4g} nats a token")
print(f"the top tokens agree on {np.mean(found['mode'] == found['target_mode']):.1%}")
