import json
import warnings

import pytest

from lorafleet.engines.compatibility import Supported
from lorafleet.errors import PreconditionError

ENGINE = Supported("Engine", "0.9", "0.35")


@pytest.mark.parametrize("version", ["0.9", "0.10.2", "0.35.7+cpu", "0.35.0rc1"])
def test_supported_version_is_silent(version):
    with warnings.catch_warnings(action="error"):
        ENGINE.check(version)


@pytest.mark.parametrize("version", ["0.8.9", "0.36.0", "1.10", "dev"])
def test_other_version_gets_a_warning(version):
    with pytest.warns(UserWarning, match=f"supports Engine 0.9 to 0.35, and this is {version}"):
        ENGINE.check(version)


def test_hook_is_found_in_a_module_or_an_object():
    assert ENGINE.hook("json", "decoder.JSONDecoder") is json.JSONDecoder
    assert ENGINE.hook(json.JSONDecoder(), "strict") is True


@pytest.mark.parametrize(("owner", "label"), [("json", "json"), ("gone", "gone"), ([], "list")])
def test_missing_hook_is_named(owner, label):
    with pytest.raises(PreconditionError, match=rf"Engine's {label}\.a\.b, which is missing"):
        ENGINE.hook(owner, "a.b")
