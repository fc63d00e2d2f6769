"""Turn LSTM, GRU and RNN nodes, and cells that a model spells out, into our recurrent ops."""
