"""Scoring, comparing and training language models, on real hidden states and weights.

Random ones would flatter the screening in integers, or hide it. The models are downloaded.
"""

import copy
from argparse import Namespace
from collections.abc import Iterator
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import fusedloss as fl
from bench import kernels, peers
from bench.contest import OURS, Case, Contender, Contest
from bench.large import with_memory

MODELS = {
    "distilgpt2": "distilbert/distilgpt2",
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M",
    "pythia-160m": "EleutherAI/pythia-160m",
}
TEACHER = "openai-community/gpt2"
WINDOW = 512


@cache
def model_named(name: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@cache
def tokens_for(name: str) -> Any:
    """Four windows of Python's own help text."""
    from transformers import AutoTokenizer

    text = " ".join(" ".join(topics.values()).split()[:4000])
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    return tokens[0, : 4 * (WINDOW + 1)].view(4, -1)


@cache
def layer_of(name: str) -> tuple[Any, Any, Any]:
    """Tensors of the last hidden states, the head's weight and the next tokens."""
    import torch

    model, tokens = model_named(name), tokens_for(name)
    with torch.no_grad():
        hidden = model.base_model(tokens[:, :-1]).last_hidden_state.flatten(0, 1)
    return hidden, model.get_output_embeddings().weight.detach().clone(), tokens[:, 1:].flatten()


def by_torch(hidden: Any, weight: Any, labels: Any, grad: bool, chunk: int) -> Contender:
    """Each token's loss, and the gradients of their sum, which are added up in place."""
    import torch
    import torch.nn.functional as F

    dtype = torch.float32 if peers.must_widen(len(hidden), grad) else weight.dtype

    def run() -> Any:
        losses, by_hidden, by_weight, matrix = [], [], None, weight.to(dtype)
        for rows, y in zip(hidden.to(dtype).split(chunk), labels.split(chunk), strict=True):
            logits = (rows @ matrix.T).float().requires_grad_(grad)
            losses.append(F.cross_entropy(logits, y, reduction="none"))
            if grad:
                slopes = torch.autograd.grad(losses[-1].sum(), logits)[0].to(dtype)
                by_hidden.append(slopes @ matrix)
                by_weight = (
                    slopes.T @ rows if by_weight is None else by_weight.addmm_(slopes.T, rows)
                )
        return (torch.cat(losses), (torch.cat(by_hidden), by_weight)) if grad else torch.cat(losses)

    return run


def head(name: str, rows: int, precision: str | None, grad: bool, narrow: bool = False) -> Contest:
    import torch

    hidden, weight, labels = layer_of(name)
    layer = tuple(x.bfloat16() if narrow else x for x in (hidden[:rows], weight))
    labels = labels[:rows]

    def fused(level: str | None, arrays: Any = layer) -> Contender:
        loss = fl.LinearCrossEntropy(precision=level)
        return partial(loss.value_and_grad if grad else loss, arrays, labels, reduction="none")

    entries = {
        OURS: partial(fused, precision),
        "torch": partial(by_torch, *layer, labels, grad, rows),
    }
    for chunk in (128, 256) if rows > 256 else ():
        entries[f"torch in chunks of {chunk}"] = partial(by_torch, *layer, labels, grad, chunk)
    yardsticks = {} if precision == "highest" else {'"highest"': partial(fused, "highest")}

    def error_of(contender: Contender, exact: Any) -> str:
        """The root mean square in a token's loss, or each gradient's relative error in norm."""
        if not grad:
            return f"{(torch.as_tensor(contender()) - exact).square().mean().sqrt():.1e}"
        pairs = zip(
            map(torch.as_tensor, contender()[1]), map(torch.as_tensor, exact[1]), strict=True
        )
        return " and ".join(f"{(a - b).norm() / b.norm():.1e}" for a, b in pairs)

    # In bfloat16, torch's own error in a token's loss is what the tolerance must allow.
    contest = Contest(entries, yardsticks, 0.5 if narrow else 2e-3, compiles=False)
    memory = with_memory(contest, "chunks of 256").notes

    def notes() -> dict[str, Any]:
        exact = fused(None, tuple(x.double() for x in layer))()
        compared = {OURS: entries[OURS], **yardsticks, "torch": entries["torch"]}
        errors = {f"{name} error": error_of(make(), exact) for name, make in compared.items()}
        return errors | memory()

    contest.notes = notes if rows > 64 else dict
    return contest


def small_layer(rows: int, depth: int, classes: int, grad: bool) -> Contest:
    import torch

    hidden, weight = (torch.randn(n, depth) / depth**0.25 for n in (rows, classes))
    labels, loss = torch.randint(classes, (rows,)), fl.LinearCrossEntropy()
    x = [part.clone().requires_grad_(grad) for part in (hidden, weight)]

    def plain() -> Any:
        value = torch.nn.functional.cross_entropy(x[0] @ x[1].T, labels)
        return (value, torch.autograd.grad(value, x)) if grad else value

    fused = partial(
        loss.value_and_grad if grad else loss, (hidden.numpy(), weight.numpy()), labels.numpy()
    )
    return Contest({OURS: lambda: fused, "torch": lambda: plain})


def statistics(name: str, precision: str) -> Contest:
    import torch

    hidden, weight, labels = layer_of(name)
    data, loss = (
        ((hidden[:1024], weight), labels[:1024]),
        fl.LinearCrossEntropy(precision=precision),
    )

    def in_chunks() -> Any:
        found = []
        for rows, y in zip(hidden[:1024].split(128), labels[:1024].split(128), strict=True):
            logits = rows @ weight.T
            log_p = logits.log_softmax(-1)
            own, (top, mode) = log_p.gather(1, y[:, None]), log_p.max(-1)
            entropy, total = -(log_p.exp() * log_p).sum(-1), logits[:, 0] - log_p[:, 0]
            found.append((own[:, 0], entropy, total, top, mode, (log_p > own).sum(-1)))
        return [torch.cat(parts) for parts in zip(*found, strict=True)][:4]

    def fused() -> Any:
        return [x for x in loss.statistics(*data).values() if x.dtype.kind == "f"]

    entries = {OURS: lambda: fused, "torch in chunks of 128": lambda: in_chunks}
    return Contest(entries, {"the value alone": lambda: partial(loss, *data)}, 1e-2, least_calls=3)


def divergence(rows: int, classes: int) -> peers.Problem:
    teacher, noise = np.random.default_rng(0).standard_normal((2, rows, classes), np.float32)
    return peers.Problem(fl.KLDivergence(), (3 * teacher + noise,), 3 * teacher)


def whole_job(name: str, trains: bool) -> Contest:
    """The perplexity of 2,048 tokens, or one step of AdamW on 1,024."""
    import torch

    from fusedloss.transformers import patch

    tokens = tokens_for(name)[: 2 if trains else 4, :-1]

    def job(precision: str | None) -> Contender:
        model = copy.deepcopy(model_named(name))
        model = patch(model, precision) if precision else model
        optimiser = torch.optim.AdamW(model.parameters(), 0, fused=True)

        def run() -> Any:
            with torch.set_grad_enabled(trains):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            return _step(optimiser, loss) if trains else loss

        run()  # the optimiser's state is no part of a step's memory
        return run

    entries = {OURS: partial(job, "high"), "unpatched": partial(job, None)}
    return with_memory(Contest(entries, {'"highest"': partial(job, "highest")}, least_calls=3))


def _step(optimiser: Any, loss: Any) -> Any:
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def distillation(heads_alone: bool) -> Contest:
    """GPT-2 teaches distilgpt2, on 1,024 tokens."""
    import torch
    import torch.nn.functional as F

    from fusedloss.torch import Loss

    teacher, tokens = model_named(TEACHER), tokens_for(TEACHER)[:2, :-1]

    def by_kl_div(student_layer: Any, teacher_layer: Any) -> Any:
        log_s, log_p = (F.linear(*x).log_softmax(-1) for x in (student_layer, teacher_layer))
        return F.kl_div(log_s, log_p, reduction="batchmean", log_target=True)

    def layer(model: Any) -> Any:
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state
        return hidden.flatten(0, 1), model.lm_head.weight

    @torch.no_grad()
    def frozen(model: Any) -> Any:
        return tuple(x.detach() for x in layer(model))

    def job(criterion: Any) -> Contender:
        student = copy.deepcopy(model_named(MODELS["distilgpt2"]))
        if heads_alone:
            own, target = tuple(x.requires_grad_() for x in frozen(student)), frozen(teacher)
            return lambda: (value := criterion(own, target), torch.autograd.grad(value, own))
        optimiser = torch.optim.AdamW(student.parameters(), 0, fused=True)

        def run() -> Any:
            return _step(optimiser, criterion(layer(student), frozen(teacher)))

        run()
        return run

    entries = {
        OURS: partial(job, Loss(fl.Linear(fl.KLDivergence()))),
        "kl_div": partial(job, by_kl_div),
    }
    return with_memory(Contest(entries, least_calls=3))


def cases(options: Namespace) -> Iterator[Case]:
    kinds = {False: "value", True: "with gradient"}
    for short, name in MODELS.items():
        for precision, grad in [
            *((level, False) for level in ("highest", "high", "medium")),
            *((level, True) for level in ("highest", "high")),
        ]:
            label = f'{short}, "{precision}", {kinds[grad]}'
            yield Case("heads, 1,024 tokens", label, partial(head, name, 1024, precision, grad))
        for grad, kind in kinds.items():
            contest = partial(head, name, 1024, None, grad, narrow=True)
            yield Case("bfloat16 heads, 1,024 tokens", f"{short}, {kind}", contest)
    name = MODELS["SmolLM2-135M"]
    for grad, kind in kinds.items():
        for rows in (1, 4, 16, 64):
            for narrow in (False, True):
                label = f"SmolLM2-135M, {rows} row(s){', bfloat16' * narrow}, {kind}"
                yield Case("few rows", label, partial(head, name, rows, None, grad, narrow))
        for shape in [
            (8, 32, 10),
            (64, 128, 100),
            (256, 64, 1000),
            (32, 512, 4000),
            (4096, 256, 50),
        ]:
            label = f"{' x '.join(f'{n:,}' for n in shape)}, {kind}"
            yield Case("small layers", label, partial(small_layer, *shape, grad))
    for precision in ("highest", "high", "medium"):
        label = f'SmolLM2-135M, "{precision}"'
        yield Case("all statistics", label, partial(statistics, name, precision))
    for shape in [(32, 10), (100_000, 10), (256, 1000), (4096, 1000), (256, 50_257), (16, 151_936)]:
        contest = partial(kernels.contest, partial(divergence, *shape), True, False, None)
        yield Case("divergence of logits", f"{shape[0]:,} x {shape[1]:,}, with gradient", contest)
    for short in ("distilgpt2", "SmolLM2-135M"):
        for trains, job in enumerate(["perplexity of 2,048 tokens", "a step on 1,024 tokens"]):
            yield Case(
                "whole jobs", f"{short}, {job}", partial(whole_job, MODELS[short], bool(trains))
            )
    for alone, job in enumerate(["a step", "the heads alone"]):
        yield Case(
            "whole jobs", f"GPT-2 into distilgpt2, {job}", partial(distillation, bool(alone))
        )
