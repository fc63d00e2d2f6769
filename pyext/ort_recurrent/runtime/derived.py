"""Sessions over variants of the model that a session runs, such as one for many callers."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import onnxruntime as ort

from ort_recurrent.runtime.session import InferenceSession, UnchangedSession

if TYPE_CHECKING:
    import onnx

_made: weakref.WeakKeyDictionary[ort.InferenceSession, dict[str, ort.InferenceSession]] = (
    weakref.WeakKeyDictionary()
)
_making = threading.RLock()


def derived_session(
    session: ort.InferenceSession, key: str, derive: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> ort.InferenceSession | None:
    """Return a session like ``session`` over ``derive`` of its rewritten model, if it has one."""
    if not isinstance(session, InferenceSession):
        return None
    from ort_recurrent.base.signatures import DOMAIN
    from ort_recurrent.graph.model_files import load_model

    with _making:
        made = _made.setdefault(session, {})
        if key not in made:
            model = load_model(session._model_bytes or session._model_path)
            if all(entry.domain != DOMAIN for entry in model.opset_import):
                return None
            made[key] = UnchangedSession(
                derive(model), session._sess_options_initial, session.get_providers()
            )
        return made[key]
