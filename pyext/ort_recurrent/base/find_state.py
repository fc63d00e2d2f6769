"""Deciding which outputs of a model are the next values of which inputs.

The graph pass, streams, pools, `over_frames`, `over_streams` and the command line all ask here.
An output must have its input's type and shape. Beyond that, the surest sign comes first:

    h2 = GRU(x, h)                   a cell leads from h to h2
    h_out = f(x, h_in)               the graph relates the two, and the names choose among outputs
    b2 = Concat(b, x)[1:]            the output is the input, shifted
    y = x + tail;  tail_out = g(x)   the names match, though the state is replaced whole
    s2 = f(x, s);  y = g(s2)         no other output or input could be meant

The graph of the last is also that of a side input: write `gain` for s. So it counts only if nothing
speaks against it. What stays in doubt is left out, and the user must name it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping

from ort_recurrent.base.state_evidence import Evidence, Flow, Port
from ort_recurrent.base.state_metadata import StatePair
from ort_recurrent.base.state_names import (
    are_numbered_alike,
    likeness,
    name_stem,
    names_match,
    number_in,
    sounds_like_state,
)

# From an input's name to the outputs that may be its next value.
_Rule = Callable[[str], list[str]]


def find_state(
    evidence: Evidence, known: Mapping[str, StatePair], left_out: Collection[str] | None = None
) -> dict[str, StatePair]:
    """Return the ``known`` pairs and those that the evidence adds, by input name.

    ``left_out`` are the inputs that a step did not give, if there has been one. No other is state.
    """
    pairs = {
        name: pair
        for name, pair in known.items()
        if name in evidence.inputs and pair.output in evidence.outputs
    }
    cells = evidence.flow.cells if evidence.flow else {}
    found = _Search(evidence, {name: pair.output for name, pair in pairs.items()}, left_out).run()
    for name in evidence.inputs:
        if name in found and name not in pairs:
            pairs[name] = StatePair(found[name], cells[name].batch_axis if name in cells else None)
    return pairs


def leaves_nothing_open(evidence: Evidence) -> bool:
    """Return whether no input would be state, even if a step left it out."""
    return not any(find_state(evidence, {}, left_out=[name]) for name in evidence.inputs)


class _Search:
    """One search for pairs, which applies the rules from the surest to the least sure."""

    def __init__(
        self, evidence: Evidence, known: dict[str, str], left_out: Collection[str] | None
    ) -> None:
        self.inputs, self.outputs = evidence.inputs, evidence.outputs
        self.flow = None if evidence.has_record else evidence.flow
        self.has_record = evidence.has_record
        self.left_out = left_out
        self.required = [name for name in self.inputs if name not in evidence.optional]
        # A model may have hundreds of states, but they have few shapes and each has few namesakes.
        self.by_port: dict[Port, list[str]] = {}
        self.by_stem = defaultdict(list)
        for output in self.outputs:
            self.by_stem[name_stem(output)].append(output)

        self.pairs = known
        if self.flow:
            self._pair_through_cells(self.flow)
        self.proved = set(self.pairs)

        self.signal = self._presumed_signal()
        candidates = self.required if left_out is None else left_out
        self.candidates = [name for name in candidates if name != self.signal]

    def run(self) -> dict[str, str]:
        """Return the output for each input that is found to be state."""
        if self.flow:
            self._pair_by_graph_and_names(self.flow)
        self._pair(self._namesakes)
        if self.flow:
            self._pair(self._numbered_alike)
            self._pair_by_graph_alone(self.flow)
        self._reconsider_signal()
        if not self.pairs and not self.has_record:
            self._pair_lone_shape()
        self._keep_an_output()
        return self.pairs

    def _presumed_signal(self) -> str | None:
        """Return the input that seems to bring the frames. As a rule it is the first.

        `audio_in` and `audio_out` look like a pair in every way, so it must be set aside.
        """
        unproved = [name for name in self.required if name not in self.proved]
        plain = [name for name in unproved if not sounds_like_state(name)] or unproved
        numbers = {n: number for n in self.required if (number := number_in(n)) is not None}
        if len(numbers) > 1:  # of `input_1` and `input_0`, the second counts as first
            lowest = min(numbers, key=numbers.__getitem__)
            gives_result = are_numbered_alike(lowest, next(iter(self.outputs)))
            if lowest in plain and (plain[0] in numbers or gives_result):
                return lowest
        return next(iter(plain), None)

    def _outputs_for(self, port: Port) -> list[str]:
        if port not in self.by_port:
            self.by_port[port] = [o for o, other in self.outputs.items() if port.could_be(other)]
        return self.by_port[port]

    def _free_outputs(self, name: str) -> list[str]:
        """Return the outputs that no pair has taken, and that could feed the input."""
        taken = set(self.pairs.values())
        return [output for output in self._outputs_for(self.inputs[name]) if output not in taken]

    def _pair(self, rule: _Rule, is_enough: Callable[[str, str], bool] = lambda *_: True) -> None:
        """Pair each input for which the rule leaves one output, unless another has only that too.

        Each pair may settle the next: of p = f(a) and q = f(a, b), q is b's, and so p is a's.
        """
        allowed = {name: rule(name) for name in self.candidates if name not in self.pairs}
        while True:
            taken = set(self.pairs.values())
            left = {name: [o for o in each if o not in taken] for name, each in allowed.items()}
            only = {
                n: each[0] for n, each in left.items() if len(each) == 1 and n not in self.pairs
            }
            claims = Counter(only.values())
            new = {n: o for n, o in only.items() if claims[o] == 1 and is_enough(n, o)}
            if not new:
                return
            self.pairs |= new

    def _pair_through_cells(self, flow: Flow) -> None:
        """Pair a cell's state with the output that gets it, unless another may be it, adjusted."""
        ends = {
            name: min(cell.outputs) for name, cell in flow.cells.items() if len(cell.outputs) == 1
        }
        found, claimed = {}, set(ends.values())
        for name, output in ends.items():
            if name not in self.inputs or name in self.pairs or output in self.pairs.values():
                continue
            if self.left_out is not None and name not in self.left_out:
                continue
            others = {other for other in self._free_outputs(name) if other not in claimed}
            if others & {*self._namesakes(name), *flow.cells[name].bypassed}:
                continue
            computed = [other for other in others if name in flow.computed_from[other]]
            if names_match(name, output) or flow.cell_results.issuperset(computed):
                found[name] = output
        self.pairs |= found

    def _pair_by_graph_and_names(self, flow: Flow) -> None:
        # In a chain of caches, each one's next value is computed from the cache before it.
        unpaired = [name for name in self.candidates if name not in self.pairs]
        spoken_for = {output for name in unpaired for output in self._namesakes(name)}
        like_state = set(filter(sounds_like_state, self.outputs)) - spoken_for

        def related_namesakes(name: str) -> list[str]:
            related = self._related(name)
            return [output for output in self._namesakes(name) if output in related]

        def shifted(name: str) -> list[str]:
            moved = [o for o in self._free_outputs(name) if name in flow.moved_from[o]]
            return [o for o in moved if flow.updates(name, o) and o not in spoken_for]

        def both_like_state(name: str) -> list[str]:
            related = self._related(name) if sounds_like_state(name) else []
            return [output for output in related if output in like_state]

        self._pair(related_namesakes)
        self._pair(shifted, lambda name, output: not self._is_first_output(output))
        self._pair(both_like_state, self._keeps_sizes)

    def _pair_by_graph_alone(self, flow: Flow) -> None:
        has_other_state = bool(self.pairs) or any(map(sounds_like_state, self.candidates))

        def is_enough(name: str, output: str) -> bool:
            if not flow.feeds_back(name, output) or not self._keeps_sizes(name, output):
                return False
            if sounds_like_state(name):
                return True
            # An output in the shape of the signal is as likely to be the result.
            signal = self.inputs[self.signal] if self.signal else None
            is_like_signal = signal is not None and signal.could_be(self.outputs[output])
            return not (has_other_state or is_like_signal or self._is_first_output(output))

        def computed(name: str) -> list[str]:
            return [o for o in self._free_outputs(name) if name in flow.computed_from[o]]

        before = set(self.pairs)
        self._pair(computed, is_enough)
        # If another input may be state too, then those just paired may be the side inputs.
        unpaired = [name for name in self.candidates if name not in self.pairs]
        if not all(self._is_first_output(o) for name in unpaired for o in self._related(name)):
            for name in self.pairs.keys() - before:
                if not sounds_like_state(name):
                    del self.pairs[name]

    def _pair_lone_shape(self) -> None:
        """Pair a model's only state: one input and one output share a shape that no other has."""
        if self.left_out is not None and len(self.left_out) > 1:
            return
        found = {}
        likely = [name for name in self.candidates if sounds_like_state(name)] or self.candidates
        for name in likely if self.left_out is None else self.left_out:
            port = self.inputs[name]
            has_rival = any(n != name and port.could_be(self.inputs[n]) for n in self.required)
            if has_rival or name in self.required[:1]:
                continue
            outputs = self._outputs_for(port)
            is_lone = len(outputs) == 1 and not self._is_first_output(outputs[0])
            if is_lone and self._could_carry(name, outputs[0]):
                found[name] = outputs[0]
        if len(found) == 1:
            self.pairs |= found

    def _could_carry(self, name: str, output: str) -> bool:
        is_related = sounds_like_state(name) or output in self._related(name)
        if self.left_out is not None:
            return is_related
        # Where sizes are free, what looks like a counter may be the lengths of rows, in and out.
        is_alone = self.flow is not None and self.flow.computed_from[output] == {name}
        has_free_size = any(None in (port.shape or ()) for port in self.inputs.values())
        is_clear = sounds_like_state(name) or not (is_alone and has_free_size)
        return is_related and is_clear and self._keeps_sizes(name, output)

    def _reconsider_signal(self) -> None:
        """Pair the presumed signal by its name after all, if another input can bring the frames."""
        name = self.signal
        if name is None or (self.left_out is not None and name not in self.left_out):
            return
        outputs = self._namesakes(name)
        if len(outputs) != 1 or len(set(self.pairs.values())) + 1 == len(self.outputs):
            return
        (output,) = outputs
        others = [other for other in self.required if other != name and other not in self.pairs]
        signals = [other for other in others if self._axes(other) >= self._axes(name)]
        if self.left_out is not None:
            is_state = bool(signals) or sounds_like_state(name) or not self._looks_forgotten(output)
        elif name == self.required[0]:
            is_state = bool(signals) and self._lists_state_before(signals[0], output)
        else:
            is_state = bool(signals) or (bool(others) and not self._is_first_output(output))
        if is_state:
            self.pairs[name] = output

    def _looks_forgotten(self, output: str) -> bool:
        """Return whether the presumed signal was left out by mistake, if no other input is one."""
        if not all(names_match(*pair) for pair in self.pairs.items()):
            return True  # matching names are not how this model marks its state
        return self._is_first_output(output) and any(map(self._is_clearly_state, self.pairs))

    def _lists_state_before(self, signal: str, output: str) -> bool:
        """Return whether all the inputs before this one are state, the first with this output."""
        place = self.required.index(signal)
        if any(self._is_clearly_state(n) or n in self.required[place:] for n in self.pairs):
            return False
        return not sounds_like_state(signal) and set(self._related(signal)) <= {output}

    def _keep_an_output(self) -> None:
        """If every output is paired, undo the pair that may be the signal and its result."""
        if not self.required or len(set(self.pairs.values())) < len(self.outputs):
            return
        first, widest = self.required[0], max(self.required, key=self._axes)
        if first in self.pairs and first not in self.proved:
            del self.pairs[first]
        elif self.left_out is None and any(map(self._is_clearly_state, self.pairs)):
            follows_settings = widest in self.pairs and not self._is_clearly_state(widest)
            if follows_settings:
                del self.pairs[widest]

    def _related(self, name: str) -> list[str]:
        """Return the free outputs that are computed from the input, or whose values meet it."""
        free, flow = self._free_outputs(name), self.flow
        if flow is None:
            return free
        return [o for o in free if name in flow.computed_from[o] or name in flow.meets[o]]

    def _namesakes(self, name: str) -> list[str]:
        """Return the free outputs whose names match the input's most clearly."""
        port, taken = self.inputs[name], set(self.pairs.values())
        free = [output for output in self.by_stem[name_stem(name)] if output not in taken]
        scores = {o: likeness(name, o) for o in free if port.could_take(self.outputs[o])}
        best = max([1, *scores.values()])
        return [output for output, score in scores.items() if score == best]

    def _numbered_alike(self, name: str) -> list[str]:
        """Return the related outputs with the input's number, if it is mixed with another input."""
        flow, related = self.flow, self._related(name)
        alike = [o for o in self.by_stem[name_stem(name)] if are_numbered_alike(name, o)]
        if not alike or flow is None or not any(flow.updates(name, o) for o in self.outputs):
            return []
        return [output for output in alike if output in related]

    def _keeps_sizes(self, name: str, output: str) -> bool:
        """Return whether the output is known to have the input's rank and fixed sizes."""
        before, after = self.inputs[name].shape, self.outputs[output].shape
        if before is None or after is None or len(before) != len(after):
            return False
        return all(old is None or old == new for old, new in zip(before, after, strict=True))

    def _is_clearly_state(self, name: str) -> bool:
        return name in self.proved or sounds_like_state(name)

    def _is_first_output(self, output: str) -> bool:
        return output == next(iter(self.outputs))

    def _axes(self, name: str) -> int:
        """Return the input's rank, up to two. Settings and lengths have fewer."""
        shape = self.inputs[name].shape
        return 2 if shape is None else min(len(shape), 2)
