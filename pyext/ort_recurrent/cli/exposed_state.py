"""Running a model whose hidden state `--streamable` has made into further inputs and outputs."""

from collections.abc import Mapping

import onnxruntime as ort

from ort_recurrent.base.state_metadata import read_pairs
from ort_recurrent.runtime.stream import Stream
from ort_recurrent.runtime.stream_model import Arrays


def exposed_pairs(session: ort.InferenceSession, original_feeds: Arrays) -> dict[str, str]:
    """Return the pairs, from output to input, that the original model did not have."""
    recorded = read_pairs(session.get_modelmeta().custom_metadata_map)
    return {pair.output: name for name, pair in recorded.items() if name not in original_feeds}


def first_state(session: ort.InferenceSession, pairs: Mapping[str, str], feeds: Arrays) -> Arrays:
    stream = Stream(session, pairs)
    stream.step(feeds)  # which gives the state its sizes
    stream.reset()
    return dict(stream.state)
