"""The thresholds of profit by which a pool chooses how to run its callers.

None of them decides whether a result is right. Callers that run together share calls and the
reading of weights, but their tensors are copied in and out. So costs and savings are counted in
bytes that could be copied in that time.
"""

BYTES_FOR_A_RUN = 16 << 10  # of the session, from Python
BYTES_FOR_A_NODE = 1 << 10
WEIGHTS_FOR_A_BYTE = 4

# By stages: a call of a program or of the whole model, and a step of a loop over the callers.
BYTES_FOR_A_CALL = 8 << 10
BYTES_FOR_A_LOOP = 8 << 10
COPIES_IN_A_LOOP = 4  # of each tensor that goes into or out of it

# Joining and splitting in Python takes as long as this many steps of a model this small,
FEW_CALLERS, FEW_NODES, FEW_WEIGHTS = 8, 32, 1 << 19
# and as this many of any other.
FEW_HEAVY_CALLERS = 2

# Up to this many bytes for a caller, copying its tensors costs less than having ORT convert them.
MOST_BOUND_BYTES = 32 << 10

# Caches are changed in place if a caller's state has this many bytes, and each of them this many.
LEAST_LENT_BYTES, LEAST_CACHE_BYTES = 256 << 10, 16 << 10
# Beside more weights than this for each byte, copying the state costs too little to matter.
WEIGHTS_FOR_A_LENT_BYTE = 32
# In a pool, callers whose caches stay in place run one at a time, and so each reads the weights.
WEIGHTS_FOR_A_POOLS_LENT_BYTE = 6
