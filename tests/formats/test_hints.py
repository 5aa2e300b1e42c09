"""Base model, licence and trigger words."""

import pytest

from lorafleet.formats.hints import Hints, gather_hints


def from_card(front_matter):
    return gather_hints({}, {}, [f"---\n{front_matter}\n---\n# Title".encode()])


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("license: apache-2.0", "apache-2.0"),
        ("license: other\nlicense_name: flux-1-dev-non-commercial", "flux-1-dev-non-commercial"),
        ("license: other", "other"),
        ("license:\n- mit\n- gemma", "mit AND gemma"),
        ("license: null", ""),
        ("license: {a: b}", ""),
        ("license: [unclosed", ""),
        ("license: " + "[" * 2000, ""),
        ("tags: [lora]", ""),
        ("widget: a: b: [\nlicense: 'mit' # SPDX\ntags:\n- lora", "mit"),
    ],
    ids=lambda value: value[:30],
)
def test_licence_is_the_cards_own_text_or_unknown(front_matter, expected):
    assert from_card(front_matter).license == expected


def test_card_saved_on_windows_is_read():
    card = (
        "---\r\nbase_model:\r\n- org/base\r\nlicense: mit\r\ninstance_prompt: in TOK style\r\n---"
    )
    hints = gather_hints({}, {}, [card.encode("utf-8-sig")])
    assert hints == Hints("org/base", "mit", ("in TOK style",))


def test_header_metadata_stands_in_for_a_card():
    metadata = {
        "ss_sd_model_name": "mine.safetensors",
        "ss_base_model_version": "sdxl_base_v1-0",
        "modelspec.license": "CreativeML Open RAIL++-M",
        "modelspec.trigger_phrase": "ohwx",
    }
    hints = gather_hints({}, metadata, [])
    assert hints == Hints("sdxl_base_v1-0", "CreativeML Open RAIL++-M", ("ohwx",))


@pytest.mark.parametrize(
    "base",
    [
        "/data/Qwen/Qwen3", "../llama", "./llama", "~/llama", "s3://bucket/llama", r"C:\llama",
        "a/b/c", "models/llama", "run/checkpoint-500", "llama/", "https://host/a?Signature=x",
    ],
)  # fmt: skip
def test_base_model_is_never_a_location(base):
    config = {"base_model_name_or_path": base}
    assert gather_hints(config, {}, []).base_model == ""
    assert gather_hints(config, {}, [b"---\nbase_model: org/base\n---"]).base_model == "org/base"


def test_text_that_a_database_or_terminal_would_choke_on_is_dropped():
    metadata = {"modelspec.license": "a\0b", "modelspec.trigger_phrase": "\x1b[2J\ud800"}
    assert gather_hints({}, metadata, []) == Hints("", "", ())
