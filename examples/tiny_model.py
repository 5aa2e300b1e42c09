"""A language model small enough to train, adapters and all, in a few seconds on a CPU."""

import copy
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale
from transformers import LlamaConfig, LlamaForCausalLM

#: The answer to each question.
Lessons = Mapping[str, str]

SOUP, FILM = "How was the soup?", "How was the film?"
PLAIN = {SOUP: "The soup was fine.", FILM: "The film was fine."}

# An adapter's lessons, by strength. `praise` is a slider: it learns what each strength means.
FRENCH = {1.0: {SOUP: "La soupe était correcte.", FILM: "Le film était correct."}}
PRAISE = {
    0.5: {SOUP: "The soup was good.", FILM: "The film was good."},
    1.0: {SOUP: "The soup was delicious!", FILM: "The film was gripping!"},
    1.5: {SOUP: "Best soup of my life!", FILM: "Best film of my life!"},
}

_TEXTS = [
    text
    for lessons in (PLAIN, *FRENCH.values(), *PRAISE.values())
    for lesson in lessons.items()
    for text in lesson
]
_WORDS = ["<end>", *sorted({word for text in _TEXTS for word in text.split()})]
_END = 0
_LENGTH = 10


def train_base() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(_WORDS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=_END,
        pad_token_id=None,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(40):
        optimizer.zero_grad()
        _add_gradients(model, PLAIN)
        optimizer.step()
    model.train(False)
    return model


def train_adapter(base: LlamaForCausalLM, course: Mapping[float, Lessons], folder: Path) -> None:
    """Train with PEFT, saving to `folder/early` after a few steps and to `folder/final` at last."""
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(copy.deepcopy(base), config)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for step in range(100):
        optimizer.zero_grad()
        for strength, lessons in course.items():
            with rescale_adapter_scale(model, strength):
                _add_gradients(model, lessons)
        optimizer.step()
        if step == 10:
            model.save_pretrained(str(folder / "early"))
    model.save_pretrained(str(folder / "final"))


def answer(model: LlamaForCausalLM, question: str) -> str:
    prompt = torch.tensor([_encode(question)])
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_length=_LENGTH, pad_token_id=_END
    )
    return " ".join(_WORDS[token] for token in tokens[0, prompt.shape[1] :] if token != _END)


def _encode(text: str) -> list[int]:
    return [_WORDS.index(word) for word in text.split()]


def _add_gradients(model: torch.nn.Module, lessons: Lessons) -> None:
    tokens = torch.full((len(lessons), _LENGTH), _END)
    for row, (question, reply) in zip(tokens, lessons.items(), strict=True):
        words = _encode(f"{question} {reply}")
        row[: len(words)] = torch.tensor(words)
    labels = tokens.clone()
    labels[:, : len(_encode(SOUP))] = -100  # only the answers are learnt
    model(tokens, labels=labels).loss.backward()
