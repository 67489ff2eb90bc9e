"""The records that compiled code reads: those of a network, of a graph, and of one batch.

`pointers.py` says how they lie in memory. An address of 0 stands for none.
"""

from typing import Annotated, NamedTuple

from rgat_bench.backends.fused.cpu.pointers import Address, Flag, Floats, Int32s, Int64s

NONE = -1
"""Stands in for the number of a relation."""
TILE_FORMATS = "fp32", "bf16", "fp16", "int8", "uint8"
"""`Product.tile_format` is a place in this."""
CACHED_BYTES = 8 << 20
"""A table of this size stays in the caches, so fetching its rows ahead would only cost time."""
WHOLE_SHARE = 1 << 16
CONSTANT_LOOP, SUMMED_LOOP, MEAN_LOOP = range(3)
"""These say which features an added self-loop has."""
ROWS, LOGITS, PADDED_ROWS, SCORES, PASSED_ROWS = range(5)
"""These are the kinds of `Output`."""


class NewRows(NamedTuple):
    """Holds the features of the nodes that a batch's calls add, from the id `first` on."""

    first: int
    length: int = 0
    address: Address = 0
    scales: Floats = 0


class Patch(NamedTuple):
    """Holds the edges that one call adds to a relation, and then what `Graph.patches` would."""

    new_edges: Int64s = 0
    new_length: int = 0
    ready_keys: Int64s = 0
    ready_length: int = 0
    """A patch that has been made already is given so, in place of the new edges."""
    times: Int64s = 0
    keys: Int64s = 0
    length: int = 0


class Growth(NamedTuple):
    """Holds what the calls of one batch add to the graph. Each call sees only its own.

    Its three lists follow it in memory, and `find_lists` points to them.
    """

    call_count: int
    group_calls: Int64s
    """Gives the call that each group of seeds belongs to, unless there is only one call."""
    new_rows: Annotated[int, NewRows] = 0
    """Has each type's new rows, for one call after another."""
    patches: Annotated[int, Patch] = 0
    """Has a patch for each relation and, within that, for each call."""
    first_rows: Int64s = 0
    """Says where a call's rows begin in `new_rows`, for each type and then each call."""


class Rows(NamedTuple):
    """Node `n` is row `ids[n]`, times `scales[ids[n]]`."""

    address: Address
    width: int
    row_bytes: int
    scales: Floats = 0
    ids: Int64s = 0
    new: Annotated[int, NewRows] = 0
    is_large: Flag = 0
    """Says that the table exceeds `CACHED_BYTES`."""


class RowShape(NamedTuple):
    width: int
    row_bytes: int
    has_scales: Flag


class CopiedRun(NamedTuple):
    """Adds neighbouring columns of a tile's row to neighbouring columns of the sums."""

    source: int
    target: int
    length: int


class Product(NamedTuple):
    kernel: Address
    panels: Address
    heads: int
    head_width: int
    used_width: int
    """The rest of each head's columns are padding."""
    tile_stride: int
    tile_rows: int
    """This many targets are aggregated before they are projected."""
    runs: Annotated[int, CopiedRun] = 0
    """A copy has these in place of a kernel and panels."""
    run_count: int = 0
    run_scales: Floats = 0
    """Has a factor for each column of the sums."""
    tile_format: int = 0


class Scorer(NamedTuple):
    kernel: Address = 0
    vectors: Address = 0
    group_bytes: int = 0
    """The bytes between the vectors of one group of four heads and those of the next."""


class Costs(NamedTuple):
    """Estimates a term's work, in a core's cycles."""

    weights: int
    """Reading the weights once."""
    row: int
    """Projecting one row."""
    edge: int
    """Adding one row that is not yet projected."""
    projected_edge: int
    scoring: int
    """Scoring one row for attention."""


class EdgeData(NamedTuple):
    """Holds a term's `EdgeRules`, and the graph's arrays that they name."""

    is_used: Flag = 0
    weights: Floats = 0
    types: Floats = 0
    wanted_type: int = 0
    wanted_share: int = WHOLE_SHARE
    """Is the share of the relation's edges that have the wanted type."""
    drops_loops: Flag = 0
    loop_weight: Floats = 0
    inverse_roots: Floats = 0
    loop_weights: Floats = 0
    """With GCN's weights, these two have the whole graph's factors for each node.

    Where edges have times, node `v` has one for each degree `d`, at `offsets[v] + v + d`.
    """
    features: Address = 0
    feature_width: int = 0
    projection: Floats = 0
    """Has a row for each of the features' columns: the heads' scores, or a padded key."""
    loop_rule: int = 0
    loop_fill: Floats = 0
    joins_messages: Flag = 0


class Matcher(NamedTuple):
    kernel: Address = 0
    key_width: int = 0
    """Is the padded width of one head's key."""
    vectors: Address = 0
    slope: Address = 0
    value_bytes: int = 0
    """A source's values start this far into its row."""
    shares_softmax: Flag = 0


class Lookup(NamedTuple):
    """Holds an embedding, whose rows are laid out as the update's sums are."""

    length: int = 0
    address: Address = 0
    row_bytes: int = 0
    column: int = 0


class CompiledTerm(NamedTuple):
    """Holds a term's kernels and packed weights, and the numbers of what it reads."""

    number: int
    aggregator: int
    source_table: int
    target_table: int
    relation: int
    self_loops: Flag
    costs: Costs
    product: Product
    mix_one: Address
    add_projected: Address
    scale: Floats
    """Multiplies every row that the term reads."""
    edges: EdgeData
    is_projected: Flag = 0
    """Whether the term needs no product, because its source's rows can be added as they are."""
    must_project_first: Flag = 0
    lookup: Lookup = Lookup()
    shifts: Floats = 0
    """Has what a message's bias, and the centres of balanced rows, add to each output."""
    # The rest is for attention.
    matcher: Matcher = Matcher()
    mix_group: Address = 0
    source_scorer: Scorer = Scorer()
    target_scorer: Scorer = Scorer()
    softmax: Address = 0
    slope: Address = 0
    score_shifts: Floats = 0
    """Has what the centres of both ends add to each head's scores."""


class Epilogue(NamedTuple):
    """Holds the kernel that adds the bias, activates and stores a task's sums."""

    shape: RowShape
    kernel: Address = 0
    bias: Address = 0
    slope: Address = 0
    operations: Int64s = 0
    """Lists a kernel and its constants for each activation or norm that must run before it."""
    operation_count: int = 0


class CompiledUpdate(NamedTuple):
    table: int
    node_type: int
    hops: int
    terms: Annotated[int, CompiledTerm]
    term_count: int
    epilogue: Epilogue
    """Without a kernel, the update only pads its type's features to a chunk."""
    plain_epilogue: Epilogue
    """Stores projected rows, with no bias or activation."""
    max_task_targets: int
    first_logit: int = 0
    logit_count: int = 0
    """The update gives this many of each seed's logits, in place of a table."""
    logit_columns: Int64s = 0
    """Says where those lie in its padded rows, unless they come first."""
    padded_table: int = 0
    is_passed_on: Flag = 0
    """Whether the rows go to the next update, within a task, in place of a table."""
    leaders: int = 0
    """A task first runs this many of the updates before this one, which pass their rows on."""


class CompiledNetwork(NamedTuple):
    """Tables are numbered with the features of each node type first, and then the attributes."""

    updates: Annotated[int, CompiledUpdate]
    layer_starts: Int64s
    """Layer `n` is the updates from `layer_starts[n]` on, whose chains read only earlier layers."""
    layer_count: int
    table_count: int
    classes: int
    block_rows: int
    computed_hops: int
    """Of the nodes that lie further out, only the features are read."""


class StoredRelation(NamedTuple):
    offsets: Int64s
    sources: Int32s
    edge_count: int
    source_type: int
    target_type: int
    streams: Int64s
    """The sampler's random stream for each hop."""
    has_data: Flag
    has_times: Flag
    times: Int64s


class StoredGraph(NamedTuple):
    node_counts: Int64s
    inputs: Annotated[int, Rows]
    """Has each type's features, and then the nodes' attributes."""
    input_types: Int64s
    input_count: int
    type_count: int
    relations: Annotated[int, StoredRelation]
    relation_count: int
    seed_type: int
    fanouts: Int64s
    hops: int
    takes_latest: Flag


class Space(NamedTuple):
    """Memory that is handed out from `free` on."""

    start: Address
    free: Address
    end: Address
    guards: Int64s
    """Under checking, this has the number of guards, and then the address of each."""


class Nodes(NamedTuple):
    """Holds the nodes of one type that a batch reaches, as `Subgraph` does."""

    ids: Int64s
    reached: Int64s
    places: Int64s = 0
    """Where edges are read in place, this gives each id's index in `ids`, unless that is the id."""
    keys: Int64s = 0
    """If groups differ in their times or additions, these are the sampler's keys."""


class Edges(NamedTuple):
    offsets: Int64s
    sources: Int32s
    places: Int64s
    """Gives the places in the graph of a subgraph's edges, if their relation has data."""


class BoundTerm(NamedTuple):
    """Binds a term to the rows and edges of one batch."""

    term: Annotated[int, CompiledTerm]
    aggregator: int
    source: Rows
    target: Rows
    edges: Edges
    targets: Int64s
    """Gives the node of each target, as the edges and rows number them, if that differs."""
    ids: Int64s
    """Tells a subgraph's self-loops from other edges, since a repeated seed has two rows."""
    inverse_roots: Floats
    corrections: Floats
    """GCN's weights need a factor for each node's degree, and for each target's dropped edges."""
    loop_weights: Floats
    """Is set where a node's loop has a weight that depends on the time."""
    is_projected: Flag
    """Whether the source rows have been projected already."""
    source_scores: Floats
    """A term over the senders writes these, and the term that sums their rows reads them."""
    sender_places: Int64s


class Output(NamedTuple):
    """Describes rows to compute. A task is a range of them, for which one thread runs each term."""

    update: Annotated[int, CompiledUpdate]
    epilogue: Annotated[int, Epilogue]
    terms: Annotated[int, BoundTerm]
    term_count: int
    length: int
    rows: Rows
    kind: int
    cost: int
    task_size: int
    end_task: int


class Span(NamedTuple):
    kind: int
    number: int
    thread: int
    start: int
    end: int


class Trace(NamedTuple):
    spans: Annotated[int, Span]
    capacity: int
    length: Int64s


class Phase(NamedTuple):
    """Its tasks read only what earlier phases wrote, so any threads may take them at once."""

    outputs: Annotated[int, Output]
    output_count: int
    task_count: int
    cost: int
    trace: Annotated[int, Trace]


class BatchState(NamedTuple):
    network: Annotated[int, CompiledNetwork]
    graph: Annotated[int, StoredGraph]
    threads: int
    max_degree: int = 0
    """A thread's scratch memory has room for a target that has this many edges."""
    subgraph_space: Annotated[int, Space] = 0
    table_space: Annotated[int, Space] = 0
    space: Annotated[int, Space] = 0
    """All that lasts only for a layer comes from this space."""
    nodes: Annotated[int, Nodes] = 0
    edges: Annotated[int, Edges] = 0
    """A subgraph has these for each relation. Without them, the graph's own are read in place."""
    tables: Annotated[int, Rows] = 0
    logits: Address = 0
    growth: Annotated[int, Growth] = 0
    moments: Int64s = 0
    """Has one for each group of seeds. Without them, all see the whole graph."""
    trace: Annotated[int, Trace] = 0
