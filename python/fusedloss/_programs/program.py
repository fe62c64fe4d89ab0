"""Turns a formula's graph into the register program that the kernel runs."""

from typing import NamedTuple

from fusedloss._fusedloss import operations
from fusedloss._programs.differentiate import gradients, tangents
from fusedloss._programs.graph import LEAVES, Graph, Nodes, operands


class Program(NamedTuple):
    """A formula's register program. Registers hold the inputs, the constants, then temporaries."""

    instructions: list[list[int]]  # operation, result and three arguments
    constants: list[float]
    results: list[int]  # the registers of the value and of each gradient
    value_length: int  # the value needs only this many instructions
    register_count: int
    targets: int = 1  # the first so many inputs are data
    # So many instructions read the data alone, and leave 1 in that register outside the support.
    check_length: int = 0
    check_register: int = 0


def assemble(
    nodes: Nodes,
    output_count: int,
    *,
    targets: int = 1,
    support: Nodes | None = None,
    differentiate: bool = True,
) -> Program:
    graph = Graph(nodes)
    inputs = [graph.add("input", i) for i in range(targets + output_count)]
    results = [len(nodes) - 1]
    if differentiate:
        results += gradients(graph, results[0], inputs[targets:])
    check = _outside(graph, support, inputs[:targets]) if support else None
    return _program_for(graph, inputs, results, targets=targets, check=check)


def _outside(graph: Graph, support: Nodes, data: list[int]) -> int:
    """As for a built-in loss, data that are NaN are no error."""
    flag = graph.add("where", graph.include(support), graph.constant(0), graph.constant(1))
    for column in data:
        flag = graph.add("where", graph.add("equal", column, column), flag, graph.constant(0))
    return flag


def along_vector(program: Program) -> Program:
    """For the gradient times a vector, whose members come before the outputs.

    Its gradient in the outputs is the Hessian times that vector.
    """
    count, graph = len(program.results) - 1, Graph()
    inputs = [graph.add("input", i) for i in range(program.targets + 2 * count)]
    data, vector, outputs = inputs[: -2 * count], inputs[-2 * count : -count], inputs[-count:]
    held = dict(enumerate([*data, *outputs, *map(graph.constant, program.constants)]))
    table = operations()
    for code, result, *arguments in program.instructions:
        name, arity = table[code]
        held[result] = graph.add(name, *(held[register] for register in arguments[:arity]))
    grads = [held[register] for register in program.results[1:]]
    slope = graph.constant(0)
    for member, grad in zip(vector, grads, strict=True):
        slope = graph.add("add", slope, graph.add("times_or_zero", member, grad))
    products = tangents(graph, grads, dict(zip(outputs, vector, strict=True)))
    check = held[program.check_register] if program.check_length else None
    results = [slope, *grads, *products]
    return _program_for(graph, inputs, results, targets=program.targets, check=check)


def _program_for(
    graph: Graph, inputs: list[int], results: list[int], *, targets: int, check: int | None
) -> Program:
    # A result needs a register of its own: work in place overwrites the inputs.
    results = [
        graph.add("multiply", i, graph.constant(1)) if graph.nodes[i][0] in LEAVES else i
        for i in results
    ]

    for_check = [] if check is None else graph.needed_by([check])
    for_value = graph.needed_by(results[:1])
    needed = list(dict.fromkeys(for_check + for_value + graph.needed_by(results)))
    constants = {i: value for i in needed if (value := graph.value_of(i)) is not None}
    steps = [i for i in needed if graph.nodes[i][0] not in LEAVES]
    last_use = {operand: step for step in steps for operand in operands(graph.nodes[step])}

    registers = {position: r for r, position in enumerate([*inputs, *constants])}
    count, codes = len(registers), [name for name, _ in operations()]
    free: list[int] = []
    instructions = []
    for step in steps:
        name, *sources = graph.nodes[step]
        for source in dict.fromkeys(sources):
            if (
                last_use[source] == step
                and source not in (*results, check)
                and graph.nodes[source][0] not in LEAVES
            ):
                free.append(registers[source])
        registers[step] = free.pop() if free else count
        count = max(count, registers[step] + 1)
        arguments = [registers[source] for source in sources] + [0, 0]
        instructions.append([codes.index(name), registers[step], *arguments[:3]])

    check_length = 0 if check is None else steps.index(check) + 1
    return Program(
        instructions=instructions,
        constants=list(constants.values()),
        results=[registers[i] for i in results],
        value_length=max(steps.index(results[0]), check_length) + 1,
        register_count=count,
        targets=targets,
        check_length=check_length,
        check_register=0 if check is None else registers[check],
    )
