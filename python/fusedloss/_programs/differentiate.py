"""Differentiation of a formula's graph, and whether the gradient is continuous."""

from fusedloss._programs.adjoint import Adjoint
from fusedloss._programs.graph import Graph, Nodes, Term, operands
from fusedloss._programs.operations import OPERATIONS


def gradients(graph: Graph, result: int, inputs: list[int]) -> list[int]:
    """Adds the derivatives of `result` with respect to these nodes to the graph."""
    varies = set(inputs)
    for position, node in enumerate(graph.nodes):
        if varies.intersection(operands(node)) and OPERATIONS[node[0]].derivative:
            varies.add(position)

    adjoints = {result: Adjoint(graph.term(1))} if result in varies else {}
    for position in range(result, -1, -1):
        node = graph.nodes[position]
        sources = operands(node)
        derivative = OPERATIONS[node[0]].derivative if sources else None
        if position not in adjoints or derivative is None:
            continue
        shares = derivative(adjoints[position], *(Term(graph, i) for i in (position, *sources)))
        for source, share in zip(sources, shares, strict=True):
            if share and source in varies:
                adjoints[source] = adjoints[source] + share if source in adjoints else share

    zero = Adjoint(graph.term(0))
    return [adjoints.get(position, zero).settled().position for position in inputs]


def tangents(graph: Graph, results: list[int], seeds: dict[int, int]) -> list[int]:
    """Adds the results' derivatives to the graph, as each input in `seeds` moves by its node.

    Going forward, a branch that was not taken stays out by the same tests as in the results.
    """
    found = {node: Adjoint(Term(graph, seed), masked=True) for node, seed in seeds.items()}
    for position in graph.needed_by(results):
        sources = operands(graph.nodes[position])
        derivative = OPERATIONS[graph.nodes[position][0]].derivative if sources else None
        terms = [Term(graph, i) for i in (position, *sources)]
        for place, source in enumerate(sources):
            # A number's derivative multiplies a tangent just as it does an adjoint.
            if (
                derivative
                and source in found
                and (share := derivative(found[source], *terms)[place])
            ):
                found[position] = found[position] + share if position in found else share
    zero = Adjoint(graph.term(0))
    return [found.get(position, zero).settled().position for position in results]


def is_smooth(nodes: Nodes, targets: int) -> bool:
    """Whether no output reaches a kink or a jump. One in the target alone does not count."""
    from_outputs = set()
    for position, node in enumerate(nodes):
        reached = [i for i, source in enumerate(operands(node)) if source in from_outputs]
        if any(i in OPERATIONS[node[0]].kinked_in for i in reached):
            return False
        if reached or (node[0] == "input" and node[1] >= targets):
            from_outputs.add(position)
    return True
