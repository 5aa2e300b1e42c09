"""The callback, in a real Trainer."""

from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from lorafleet import errors
from lorafleet.trainer import PublishCallback
from tests.support.processes import free_port

WEIGHTS = "adapter_model.safetensors"
TOKENS = torch.arange(64).reshape(8, 8)
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


@pytest.fixture
def trainer(adapted, tmp_path):
    def make(callback, **settings):
        defaults = {"max_steps": 5, "learning_rate": 0.01, "per_device_train_batch_size": 2}
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
        arguments = TrainingArguments(str(tmp_path / "out"), **defaults | quiet | settings)
        model = adapted(task_type="CAUSAL_LM")
        return Trainer(model, arguments, None, DATA, DATA, callbacks=[callback])

    return make


def by_step(client):
    return {int(version.metadata["step"]): version for version in client.versions("run")[::-1]}


def test_each_save_is_published_with_its_metrics(trainer, client, registry, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAFLEET_REGISTRY", registry.address)
    settings = {"save_steps": 2, "logging_steps": 2, "eval_strategy": "steps"}
    training = trainer(PublishCallback("run", metadata={"team": "a"}), **settings)
    training.train()

    versions = by_step(client)
    assert list(versions) == [2, 4, 5]
    for step, version in versions.items():
        saved = tmp_path / "out" / f"checkpoint-{step}" / WEIGHTS
        assert Path(version.uri).read_bytes() == saved.read_bytes()
    logs = [log for log in training.state.log_history if log["step"] == 4]
    metrics = {"loss": str(logs[0]["loss"]), "eval_loss": str(logs[1]["eval_loss"])}
    assert versions[4].metadata == {"step": "4", "team": "a", **metrics}


def test_every_nth_step_and_the_last_are_published_without_a_file(trainer, client, tmp_path):
    callback = PublishCallback("run", client, every_steps=2)
    training = trainer(callback, save_strategy="no", logging_steps=4)
    training.train()

    versions = by_step(client)
    assert {step: "loss" in v.metadata for step, v in versions.items()} == {2: 0, 4: 1, 5: 0}
    assert client.publish("run", training.model).version.number == 3
    assert list((tmp_path / "out").iterdir()) == []


def test_failed_upload_ends_training_with_its_error(trainer, client):
    callback = PublishCallback("run", client, every_steps=1, max_strength=0.5)
    training = trainer(callback, save_strategy="no")
    with pytest.raises(errors.StrengthError):
        training.train()
    assert training.state.global_step < 5


def test_registry_that_is_away_stops_training_before_its_first_step(trainer, monkeypatch):
    monkeypatch.setenv("LORAFLEET_REGISTRY", f"127.0.0.1:{free_port()}")
    training = trainer(PublishCallback("run"))
    with pytest.raises(errors.UnavailableError):
        training.train()
    assert training.state.global_step == 0


def test_other_ranks_publish_nothing(client, adapted):
    callback = PublishCallback("run", client)
    state = TrainerState(is_world_process_zero=False)
    callback.on_train_begin(None, state, TrainerControl())
    state.global_step = 1
    callback.on_save(None, state, TrainerControl(), model=adapted())
    assert client.adapters() == []
