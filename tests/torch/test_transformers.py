"""Patched models against themselves unpatched, on small random configurations."""

import copy
import inspect
import math
import pickle

import pytest

from tests.helpers import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from fusedloss.transformers import patch  # noqa: E402
from tests.torch.tensors import arrays  # noqa: E402

CLASSES = 131
SMALL = {
    "vocab_size": CLASSES,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.5,  # so that the logits are large enough to feel a cap
}
LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": {},  # tied weights
    "gptj": {"rotary_dim": 8},  # a bias
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},  # a narrower head
    "bloom": {},
    "llama": LLAMA,
    "qwen3": {**LLAMA, "tie_word_embeddings": True},
    "phi": LLAMA,  # a bias
    "gemma2": {**LLAMA, "head_dim": 16, "final_logit_softcapping": 3.0},
    "cohere": {**LLAMA, "logit_scale": 0.3},
    "granite": {**LLAMA, "logits_scaling": 7.0},
    "mixtral": {**LLAMA, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba": {},
    "bert": {"is_decoder": True, "intermediate_size": 48},  # a head inside other modules
}


def make(family="llama", **changes):
    torch.manual_seed(0)
    options = {**SMALL, **FAMILIES.get(family, {}), **changes}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def batch(rows=4):
    tokens = torch.randint(3, CLASSES, (rows, 9), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(9) < torch.arange(rows)[:, None] * 2 + 3
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def step(model, batches, **options):
    """The losses and the accumulated gradients, with the same dropout each time."""
    torch.manual_seed(2)
    model.zero_grad()
    losses = [model(**inputs, **options).loss for inputs in batches]
    for loss in losses:
        loss.backward()
    grads = torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None])
    return arrays([*losses, grads])


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(family):
    model, whole = make(family).train(), batch()
    halves = [{name: x[part] for name, x in whole.items()} for part in (slice(1), slice(1, 4))]
    count = (whole["labels"][:, 1:] != -100).sum()

    def results():
        return *step(model, [whole]), *step(model, halves, num_items_in_batch=count)

    expected, names = results(), list(model.state_dict())
    assert patch(model) is model
    assert all(module.training for module in model.modules())
    assert list(model.state_dict()) == names
    assert model(**whole).logits is None
    assert_close(results(), expected, 2e-4)


def test_other_calls_are_as_before():
    model, inputs = make("gemma2").eval(), batch()
    tokens, labels = inputs["input_ids"], inputs["labels"]
    names = list(inspect.signature(model.forward).parameters)
    by_position = [inputs.get(name) for name in names[: names.index("labels") + 1]]

    def results():
        return (
            model(tokens).logits,
            model.generate(tokens[:1], max_new_tokens=3, do_sample=False),
            model(*by_position).loss,
            model(**inputs, return_dict=False)[0],
            model(tokens, labels=tokens, shift_labels=labels).loss,
            model(tokens, labels=labels.clamp(min=0), ignore_index=0).loss,
            model(**inputs, output_hidden_states=True).hidden_states[-1],
        )

    expected = arrays(results())
    patch(patch(model), "high")
    assert_close(arrays(results()), expected, 1e-5)
    assert list(inspect.signature(model.forward).parameters) == names
    assert model(*by_position).logits is None
    assert model(**inputs, return_dict=False)[1] is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate):
    model = patch(make("cohere").eval())
    before, twin = model(**batch()).loss, duplicate(model)
    torch.nn.init.zeros_(model.get_output_embeddings().weight)
    assert (twin(**batch()).loss, twin(**batch()).logits) == (before, None)


def test_bfloat16_checkpointing_and_compile():
    model = make().train()
    expected = step(model, [batch()])
    patch(model).gradient_checkpointing_enable()
    assert_close(step(model, [batch()], use_cache=False), expected, 2e-4)
    model.gradient_checkpointing_disable()
    assert_close(step(torch.compile(model, backend="aot_eager"), [batch()]), expected, 2e-4)
    assert_close(step(patch(model.bfloat16()), [batch()])[0], expected[0], 2e-2)


def test_a_head_that_changes_later_is_honoured():
    model, inputs = patch(make().eval()), batch()
    model.resize_token_embeddings(CLASSES + 9)
    assert_close(*(arrays([f(**inputs).loss]) for f in (model, model.forward.__wrapped__)), 1e-6)
    model.lm_head.register_forward_hook(lambda module, hidden, logits: 0 * logits)
    assert model(**inputs).loss.exp().item() == pytest.approx(CLASSES + 9)


def test_trainer_with_gradient_accumulation(tmp_path):
    rows = [
        dict(zip(batch(), row, strict=True), unused=1)
        for row in zip(*batch().values(), strict=True)
    ]
    options = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        save_strategy="no",
        use_cpu=True,
    )
    results = []
    for model in (make(), patch(make())):
        trainer = transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)
        results.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert_close(*results, 1e-5)


def test_a_copy_runs_itself_after_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(patch(make()))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.nn.init.zeros_(twin.lm_head.weight)
        assert twin(**batch()).loss.item() == pytest.approx(math.log(CLASSES))
    assert model(**batch()).logits is None


@pytest.mark.parametrize(
    ("family", "setting", "value"),
    [("granite", "logits_scaling", 1.0), ("gemma2", "final_logit_softcapping", None)],
)
def test_a_scale_or_cap_that_changes_later_is_honoured(family, setting, value):
    models = make(family).eval(), patch(make(family)).eval()
    for model in models:
        setattr(model.config, setting, value)
    assert_close(*(arrays([model(**batch()).loss]) for model in models), 1e-6)


def test_a_term_that_reads_the_logits_only_in_training_is_kept():
    class Penalised(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            if self.training:
                output.loss = output.loss + 1e-3 * output.logits.square().sum()
            return output

    model = Penalised(make().config).train()
    expected = model(**batch()).loss
    assert_close(arrays([patch(model)(**batch()).loss]), arrays([expected]), 1e-6)


def test_export_and_a_whole_graph():
    model, inputs = patch(make()).eval(), {**batch(), "use_cache": False}
    expected = arrays([model(**inputs).loss])
    whole = torch.compile(model, backend="eager", fullgraph=True)
    for traced in (whole, torch.export.export(model, (), inputs).module()):
        assert_close(arrays([traced(**inputs).loss]), expected, 1e-6)


def with_another_loss():
    model = make()
    model.loss_function = lambda logits, **others: logits.mean()
    return model


def with_a_deeper_head():
    model = make()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    return model


def with_z_loss():
    return make("bamba", **LLAMA, z_loss_coefficient=0.1, mamba_n_heads=4, attn_layer_indices=[0])


def with_masked_classes():
    class Masking(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **others):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            logits[..., 100:] -= 1e-2
            loss = self.loss_function(logits, labels, CLASSES)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    return Masking(make().config)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (with_another_loss, "loss_function"),
        (with_a_deeper_head, "Sequential"),
        (with_z_loss, "reads the logits outside"),
        (with_masked_classes, "more to its logits"),
        (lambda: make("bart", decoder_layers=1, decoder_attention_heads=2), "one call of"),
        (lambda: make().model, "no head"),
        (lambda: make().to("meta"), "on meta"),
        (lambda: transformers.BertForMaskedLM(make("bert").config), "loss_function"),
    ],
)
def test_a_refused_model_is_left_as_it_was(build, reason):
    model = build().train()
    before = {name: dict(vars(module)) for name, module in model.named_modules()}
    with pytest.raises(ValueError, match=f"cannot patch.*{reason}"):
        patch(model)
    for name, module in model.named_modules():
        assert vars(module).keys() == before[name].keys()
        assert module.training


def test_bad_arguments():
    with pytest.raises(TypeError, match="from transformers"):
        patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="precision"):
        patch(make(), "low")
