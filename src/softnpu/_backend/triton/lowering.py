"""Turns a kernel's IR into one list of instructions, with calls inlined and control as jumps."""

import functools
import graphlib
import os
from typing import Any

import triton

from softnpu._backend.triton import blocks, operations
from softnpu._backend.triton.arithmetic import MASK
from softnpu._backend.triton.assembly import Assembly, Instruction, Value
from softnpu._backend.triton.operations import Parts
from softnpu._backend.triton.ttir import Block, Operation, Region, parse_functions

Scope = dict[str, Parts]

# An error inside these names the line that called it.
_LIBRARIES = (os.path.dirname(triton.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def _reachable(region: Region) -> list[str]:
    """Labels, each after all that lead to it. The front end's branches only go forward."""
    following: dict[str, list[str]] = {}
    rest = [next(iter(region))]
    while rest:
        if (label := rest.pop()) not in following:
            following[label] = region[label].operations[-1].successors
            rest += following[label]
    return list(graphlib.TopologicalSorter(following).static_order())[::-1]


class _Lowering:
    def __init__(self, functions: dict[str, Operation]) -> None:
        self.functions = functions
        self.code = Assembly()
        self.caller = ""

    def variables_like(self, values: list[Parts]) -> list[Parts]:
        """Registers for values that are assigned more than once."""
        return [[self.code.new(part.type) for part in parts] for parts in values]

    def assign(self, variables: list[Parts], values: list[Parts]) -> list[Parts]:
        """All at once, as a loop may swap its variables. Makes them if there are none yet."""
        variables = variables or self.variables_like(values)
        pairs = [
            pair
            for to, origin in zip(variables, values, strict=True)
            for pair in zip(to, origin, strict=True)
            if pair[0].register is not pair[1].register
        ]
        changed = {to.register for to, _ in pairs}
        kept = [(to, self.code.copied(it) if it.register in changed else it) for to, it in pairs]
        for to, origin in kept:
            self.code.emit("move", to, [origin])
        return variables

    def jump(self, unless: Value | None = None) -> Instruction:
        """A jump forward, whose target `land` sets."""
        if unless and not unless.is_uniform:
            raise NotImplementedError(
                f"{self.code.place}: a combining function cannot loop or return early"
            )
        return self.code.emit("jump_unless" if unless else "jump", None, filter(None, [unless]))

    def land(self, *jumps: Instruction) -> None:
        for jump in jumps:
            jump.numbers = [self.code.label()]

    def block(self, block: Block, arguments: list[Parts], scope: Scope) -> list[Parts]:
        """Returns the operands of the block's last operation."""
        scope.update(zip((name for name, _ in block.arguments), arguments, strict=True))
        for operation in block.operations[:-1]:
            is_own = operation.place and not operation.place.startswith(_LIBRARIES)
            self.code.place = operation.place if is_own else self.caller
            results = self.operation(operation, [scope[it] for it in operation.operands], scope)
            scope.update(zip(operation.results, results, strict=True))
        return [scope[name] for name in block.operations[-1].operands]

    def region(self, region: Region, arguments: list[Parts], scope: Scope) -> list[Parts]:
        """Returns what it yields. Only a function has several blocks, for its early returns."""
        labels = _reachable(region) if region else []
        if len(labels) <= 1:
            return self.block(region[labels[0]], arguments, scope) if labels else []
        arriving: dict[str, list[Instruction]] = {label: [] for label in (*labels, "end")}
        variables: dict[str, list[Parts]] = {labels[0]: arguments}
        for label in labels:
            self.land(*arriving[label])
            values = self.block(region[label], variables.get(label, []), scope)
            targets = region[label].operations[-1].successors or ["end"]
            if len(targets) == 2:
                arriving[targets[1]].append(self.jump(unless=values.pop(0)[0]))
            variables[targets[0]] = self.assign(variables.get(targets[0], []), values)
            arriving[targets[0]].append(self.jump())
        self.land(*arriving["end"])
        return variables["end"]

    def call(self, name: str, arguments: list[Parts]) -> list[Parts]:
        outer, self.caller = self.caller, self.code.place
        results = self.region(self.functions[name].regions[0], arguments, {})
        self.caller = outer
        return results

    def branch(self, operation: Operation, condition: Value, scope: Scope) -> list[Parts]:
        then, otherwise = (
            functools.partial(self.region, it, [], scope) for it in operation.regions
        )
        if condition.shape:  # in a combining function, which runs on whole blocks
            both = zip(then(), otherwise(), strict=True)
            return [[self.code.map("select", x.type, condition, x, y)] for [x], [y] in both]
        to_otherwise = self.jump(unless=condition)
        results = self.assign([], then())
        to_end = self.jump()
        self.land(to_otherwise)
        self.assign(results, otherwise())
        self.land(to_end)
        return results

    def for_loop(self, body: Region, operands: list[Parts], scope: Scope) -> list[Parts]:
        code = self.code
        [end], [step] = operands[1:3]
        variables = self.assign([], [operands[0], *operands[3:]])
        [index], start = variables[0], code.label()
        to_end = self.jump(unless=code.map("slt", MASK, index, end))
        advances = code.map("slt", MASK, code.constant(0), step)
        code.emit("assert", None, [advances], text="a loop whose step is not positive never ends")
        yielded = self.region(body, variables, scope)
        # In 64 bits, so that an index near the end of its type does not wrap.
        self.assign(
            variables, [[code.map("addi", index.type, index, step, element="i64")], *yielded]
        )
        code.emit("jump", None, numbers=[start])
        self.land(to_end)
        return variables[1:]

    def while_loop(self, operation: Operation, operands: list[Parts], scope: Scope) -> list[Parts]:
        variables, start = self.assign([], operands), self.code.label()
        [condition], *results = self.region(operation.regions[0], variables, scope)
        to_end = self.jump(unless=condition)
        self.assign(variables, self.region(operation.regions[1], results, scope))
        self.code.emit("jump", None, numbers=[start])
        self.land(to_end)
        return results

    def combined(self, operation: Operation, values: list[Value], scope: Scope) -> list[Value]:
        """The region is written for scalars. Given blocks, it works on all elements at once."""

        def combine(operands: list[Value]) -> list[Value]:
            return [
                it for [it] in self.region(operation.regions[0], [[it] for it in operands], scope)
            ]

        if operation.name == "tt.map_elementwise" and operation.integers("pack") == [1]:
            return [result.reshaped(values[0].shape) for result in combine(values)]
        if operation.name not in ("tt.reduce", "tt.scan"):
            raise NotImplementedError(f"{self.code.place}: Triton on npu has no {operation.name}")
        [axis] = operation.integers("axis")
        if operation.name == "tt.reduce":
            return blocks.reduce(self.code, values, axis, combine)
        if operation.attribute("reverse") != "true":
            return blocks.scan(self.code, values, axis, combine)
        flipped = [blocks.flip(self.code, value, axis) for value in values]
        return [
            blocks.flip(self.code, it, axis)
            for it in blocks.scan(self.code, flipped, axis, combine)
        ]

    def operation(self, operation: Operation, operands: list[Parts], scope: Scope) -> list[Parts]:
        match operation.name:
            case "tt.call":
                return self.call(operation.text("callee"), operands)
            case "scf.if":
                return self.branch(operation, operands[0][0], scope)
            case "scf.for":
                return self.for_loop(operation.regions[0], operands, scope)
            case "scf.while":
                return self.while_loop(operation, operands, scope)
            case _ if operation.regions:
                return [[it] for it in self.combined(operation, [it for [it] in operands], scope)]
        return operations.lower(self.code, operation, operands)


def lower(ir: str) -> dict[str, Any]:
    """The program for a module in MLIR's generic form."""
    lowering = _Lowering(parse_functions(ir))
    name, kernel = next(iter(lowering.functions.items()))
    parameters = [
        (parameter.removeprefix("%"), lowering.code.new(kind))
        for parameter, kind in next(iter(kernel.regions[0].values())).arguments
    ]
    lowering.code.place = kernel.place
    lowering.call(name, [[value] for _, value in parameters])
    return lowering.code.finish(name, parameters)
