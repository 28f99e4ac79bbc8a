"""The twin of a lowered program: the same computation, in the form that can be recorded.

Each result gets a donated parameter to be written into, so that we choose its address. All results then pass
through the marker, a custom call whose handlers begin and end the capture.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jaxbridge._replay.obstacle import Obstacle

MARKER = "jaxbridge_marker"
_ALIAS, _DONOR = "tf.aliasing_output", "jax.buffer_donor"


def make_twin(module: Any, aliases: Mapping[int, int]) -> Any:
    """`aliases` maps results that are not empty to the donated parameters that they overwrite already.

    The other results that are not empty get new parameters, in order, after the program's own.
    """
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    with module.context, ir.Location.unknown():
        twin = ir.Module.parse(bytecode.getvalue())
        main = ir.SymbolTable(twin.operation)["main"]
        block = main.regions[0].blocks[0]
        end = block.operations[len(block.operations) - 1]
        results = {index: value for index, value in enumerate(end.operands) if 0 not in _shape(value)}
        fresh = {index: value for index, value in results.items() if index not in aliases}
        with ir.InsertionPoint(end):
            marked = _mark(list(fresh.values()), [results[index] for index in aliases])
        for index, value in zip(fresh, marked, strict=False):
            end.operands[index] = value
        _give_destinations(main, {index: value.type for index, value in results.items()}, aliases)
    return twin


def _shape(value: Any) -> list[int]:
    return list(ir.RankedTensorType(value.type).shape)


def _mark(values: Sequence[Any], only_read: Sequence[Any]) -> Any:
    """It claims to overwrite `values`, so that XLA makes any copies of them before it.

    That claim would keep XLA from updating a donated array in place.
    """
    # Nothing reads the last result, so XLA puts it in its scratch buffer, which gives that buffer away.
    types = [*(value.type for value in values), ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))]
    operands = [*values, *only_read]
    in_place = [
        ir.Attribute.parse(
            f"#stablehlo.output_operand_alias<output_tuple_indices = [{index}], operand_index = {index}, "
            "operand_tuple_indices = []>"
        )
        for index in range(len(values))
    ]
    attributes = {
        "call_target_name": ir.StringAttr.get(MARKER),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        "backend_config": ir.DictAttr.get({}),
        "has_side_effect": ir.BoolAttr.get(True),
        "operand_layouts": ir.ArrayAttr.get([_row_major(operand.type) for operand in operands]),
        "result_layouts": ir.ArrayAttr.get(list(map(_row_major, types))),
        "output_operand_aliases": ir.ArrayAttr.get(in_place),
    }
    return ir.Operation.create("stablehlo.custom_call", types, operands, attributes).results


def _row_major(kind: Any) -> Any:
    rank = len(ir.RankedTensorType(kind).shape)
    return ir.DenseIntElementsAttr.get(np.arange(rank, dtype=np.int64)[::-1].copy(), type=ir.IndexType.get())


def _give_destinations(main: Any, types: Mapping[int, Any], aliases: Mapping[int, int]) -> None:
    block = main.regions[0].blocks[0]
    given = main.attributes["arg_attrs"] if "arg_attrs" in main.attributes else [[]] * len(block.arguments)
    attributes = [{a.name: a.attr for a in own if a.name not in (_ALIAS, _DONOR)} for own in given]
    for index, kind in types.items():
        if index not in aliases:
            block.add_argument(kind, ir.Location.unknown())
            attributes.append({})
        attributes[aliases.get(index, -1)][_ALIAS] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), index)
    signature = ir.FunctionType.get([argument.type for argument in block.arguments], main.type.results)
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(own) for own in attributes])


def check_signature(module: Any, shapes: Sequence[Sequence[tuple[int, ...]]]) -> None:
    """Raises unless the parameters and the results have these shapes, so that none is JAX's own."""
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        signature = main.type
        found = [[tuple(ir.RankedTensorType(t).shape) for t in side] for side in (signature.inputs, signature.results)]
    if found != [list(side) for side in shapes]:
        raise Obstacle("JAX passes it values besides its arguments")
