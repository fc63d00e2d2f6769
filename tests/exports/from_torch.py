"""Export recurrences from PyTorch as cases: FOLDER/NAME/{model.onnx, inputs.npz, outputs.npz}."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn


class PeepholeLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(11 + 37, 4 * 37)
        self.p = nn.Parameter(torch.randn(3, 37) * 0.3)

    def forward(self, x: Tensor):
        h = torch.zeros(x.size(1), 37)
        c, ys = torch.zeros_like(h), []
        for t in range(x.size(0)):
            o, g, f, i = self.gates(torch.cat([x[t], h], 1)).chunk(4, 1)
            c = (
                torch.sigmoid(f + self.p[0] * c + 1) * c
                + torch.sigmoid(i + self.p[1] * c) * g.tanh()
            )
            h = torch.sigmoid(o + self.p[2] * c) * c.tanh()
            ys.append(h)
        return torch.stack(ys), c


class ScriptedCell(nn.Module):
    def __init__(self, cell, backwards):
        super().__init__()
        self.cell, self.backwards, self.size = cell, backwards, cell.hidden_size

    def forward(self, x: Tensor):
        h, ys = x.new_zeros(x.size(0), self.size), []
        for t in range(x.size(1)):
            h = self.cell(x[:, x.size(1) - 1 - t if self.backwards else t], h)
            ys.append(h)
        return torch.stack(ys, 1), h


class HandGRU(nn.Module):
    hidden_size = 29

    def __init__(self):
        super().__init__()
        self.zr, self.n = nn.Linear(11 + 29, 58), nn.Linear(11 + 29, 29)

    def forward(self, x: Tensor, h: Tensor):
        z, r = torch.sigmoid(self.zr(torch.cat([h, x], -1))).split(29, -1)
        return (1 - z) * h + z * torch.tanh(self.n(torch.cat([r * h, x], -1)))


class MinimalGated(nn.Module):
    hidden_size = 18

    def __init__(self):
        super().__init__()
        self.f, self.n = nn.Linear(11 + 18, 18), nn.Linear(11 + 18, 18)

    def forward(self, x: Tensor, h: Tensor):
        f = torch.sigmoid(self.f(torch.cat([x, h], 1)))
        return h + f * (nn.functional.gelu(self.n(torch.cat([x, f * h], 1))) - h)


class Independent(nn.Module):
    hidden_size = 50

    def __init__(self):
        super().__init__()
        self.w, self.u = nn.Linear(11, 50), nn.Parameter(torch.rand(50))

    def forward(self, x: Tensor, h: Tensor):
        return torch.relu(self.w(x) + self.u * h).clamp(max=3.0)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.mix = nn.Linear(20, 11), nn.Linear(22, 20)

    def forward(self, x: Tensor):
        h, ys = x.new_zeros(x.size(0), 20), []
        for t in range(x.size(1)):
            weights = torch.softmax(torch.bmm(x, self.query(h).unsqueeze(2)), 1)
            h = torch.tanh(self.mix(torch.cat([(weights * x).sum(1), x[:, t]], 1)))
            ys.append(h.unsqueeze(1))
        return (torch.cat(ys, 1),)


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.decay = nn.Linear(11, 24), nn.Parameter(torch.rand(8, 1))

    def forward(self, x: Tensor):
        q, k, v = self.qkv(x).chunk(3, -1)
        s, ys = x.new_zeros(x.size(1), 8, 8), []
        for t in range(x.size(0)):
            s = self.decay * s + k[t].unsqueeze(2) * v[t].unsqueeze(1)
            ys.append(torch.matmul(q[t].unsqueeze(1), s).squeeze(1))
        return torch.stack(ys), s


class SimpleRecurrentUnit(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v = nn.Linear(11, 33), nn.Parameter(torch.randn(2, 11))

    def forward(self, x: Tensor):
        u, c, y = self.w(x), torch.zeros_like(x[0]), torch.zeros_like(x)
        for t in range(x.size(0)):
            f = torch.sigmoid(u[t, :, :11] + self.v[0] * c)
            r = torch.sigmoid(u[t, :, 11:22] + self.v[1] * c)
            c = f * c + (1 - f) * u[t, :, 22:]
            y[t] = r * c + (1 - r) * x[t]
        return (y,)


class StackedWithReadout(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.LSTMCell(11, 24), nn.LSTMCell(24, 24), nn.Linear(24, 3)

    def forward(self, x: Tensor):
        zero, ys = x.new_zeros(x.size(1), 24), []
        h1, c1, h2, c2 = zero, zero, zero, zero
        for t in range(x.size(0)):
            h1, c1 = self.a(x[t], (h1, c1))
            h2, c2 = self.b(h1, (h2, c2))
            ys.append(self.out(h2))
        return (torch.stack(ys),)


class WithLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = HandGRU()

    def forward(self, x: Tensor):
        lengths = (x[:, :, 0] > 0).sum(0)
        h = x.new_zeros(x.size(1), 29)
        for t in range(x.size(0)):
            h = torch.where((lengths > t).unsqueeze(1), self.cell(x[t], h), h)
        return (h,)


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.r = nn.Linear(11, 3 * 21), nn.Linear(21, 3 * 21)

    def forward(self, x: Tensor):
        wx, h, ys = self.w(x), x.new_zeros(x.size(1), 21), []
        t = 0
        while t < x.size(0):
            (a, b, c), (d, e, f) = wx[t].chunk(3, 1), self.r(h).chunk(3, 1)
            n = torch.tanh(c + torch.sigmoid(a + d) * f)
            h = n + torch.sigmoid(b + e) * (h - n)
            ys.append(h)
            t += 1
        return (torch.stack(ys),)


class Scanned(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        from torch._higher_order_ops.scan import scan

        def step(h, frame):
            h = self.cell(frame, h)
            return h, h.clone()

        return scan(step, x.new_zeros(x.size(1), self.cell.hidden_size), x)


# name: (how it is exported, the module)
CASES = {
    "peephole_lstm": ("script", PeepholeLSTM),
    "hand_gru": ("script", lambda: ScriptedCell(HandGRU(), False)),
    "hand_gru_backwards": ("script", lambda: ScriptedCell(HandGRU(), True)),
    "minimal_gated": ("script", lambda: ScriptedCell(MinimalGated(), False)),
    "independent": ("script", lambda: ScriptedCell(Independent(), True)),
    "attending": ("script", Attending),
    "linear_attention": ("script", LinearAttention),
    "simple_recurrent_unit": ("script", SimpleRecurrentUnit),
    "stacked_with_readout": ("script", StackedWithReadout),
    "with_lengths": ("script", WithLengths),
    "projected_while": ("script", Projected),
    "unrolled_grucell": ("trace", lambda: ScriptedCell(nn.GRUCell(11, 13), False)),
    "unrolled_rnncell": (
        "trace",
        lambda: ScriptedCell(nn.RNNCell(11, 13, nonlinearity="relu"), True),
    ),
    "unrolled_minimal_gated": ("trace", lambda: ScriptedCell(MinimalGated(), False)),
    "unrolled_stacked": ("trace", StackedWithReadout),
    "unrolled_last_only": ("trace", WithLengths),
    "scan_minimal_gated": ("dynamo", lambda: Scanned(MinimalGated())),
    "scan_hand_gru": ("dynamo", lambda: Scanned(HandGRU())),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    torch.set_grad_enabled(False)
    for name, (how, make) in CASES.items():
        torch.manual_seed(0)
        module, x, folder = make().eval(), torch.randn(9, 7, 11), root / f"torch_{name}"
        folder.mkdir(parents=True, exist_ok=True)
        outputs = {f"y{i}": value.numpy() for i, value in enumerate(module(x))}
        torch.onnx.export(
            torch.jit.script(module) if how == "script" else module,
            (x,),
            folder / "model.onnx",
            input_names=["x"],
            output_names=list(outputs),
            dynamic_axes={"x": {0: "first", 1: "second"}} if how == "script" else None,
            dynamo=how == "dynamo",
            external_data=False,
            verbose=False,
        )
        np.savez(folder / "inputs.npz", x=x.numpy())
        np.savez(folder / "outputs.npz", **outputs)


if __name__ == "__main__":
    main()
