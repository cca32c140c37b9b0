"""The exact effective conductances of an array with resistive lines, by nested dissection.

Input i drives its row through one segment before output 0, and output j is read at 0 V through one segment
after the last input. Each rectangle of cells is reduced to the conductances between the nodes on its edge, by
star-mesh transforms, and adjacent rectangles are merged. That takes O(n^3) operations for n x n cells, where
elimination row by row takes O(n^4). All terms are non-negative, so nothing cancels at any resistance.
"""

import numpy as np

from hwnoise.core.types import Array
from hwnoise.kernels.jit import compile_kernel
from hwnoise.kernels.pool import serial_blas

_MAX_LEAF_CELLS = 16
_PIVOT_BLOCK = 32
"""The number of nodes that are eliminated per matrix product."""

type _Shape = tuple[int, int]
type _Rectangle = tuple[int, int, int, int]
"""The first and the past-the-end input, then the same for outputs."""


@compile_kernel
def _get_row_node(shape: _Shape, row: int, column: int) -> int:
    """Return the node before the row segment of cell (row, column). Column 0 gives the input terminal."""
    return row * (shape[1] + 1) + column


@compile_kernel
def _get_column_node(shape: _Shape, row: int, column: int) -> int:
    """Return the column node of cell (row, column). The row after the last gives the output terminal."""
    return shape[0] * (shape[1] + 1) + row * shape[1] + column


@compile_kernel
def _list_ports(shape: _Shape, rectangle: _Rectangle) -> Array:
    """Return the nodes that join `rectangle` to terminals or to other cells: left, bottom, right, top."""
    top, bottom, left, right = rectangle
    ports, count = np.empty(2 * (bottom - top + right - left), np.int64), 0
    for side in range(4):
        if side == 0 or (side == 2 and right < shape[1]):
            for row in range(top, bottom):
                ports[count] = _get_row_node(shape, row, left if side == 0 else right)
                count += 1
        elif side == 1 or (side == 3 and top > 0):
            for column in range(left, right):
                ports[count] = _get_column_node(shape, bottom if side == 1 else top, column)
                count += 1
    return ports[:count]


@compile_kernel
def _split_rectangle(rectangle: _Rectangle) -> tuple[_Rectangle, _Rectangle]:
    top, bottom, left, right = rectangle
    if bottom - top > right - left:
        return (top, (top + bottom) // 2, left, right), ((top + bottom) // 2, bottom, left, right)
    return (top, bottom, left, (left + right) // 2), (top, bottom, (left + right) // 2, right)


@compile_kernel
def _is_leaf(rectangle: _Rectangle) -> bool:
    return (rectangle[1] - rectangle[0]) * (rectangle[3] - rectangle[2]) <= _MAX_LEAF_CELLS


@compile_kernel
def _add_scaled(target: Array, source: Array, factor: float) -> None:
    for index in range(len(target)):
        target[index] += factor * source[index]


@compile_kernel
def _eliminate_nodes(interior: Array) -> Array:
    """Return the conductances between the ports that result from eliminating all interior nodes.

    interior[node, interior node or port] is overwritten. No diagonal entry is used.
    """
    count = len(interior)
    for start in range(0, count, _PIVOT_BLOCK):
        stop = min(start + _PIVOT_BLOCK, count)
        for node in range(start, stop):
            star = interior[node, node + 1 :]
            total = 0.0
            for conductance in star:
                total += conductance
            # With star / sqrt(total) in place, the mesh between two neighbours is a plain product.
            norm = 1 / np.sqrt(total)
            for index in range(len(star)):
                star[index] *= norm
            for other in range(node + 1, stop):
                if interior[node, other]:
                    _add_scaled(interior[other, other + 1 :], star[other - node :], interior[node, other])
        if stop < count:
            pivots = interior[start:stop]
            mesh = np.dot(_copy_transposed(pivots[:, stop:count]), pivots)
            for other in range(stop, count):
                _add_scaled(interior[other, other + 1 :], mesh[other - stop, other + 1 :], 1.0)
    scaled = _copy_transposed(interior[:, count:])
    port_mesh: Array = np.dot(scaled, scaled.T)
    return port_mesh


@compile_kernel
def _copy_transposed(matrix: Array) -> Array:
    result = np.empty((matrix.shape[1], matrix.shape[0]))
    for column in range(matrix.shape[1]):
        for row in range(matrix.shape[0]):
            result[column, row] = matrix[row, column]
    return result


@compile_kernel
def _assign_positions(nodes: Array, ports: Array, positions: Array) -> int:
    """Set `positions` of `nodes`: the interior ones first, then `ports`. Return the interior count."""
    for node in nodes:
        positions[node] = -1
    for port in ports:
        positions[port] = 0
    count = 0
    for node in nodes:
        if positions[node] < 0:
            positions[node] = count
            count += 1
    for index in range(len(ports)):
        positions[ports[index]] = count + index
    return count


@compile_kernel
def _reduce_leaf(cells: Array, rectangle: _Rectangle, ports: Array, positions: Array) -> Array:
    (top, bottom, left, right), shape = rectangle, (cells.shape[0], cells.shape[1])
    # Each cell is a path of four nodes: a row segment, the cell, and a column segment.
    paths, count = np.empty(((bottom - top) * (right - left), 4), np.int64), 0
    for row in range(top, bottom):
        for column in range(left, right):
            for step in range(2):
                paths[count, step] = _get_row_node(shape, row, column + step)
                paths[count, 2 + step] = _get_column_node(shape, row + step, column)
            count += 1
    interior_count = _assign_positions(paths.reshape(paths.size), ports, positions)
    network = np.zeros((interior_count + len(ports), interior_count + len(ports)))
    for cell in range(count):
        for edge in range(3):
            first, second = positions[paths[cell, edge]], positions[paths[cell, edge + 1]]
            conductance = (
                cells[top + cell // (right - left), left + cell % (right - left)] if edge == 1 else 1.0
            )
            network[first, second] = network[second, first] = conductance
    reduced = _eliminate_nodes(network[:interior_count])
    for port in range(len(ports)):
        _add_scaled(reduced[port], network[interior_count + port, interior_count:], 1.0)
    return reduced


@compile_kernel
def _merge_halves(
    halves: tuple[Array, Array], nodes: tuple[Array, Array], ports: Array, positions: Array
) -> Array:
    """Join two reduced networks, whose rows belong to `nodes`, and reduce the result to `ports`."""
    joined = np.empty(len(nodes[0]) + len(nodes[1]), np.int64)
    for index in range(len(joined)):
        joined[index] = nodes[0][index] if index < len(nodes[0]) else nodes[1][index - len(nodes[0])]
    count = _assign_positions(joined, ports, positions)
    for index in range(len(joined)):
        joined[index] = positions[joined[index]]
    half_positions = joined[: len(nodes[0])], joined[len(nodes[0]) :]
    interior = np.zeros((count, count + len(ports)))
    for half in range(2):
        network, indices = halves[half], half_positions[half]
        for row in range(len(indices)):
            if indices[row] < count:
                target = interior[indices[row]]
                for column in range(len(indices)):
                    target[indices[column]] += network[row, column]
    reduced = _eliminate_nodes(interior)
    for half in range(2):
        network, indices = halves[half], half_positions[half]
        for row in range(len(indices)):
            if indices[row] >= count:
                target = reduced[indices[row] - count]
                for column in range(len(indices)):
                    if indices[column] >= count:
                        target[indices[column] - count] += network[row, column]
    return reduced


@compile_kernel
def _reduce_array(cells: Array) -> Array:
    """Return the conductances between all terminals, inputs first, for segments of conductance 1."""
    shape = cells.shape[0], cells.shape[1]
    positions = np.empty(_get_column_node(shape, shape[0] + 1, 0), np.int64)
    full_rectangle = 0, shape[0], 0, shape[1]
    unvisited, preorder = [full_rectangle], [full_rectangle]
    preorder.pop()  # Numba infers a list's type from its first item
    while len(unvisited):
        rectangle = unvisited.pop()
        preorder.append(rectangle)
        if not _is_leaf(rectangle):
            first_half, second_half = _split_rectangle(rectangle)
            unvisited.append(first_half)
            unvisited.append(second_half)
    networks, nodes = [np.empty((0, 0))], [positions[:0]]
    for index in range(len(preorder) - 1, -1, -1):
        ports = _list_ports(shape, preorder[index])
        if _is_leaf(preorder[index]):
            networks.append(_reduce_leaf(cells, preorder[index], ports, positions))
        else:
            halves, half_nodes = (networks.pop(), networks.pop()), (nodes.pop(), nodes.pop())
            networks.append(_merge_halves(halves, half_nodes, ports, positions))
        nodes.append(ports)
    return networks[-1]


def solve_effective_conductances(conductances: Array, segment_resistance: float) -> Array:
    """Return G[output, input], such that the output currents are G @ the input voltages.

    `conductances` [output, input] are non-negative, in the reciprocal unit of `segment_resistance` > 0.
    """
    cells = np.ascontiguousarray(conductances.T, np.float64) * segment_resistance
    with serial_blas:
        terminals = _reduce_array(cells)
    return np.asarray(terminals[len(cells) :, : len(cells)] / segment_resistance)
