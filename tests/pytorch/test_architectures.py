"""Published architectures, built from small random configurations, on an error-free device."""

import pytest
import torch
from torch import nn

import hwnoise as hw
from hwnoise.pytorch import convert_to_analog, get_weight_coverage

timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")


class SequenceClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 8), nn.Linear(32, 3)
        self.lstm = nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


def build_vit():
    return timm.models.VisionTransformer(32, 8, num_classes=10, embed_dim=24, depth=2, num_heads=3)


def build_distilbert():
    config = transformers.DistilBertConfig(vocab_size=50, dim=24, n_layers=2, n_heads=2, hidden_dim=48)
    return transformers.DistilBertForSequenceClassification(config)


def build_gpt2():
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=24, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def build_mobilenet():
    model = timm.create_model("mobilenetv3_small_050", num_classes=10)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.randn(8, 3, 32, 32))  # without statistics, the activations vanish in evaluation mode
    return model


MODELS = {
    "vit": (build_vit, ["pos_embed"]),
    "distilbert": (
        build_distilbert,
        [f"distilbert.embeddings.{name}_embeddings.weight" for name in ("word", "position")],
    ),
    "gpt2": (build_gpt2, ["transformer.wte.weight", "transformer.wpe.weight"]),
    "mobilenet": (build_mobilenet, []),
    "lstm": (SequenceClassifier, ["embedding.weight"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_error_free_model_equals_the_original(name, convert_without_errors, caplog):
    build_model, embeddings = MODELS[name]
    model = build_model().eval()
    inputs = torch.randn(2, 3, 32, 32) if name in ("vit", "mobilenet") else torch.randint(1, 50, (2, 9))
    caplog.clear()
    analog = convert_without_errors(model)
    with torch.no_grad():
        expected, actual = (getattr(out, "logits", out) for out in (model(inputs), analog(inputs)))
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()
    exact = get_weight_coverage(analog).exact
    assert [(matrix.name, matrix.reason) for matrix in exact] == [(item, "embedding") for item in embeddings]
    assert not [record for record in caplog.records if record.name == "hwnoise"]


def test_language_model_generates_text(convert_without_errors):
    model, prompt = build_gpt2().eval(), torch.tensor([[3, 4, 5]])
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 4, "pad_token_id": 0}
    assert convert_without_errors(model).generate(prompt, **options).equal(model.generate(prompt, **options))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing_repeats_the_errors_of_the_step(use_reentrant):
    model, tokens, gradients = build_gpt2(), torch.randint(1, 50, (2, 9)), []
    for is_checkpointed in (False, True):
        analog = convert_to_analog(model, hw.open_device("pcm"), seed=1, output_noise=0.1).train()
        if is_checkpointed:
            analog.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        torch.manual_seed(1)
        analog(tokens, use_cache=False).logits.square().sum().backward()
        gradients.append([parameter.grad for parameter in analog.parameters()])
    torch.testing.assert_close(*gradients)
