"""Opens each base model in both of the ways that an agent can be given it."""

import pytest

from lorafleet.fit import open_base_model


@pytest.fixture(params=["live", "checkpoint"])
def open_base(request, tmp_path):
    def open_base(model):
        if request.param == "live":
            return open_base_model(model)
        model.save_pretrained(tmp_path / "base", max_shard_size="20KB")
        return open_base_model(tmp_path / "base")

    return open_base
