"""Running passes in order. Each finds the graph sorted, free of dead nodes, with fresh facts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ort_recurrent.editing.editor import Editor


@dataclass(frozen=True)
class Pass:
    run: Callable[[Editor], None]
    # Changes that only clear the way for other passes are no reason to hand back another model.
    only_prepares: bool = False


def run_in_order(editor: Editor, passes: Iterable[Pass]) -> None:
    editor.tidy()
    for each in passes:
        changed_before, editor.changed = editor.changed, False
        each.run(editor)
        editor.tidy()
        if editor.changed:
            editor.facts.refresh()
        editor.changed = changed_before or (editor.changed and not each.only_prepares)
