"""Inputs of a sequence op that say no more than leaving them out does."""

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph import layouts
from ort_recurrent.graph.recurrent_node import RecurrentNode


def drop_needless_inputs(editor: Editor, recurrent: RecurrentNode) -> None:
    """Leave out zero states and full lengths, where their shapes are proved right."""
    facts = editor.facts
    if (lengths := recurrent.value("lengths")) is not None:
        sizes = recurrent.sizes(facts)
        if facts(lengths).shape == (sizes["N"],) and facts(lengths).uniform == sizes["T"]:
            del recurrent.inputs["lengths"]
    for name in ("H0", "C0"):
        state = recurrent.value(name)
        if state is None or facts(state).uniform != 0:
            continue
        others = {key: value for key, value in recurrent.inputs.items() if key != name}
        without = RecurrentNode(recurrent.kind, recurrent.form, others, recurrent.attributes)
        implied = layouts.shape_for(recurrent.layout("state"), without.output_sizes(facts, name))
        if facts(state).shape == implied:
            del recurrent.inputs[name]
