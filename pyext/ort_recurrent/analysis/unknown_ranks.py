"""Where an unknown rank comes from. In a loop it spreads to every state, which is not to blame."""

import onnx_ir as ir

from ort_recurrent.analysis.facts import Facts
from ort_recurrent.graph.nodes import describe, op_of, reads, subgraphs
from ort_recurrent.ops.record import RECORDS


def cause_of_unknown_rank(facts: Facts, loop: ir.Node, value: ir.Value) -> str | None:
    """Return a clause that names the input or the node, for a value that the loop sees."""
    (body,) = subgraphs(loop)
    # A Loop's body takes one input more than it gives before its states: the step's number.
    results = body.outputs if op_of(loop) == "Scan" else [None, *body.outputs]
    fed_by = {inner: pair for inner, *pair in zip(body.inputs, loop.inputs, results, strict=False)}
    pending: list[ir.Value | None] = [value]
    seen = set()
    while pending:
        each = pending.pop()
        if each is None or each in seen or facts(each).rank is not None:
            continue
        seen.add(each)
        node = each.producer()
        if node is None and each not in fed_by:
            return f"ORT lets the input {each.name!r} have any shape"
        if node is None:
            pending += fed_by[each]
        elif op_of(node) not in RECORDS or all(facts(v).rank is not None for v in reads(node)):
            return f"nothing says what rank {describe(node)} gives"
        else:
            pending += reads(node)
    return None
