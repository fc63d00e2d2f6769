"""Exported models, reported faults and pretrained models, from ../shared."""

import pytest

from helpers import (
    SHARED,
    assert_close,
    check_case,
    enabled,
    load_arrays,
    needs_shared,
    shared_cases,
    stock,
)

pytestmark = needs_shared

MODELS = sorted(path.parent for path in SHARED.glob("models/*/model.onnx"))
OPENERS = [enabled]


def name_of(value):
    return getattr(value, "name", None)


@pytest.mark.parametrize("open_session", OPENERS)
@pytest.mark.parametrize("folder", shared_cases(), ids=name_of)
def test_case(folder, open_session):
    check_case(folder, open_session)


@pytest.mark.parametrize("open_session", OPENERS)
@pytest.mark.parametrize("folder", MODELS, ids=name_of)
def test_pretrained_model(folder, open_session):
    path, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    assert_close(open_session(path).run(None, feeds), stock(path).run(None, feeds))
