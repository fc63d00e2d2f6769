"""Export decoders and modern recurrences from PyTorch as cases, in the form of from_torch.py."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def no_symbols(x: Tensor):
    """If the exporter knows this size, it declares it for every step, and ORT fails."""
    return torch.zeros(x.size(0) - x.size(0), dtype=torch.long)


class LSTMStep(nn.Module):
    """nn.LSTMCell, in a form that scripts to plain ops."""

    def __init__(self, inputs, hidden):
        super().__init__()
        self.w, self.r = nn.Linear(inputs, 4 * hidden), nn.Linear(hidden, 4 * hidden)

    def forward(self, x: Tensor, h: Tensor, c: Tensor):
        i, f, g, o = (self.w(x) + self.r(h)).chunk(4, -1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(c), c


class Transducer(nn.Module):
    """Greedy search, with up to four symbols for each frame. Symbol 0 is the blank."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(129, 320), LSTMStep(320, 320)
        self.audio, self.text = nn.Linear(256, 320), nn.Linear(320, 320)
        self.joint = nn.Linear(320, 129)
        self.joint.bias[0] += 0.85
        self.text.weight *= 8

    def forward(self, x: Tensor):
        frames, h = self.audio(x), torch.zeros(1, 320)
        c, symbols = torch.zeros(1, 320), no_symbols(x)
        for t in range(x.size(0)):
            count, is_blank = 0, False
            while not is_blank and count < 4:
                symbol = self.joint(torch.relu(frames[t] + self.text(h))).argmax(-1)
                is_blank = bool(symbol == 0)
                if not is_blank:
                    h, c = self.cell(self.embed(symbol), h, c)
                    symbols = torch.cat([symbols, symbol])
                count += 1
        return symbols, h


class DurationTransducer(nn.Module):
    """Each step picks a symbol, and how many frames to skip."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(64, 128), LSTMStep(128, 128)
        self.joint = nn.Linear(128, 64 + 4)

    def forward(self, x: Tensor):
        h, c, t, symbols = torch.zeros(128), torch.zeros(128), 0, []
        while t < x.size(0):
            scores = self.joint(torch.tanh(x[t] + h))
            symbol = scores[:64].argmax()
            h, c = self.cell(self.embed(symbol), h, c)
            symbols.append(symbol)
            t += int(scores[64:].argmax()) + 1
        return (torch.stack(symbols),)


class GreedyCTC(nn.Module):
    """Drop the blanks and the repeats."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(256, 29)

    def forward(self, x: Tensor):
        scores, symbols = self.head(x), no_symbols(x)
        previous = torch.zeros(1, dtype=torch.long)
        for t in range(x.size(0)):
            symbol = scores[t].argmax(0, keepdim=True)
            if bool(symbol != 0) and bool(symbol != previous):
                symbols = torch.cat([symbols, symbol])
            previous = symbol
        return (symbols,)


class ForwardCTC(nn.Module):
    """The likelihood of a fixed transcript of 40 symbols."""

    def __init__(self):
        super().__init__()
        labels = torch.zeros(81, dtype=torch.long)
        labels[1::2] = torch.randint(1, 29, (40,))
        self.register_buffer("labels", labels)
        self.register_buffer("may_skip", (labels != 0) & (labels != labels.roll(2)))

    def forward(self, x: Tensor):
        scores, never = torch.log_softmax(x, -1), torch.full([2], -1e4)
        alpha = torch.cat([torch.zeros(1), torch.full([80], -1e4)])
        for t in range(x.size(0)):
            shifted = torch.cat([never, alpha])
            skipped = torch.where(self.may_skip, shifted[:-2], never[0])
            ways = torch.stack([alpha, shifted[1:-1], skipped])
            alpha = torch.logsumexp(ways, 0) + scores[t].index_select(0, self.labels)
        return (torch.logsumexp(alpha[-2:], 0, keepdim=True),)


class Viterbi(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(17, 17))

    def forward(self, x: Tensor):
        best, pointers = x[0], []
        for t in range(1, x.size(0)):
            best, pointer = (best.unsqueeze(2) + self.transitions).max(1)
            best = best + x[t]
            pointers.append(pointer)
        back, tag = torch.stack(pointers), best.argmax(1, keepdim=True)
        path = [tag]
        for t in range(back.size(0)):
            tag = back[back.size(0) - 1 - t].gather(1, tag)
            path.append(tag)
        return (torch.cat(path, 1).flip(1),)


class MatrixLSTM(nn.Module):
    """The mLSTM of xLSTM: four heads, each with a memory of 128 by 128."""

    def __init__(self):
        super().__init__()
        self.qkv, self.gates = nn.Linear(512, 3 * 512), nn.Linear(512, 8)

    def forward(self, x: Tensor):
        q, k, v = self.qkv(x).view(-1, 4, 3 * 128).chunk(3, -1)
        k, gates, ys = k / 128**0.5, self.gates(x).view(-1, 2, 4, 1), []
        memory, normaliser, peak = torch.zeros(4, 128, 128), torch.zeros(4, 128), torch.zeros(4, 1)
        for t in range(x.size(0)):
            log_i, log_f = gates[t, 0], functional.logsigmoid(gates[t, 1]) + peak
            peak = torch.maximum(log_f, log_i)
            i, f = torch.exp(log_i - peak), torch.exp(log_f - peak)
            memory = f.unsqueeze(2) * memory + (i * k[t]).unsqueeze(2) * v[t].unsqueeze(1)
            normaliser = f * normaliser + i * k[t]
            weight = (normaliser * q[t]).sum(1, keepdim=True).abs()
            read = torch.bmm(q[t].unsqueeze(1), memory).squeeze(1)
            ys.append(read / torch.maximum(weight, torch.exp(-peak)))
        return (torch.stack(ys),)


class RWKV4(nn.Module):
    """The time mixing of the smallest public model, with 768 channels."""

    def __init__(self):
        super().__init__()
        self.decay, self.bonus = nn.Parameter(-torch.rand(768)), nn.Parameter(torch.randn(768))

    def forward(self, x: Tensor):
        k, v = x.chunk(2, -1)
        a, b, peak, ys = torch.zeros(768), torch.zeros(768), torch.full([768], -1e38), []
        for t in range(x.size(0)):
            top = torch.maximum(peak, self.bonus + k[t])
            old, new = torch.exp(peak - top), torch.exp(self.bonus + k[t] - top)
            ys.append((old * a + new * v[t]) / (old * b + new))
            top = torch.maximum(peak + self.decay, k[t])
            old, new = torch.exp(peak + self.decay - top), torch.exp(k[t] - top)
            a, b, peak = old * a + new * v[t], old * b + new, top
        return (torch.stack(ys),)


class RWKV7(nn.Module):
    """Twelve heads of 64."""

    def forward(self, x: Tensor):
        r, w, k, v, a = (x.view(-1, 12, 5 * 64) * 0.3).chunk(5, -1)
        decay, key = torch.exp(-0.6 * torch.sigmoid(w)), functional.normalize(k, dim=-1)
        state, rate, ys = torch.zeros(12, 64, 64), key * torch.sigmoid(a), []
        for t in range(x.size(0)):
            removed = (state @ key[t].unsqueeze(2)) @ rate[t].unsqueeze(1)
            state = state * decay[t].unsqueeze(1) - removed + v[t].unsqueeze(2) @ k[t].unsqueeze(1)
            ys.append((state @ r[t].unsqueeze(2)).flatten())
        return (torch.stack(ys),)


class Mamba2(nn.Module):
    """The recurrence of the 130M model: 24 heads of 64, and a state of 128."""

    def __init__(self):
        super().__init__()
        self.a, self.d = nn.Parameter(-torch.rand(24) - 0.1), nn.Parameter(torch.randn(24, 1))

    def forward(self, x: Tensor):
        u, b, c, dt = (x * 0.3).split([1536, 128, 128, 24], -1)
        u, dt = u.reshape(-1, 24, 64), functional.softplus(dt)
        state, ys = torch.zeros(24, 64, 128), []
        for t in range(x.size(0)):
            update = torch.einsum("h,hp,n->hpn", dt[t], u[t], b[t])
            state = state * torch.exp(dt[t] * self.a).view(24, 1, 1) + update
            ys.append(torch.einsum("hpn,n->hp", state, c[t]) + self.d * u[t])
        return (torch.stack(ys),)


class MambaFrame(nn.Module):
    """One frame of a small Mamba block. Its states are the convolution's window and the scan's."""

    def __init__(self):
        super().__init__()
        self.enter, self.leave = nn.Linear(64, 256), nn.Linear(128, 64)
        self.select, self.rate = nn.Linear(128, 4 + 32), nn.Linear(4, 128)
        self.taps, self.a = nn.Parameter(torch.randn(128, 4)), nn.Parameter(-torch.rand(128, 16))

    def forward(self, x, window, state):
        u, gate = self.enter(x).chunk(2, -1)
        window = torch.cat([window[:, :, 1:], u.unsqueeze(2)], 2)
        u = functional.silu((window * self.taps).sum(2))
        dt, b, c = self.select(u).split([4, 16, 16], -1)
        dt = functional.softplus(self.rate(dt)).unsqueeze(2)
        state = state * torch.exp(dt * self.a) + dt * u.unsqueeze(2) * b.unsqueeze(1)
        y = (state * c.unsqueeze(1)).sum(2) + u
        return self.leave(y * functional.silu(gate)), window, state


class Speller(nn.Module):
    """Attend to the input and emit characters, until the end symbol or 40 of them."""

    def __init__(self, stops):
        super().__init__()
        self.embed, self.cell = nn.Embedding(40, 32), LSTMStep(32 + 64, 64)
        self.query, self.choose, self.stops = nn.Linear(64, 64), nn.Linear(64, 40), stops

    def forward(self, x: Tensor):
        h, c, symbols = torch.zeros(1, 64), torch.zeros(1, 64), []
        symbol = torch.ones(1, dtype=torch.long)
        for _ in range(40):
            context = torch.softmax(self.query(h) @ x.t(), 1) @ x
            h, c = self.cell(torch.cat([self.embed(symbol), context], 1), h, c)
            symbol = self.choose(h).argmax(1)
            symbols.append(symbol)
            if self.stops and bool(symbol == 0):
                break
        return torch.cat(symbols), h


class Tacotron(nn.Module):
    """Attention that looks at where it has been, and a stop gate."""

    def __init__(self):
        super().__init__()
        self.pre, self.cell = nn.Linear(80, 64), LSTMStep(64 + 128, 128)
        self.query, self.keys = nn.Linear(128, 32), nn.Linear(128, 32)
        self.place, self.energy = nn.Conv1d(2, 32, 15, padding=7), nn.Linear(32, 1)
        self.frame = nn.Linear(256, 80)

    def forward(self, x: Tensor):
        keys, frame, frames = self.keys(x), torch.zeros(1, 80), []
        h, c, context = torch.zeros(1, 128), torch.zeros(1, 128), torch.zeros(1, 128)
        weights, total = torch.zeros(1, x.size(0)), torch.zeros(1, x.size(0))
        while len(frames) < 200 and bool(total.max() < 1.5):
            h, c = self.cell(torch.cat([torch.relu(self.pre(frame)), context], 1), h, c)
            place = self.place(torch.stack([weights, total], 1))[0].t()
            weights = torch.softmax(self.energy(torch.tanh(self.query(h) + keys + place)).t(), 1)
            total, context = total + weights, weights @ x
            frame = self.frame(torch.cat([h, context], 1))
            frames.append(frame)
        return (torch.cat(frames),)


class Pointer(nn.Module):
    """Visit each of twelve points once."""

    def __init__(self):
        super().__init__()
        self.cell, self.query = nn.GRUCell(32, 32), nn.Linear(32, 32)

    def forward(self, x):
        h, last, seen, tour = x.mean(1), x[:, 0], torch.zeros_like(x[:, :, 0]), []
        for _ in range(12):
            h = self.cell(last, h)
            scores = torch.bmm(x, self.query(h).unsqueeze(2)).squeeze(2) - 1e4 * seen
            choice = scores.argmax(1, keepdim=True)
            seen = seen + (torch.arange(12) == choice).float()
            last = x.gather(1, choice.unsqueeze(2).expand(-1, 1, 32)).squeeze(1)
            tour.append(choice)
        return (torch.cat(tour, 1),)


class Forecaster(nn.Module):
    """An encoder, and 24 steps that each read the one before."""

    def __init__(self):
        super().__init__()
        self.encoder, self.cell, self.out = nn.LSTM(4, 48), nn.LSTMCell(4, 48), nn.Linear(48, 4)

    def forward(self, x):
        _, (h, c) = self.encoder(x)
        h, c, y, ys = h[0], c[0], x[-1], []
        for _ in range(24):
            h, c = self.cell(y, (h, c))
            y = y + self.out(h)
            ys.append(y)
        return (torch.stack(ys),)


class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.r = nn.Linear(40, 128), nn.Linear(128, 128, bias=False)

    def forward(self, x: Tensor):
        voltage, spikes = x.new_zeros(x.size(1), 128), x.new_zeros(x.size(1), 128)
        count = torch.zeros_like(spikes, dtype=torch.long)
        for t in range(x.size(0)):
            voltage = 0.9 * voltage * (1 - spikes) + self.w(x[t]) + self.r(spikes)
            spikes = (voltage > 1).float()
            count = count + spikes.long()
        return (count,)


# name: (how it is exported, the module, the shapes of its inputs)
CASES = {
    "transducer": ("script", Transducer, [(50, 256)]),
    "duration_transducer": ("script", DurationTransducer, [(100, 128)]),
    "ctc_greedy": ("script", GreedyCTC, [(200, 256)]),
    "ctc_forward": ("script", ForwardCTC, [(200, 29)]),
    "viterbi": ("script", Viterbi, [(60, 2, 17)]),
    "mlstm": ("script", MatrixLSTM, [(64, 512)]),
    "rwkv4": ("script", RWKV4, [(128, 2 * 768)]),
    "rwkv7": ("script", RWKV7, [(64, 5 * 768)]),
    "mamba2": ("script", Mamba2, [(64, 1816)]),
    "speller": ("script", lambda: Speller(stops=True), [(50, 64)]),
    "tacotron": ("script", Tacotron, [(40, 128)]),
    "spiking": ("script", Spiking, [(100, 1, 40)]),
    "mamba_frame": ("trace", MambaFrame, [(1, 64), (1, 128, 4), (1, 128, 16)]),
    "speller_unrolled": ("trace", lambda: Speller(stops=False), [(50, 64)]),
    "pointer_unrolled": ("trace", Pointer, [(2, 12, 32)]),
    "forecaster_unrolled": ("dynamo", Forecaster, [(48, 1, 4)]),
}


def export(folder, how, module, inputs):
    folder.mkdir(parents=True, exist_ok=True)
    feeds = {f"x{i}": value.numpy() for i, value in enumerate(inputs)}
    outputs = {f"y{i}": value.numpy() for i, value in enumerate(module(*inputs))}
    torch.onnx.export(
        torch.jit.script(module) if how == "script" else module,
        inputs,
        folder / "model.onnx",
        input_names=list(feeds),
        output_names=list(outputs),
        dynamic_axes={"x0": {0: "steps"}} if how == "script" else None,
        dynamo=how == "dynamo",
        external_data=False,
        verbose=False,
    )
    np.savez(folder / "inputs.npz", **feeds)
    np.savez(folder / "outputs.npz", **outputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    torch.set_grad_enabled(False)
    for name, (how, make, shapes) in CASES.items():
        torch.manual_seed(0)
        export(root / f"torch_{name}", how, make().eval(), tuple(map(torch.randn, shapes)))


if __name__ == "__main__":
    main()
