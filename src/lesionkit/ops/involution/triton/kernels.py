"""Involution's Triton kernels. A thread processes one pixel of one group, and holds a few channels in registers.

A thread's channels are a tuple of `config.loads` tensors [threads, config.vector]. Each is at most one vector load
per thread, so Triton cannot distribute channels over threads, which would uncoalesce the loads. Sizes and strides are
compile-time constants, so every address is a constant offset from the thread's first. All kernels gather and use no
atomic operation. `weights` is the kernel or, with `basis`, the blend.
"""

# Triton interprets annotations, so only compile-time constants have one. It cannot unpack into a tuple literal.
# mypy: allow-untyped-defs, disable-error-code="assignment"
# ruff: noqa: RUF005

import triton
import triton.language as tl

from lesionkit.ops._runtime.triton_jit import define_kernel


@define_kernel("group_count")
def compute_output(
    x, x_strides: tl.constexpr, weights, weight_strides: tl.constexpr, y, y_strides: tl.constexpr, basis, group_count,
    config: tl.constexpr,
):  # fmt: skip
    """Write y. A thread processes one output pixel."""
    group, row, column, channel, is_valid = _locate_threads(group_count, config.rows, config.columns, config)
    is_active = is_valid & (channel < config.channels)
    weights = _offset_to_pixel(weights, weight_strides, group, row, column, config)
    x = _offset_to_channels(x, x_strides, group, row * config.stride, column * config.stride, channel, config)
    if basis is not None:
        blend = _load_blend(weights, weight_strides, is_valid, config)
    totals = _create_zeros(config.loads, config.vector, config)
    for tap_row in tl.range(config.size, loop_unroll_factor=config.unrolled_rows):
        for tap_column in tl.static_range(tl.constexpr(config.size)):
            tap = tap_row * config.size + tap_column
            if basis is None:
                weight = _load_plane(weights, weight_strides, tap, is_valid)
            else:
                weight = _blend_weight(blend, basis, tap, config)
            values = _load_tap(x, x_strides, row, column, tap_row, tap_column, is_active, config)
            totals = _add_products(totals, weight, values)
    y = _offset_to_channels(y, y_strides, group, row, column, channel, config)
    _store_channels(y, y_strides, totals, is_active, config)


@define_kernel("group_count", "part_stride")
def compute_gradients(
    y_grad, y_strides: tl.constexpr, x, x_strides: tl.constexpr, weights, weight_strides: tl.constexpr, x_grad,
    x_grad_strides: tl.constexpr, kernel_grad, kernel_grad_strides: tl.constexpr, basis, group_count, part_stride,
    config: tl.constexpr,
):  # fmt: skip
    """Write `x_grad` and `kernel_grad`, each unless it is None. A thread processes one input pixel.

    Both gradients need `y_grad` at the output pixels whose taps read that input pixel, so they share one load.
    """
    group, row, column, channel, is_valid = _locate_threads(group_count, config.height, config.width, config)
    is_active = is_valid & (channel < config.channels)
    y_row, y_column = row // config.stride, column // config.stride
    y_grad = _offset_to_channels(y_grad, y_strides, group, y_row, y_column, channel, config)
    weights = _offset_to_pixel(weights, weight_strides, group, y_row, y_column, config)
    if kernel_grad is not None:
        x = _offset_to_channels(x, x_strides, group, row, column, channel, config)
        inputs = _load_channels(x, x_strides, is_active, config)
        kernel_grad += _get_part(config).to(tl.int64) * part_stride
        kernel_grad = _offset_to_pixel(kernel_grad, kernel_grad_strides, group, y_row, y_column, config)
        is_writer = is_valid & (channel % (config.lanes * config.loads * config.vector) == 0)
        is_center = is_writer & (row % config.stride == 0) & (column % config.stride == 0)
    totals = _create_zeros(config.loads, config.vector, config)
    # A load cannot move ahead of a store, so the taps of an iteration are all computed before any is stored.
    for first_row in range(0, config.size, config.unrolled_rows):
        tap_grads = ()
        for index in tl.static_range(tl.constexpr(config.unrolled_rows * config.size)):
            tap, rows, columns, is_read = _locate_reader(row, column, first_row, index, config)
            reader_grad = _shift_pixel(y_grad, y_strides, rows, columns)
            grads = _load_channels(reader_grad, y_strides, is_active & is_read, config)
            if x_grad is not None:
                reader = _shift_pixel(weights, weight_strides, rows, columns)
                if basis is None:
                    weight = _load_plane(reader, weight_strides, tap, is_valid & is_read)
                else:
                    blend = _load_blend(reader, weight_strides, is_valid & is_read, config)
                    weight = _blend_weight(blend, basis, tap, config)
                totals = _add_products(totals, weight, grads)
            if kernel_grad is not None:
                tap_grads = tap_grads + (_sum_products(grads, inputs),)
        if kernel_grad is not None:
            for index in tl.static_range(tl.constexpr(config.unrolled_rows * config.size)):
                tap, rows, columns, is_read = _locate_reader(row, column, first_row, index, config)
                plane = kernel_grad + tl.cast(tap, tl.int64) * kernel_grad_strides.plane
                tap_grad = _sum_lanes(tap_grads[index], config)
                tl.store(_shift_pixel(plane, kernel_grad_strides, rows, columns), tap_grad, is_writer & is_read)
                # A tap that reads the padding has no input pixel, so the thread at its center writes the zero.
                rows, columns = _get_tap_offsets(first_row + index // config.size, index % config.size, config)
                tl.store(plane, 0.0, is_center & ~_is_inside(row + rows, column + columns, config.height, config.width))
    if x_grad is not None:
        x_grad = _offset_to_channels(x_grad, x_grad_strides, group, row, column, channel, config)
        _store_channels(x_grad, x_grad_strides, totals, is_active, config)


@define_kernel("group_count", "part_stride")
def compute_blend_gradients(
    y_grad, y_strides: tl.constexpr, x, x_strides: tl.constexpr, weights, weight_strides: tl.constexpr, blend_grad,
    blend_grad_strides: tl.constexpr, basis, basis_parts, group_count, part_stride, config: tl.constexpr,
):  # fmt: skip
    """Write `blend_grad`, and this program's term [K*K,R+1] of the gradient of `basis`. `config.lanes` must be 1."""
    group, row, column, channel, is_valid = _locate_threads(group_count, config.rows, config.columns, config)
    y_grad = _offset_to_channels(y_grad, y_strides, group, row, column, channel, config)
    grads = _load_channels(y_grad, y_strides, is_valid, config)
    weights = _offset_to_pixel(weights, weight_strides, group, row, column, config)
    blend = _load_blend(weights, weight_strides, is_valid, config)
    x = _offset_to_channels(x, x_strides, group, row * config.stride, column * config.stride, channel, config)
    basis_parts += tl.program_id(0).to(tl.int64) * (config.size * config.size * (config.rank + 1))
    totals = _create_zeros(config.rank, 1, config)
    for tap_row in range(config.size):
        tap_grads = ()
        for tap_column in tl.static_range(tl.constexpr(config.size)):
            values = _load_tap(x, x_strides, row, column, tap_row, tap_column, is_valid, config)
            tap_grad = _sum_products(grads, values)
            totals = _add_products(totals, tap_grad, _load_basis(basis, tap_row * config.size + tap_column, config))
            tap_grads = tap_grads + (tap_grad,)
        for tap_column in tl.static_range(tl.constexpr(config.size)):
            part = basis_parts + (tap_row * config.size + tap_column) * (config.rank + 1)
            for plane in tl.static_range(tl.constexpr(config.rank)):
                tl.store(part + plane, tl.sum(tap_grads[tap_column] * blend[plane]))
            tl.store(part + config.rank, tl.sum(tap_grads[tap_column]))
    blend_grad += _get_part(config).to(tl.int64) * part_stride
    blend_grad = _offset_to_pixel(blend_grad, blend_grad_strides, group, row, column, config)
    for plane in tl.static_range(tl.constexpr(config.rank)):
        tl.store(blend_grad + tl.cast(plane, tl.int64) * blend_grad_strides.plane, totals[plane], is_valid)


@triton.jit
def _get_part(config: tl.constexpr):
    return tl.program_id(0) % config.parts


@triton.jit
def _locate_threads(group_count, height: tl.constexpr, width: tl.constexpr, config: tl.constexpr):
    """Return each thread's group (counted through the batch), row, column, first channel and mask, all [threads,1]."""
    thread = tl.arange(0, config.threads)[:, None]
    sites: tl.constexpr = config.threads // config.lanes
    # Neighboring threads follow the memory order: groups of a pixel if channels are last, else pixels of a group.
    if config.vector > 1:
        site, lane = thread // config.lanes, thread % config.lanes
    else:
        site, lane = thread % sites, thread // sites
    interleaved: tl.constexpr = config.groups if config.vector > 1 else 1
    period: tl.constexpr = height * width * interleaved
    first_site = (tl.program_id(0) // config.parts).to(tl.int64) * sites
    site += (first_site % period).to(tl.int32)
    group = ((first_site // period).to(tl.int32) + site // period) * interleaved + site % interleaved
    # The minimum hides that pixels are contiguous. Triton would give a thread several, which shifted taps cannot load
    # as one vector.
    pixel = tl.minimum(site % period // interleaved, height * width - 1)
    channel = (_get_part(config) * config.lanes + lane) * (config.loads * config.vector)
    return group, pixel // width, pixel % width, channel, group < group_count


@triton.jit
def _get_tap_offsets(tap_row, tap_column, config: tl.constexpr):
    return (tap_row - config.size // 2) * config.dilation, (tap_column - config.size // 2) * config.dilation


@triton.jit
def _locate_reader(row, column, first_row, index, config: tl.constexpr):
    """Find the output pixel that reads an input pixel through the `index`-th tap from `first_row`.

    Return the tap, that pixel's row and column offsets from (row, column) // stride, and whether it exists.
    """
    rows, columns = _get_tap_offsets(first_row + index // config.size, index % config.size, config)
    is_read = _is_inside(row - rows, column - columns, config.height, config.width)
    if config.stride > 1:
        rows, columns = rows - row % config.stride, columns - column % config.stride
        is_read &= (rows % config.stride == 0) & (columns % config.stride == 0)
    return first_row * config.size + index, -rows // config.stride, -columns // config.stride, is_read


@triton.jit
def _is_inside(row, column, height: tl.constexpr, width: tl.constexpr):
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def _shift_pixel(pointers, strides: tl.constexpr, rows, columns):
    return pointers + tl.cast(rows, tl.int64) * strides.row + tl.cast(columns, tl.int64) * strides.column


@triton.jit
def _offset_to_pixel(tensor, strides: tl.constexpr, group, row, column, config: tl.constexpr):
    image, group = (group // config.groups).to(tl.int64), (group % config.groups).to(tl.int64)
    tensor += image * strides.image + group * strides.group
    return _shift_pixel(tensor, strides, row, column)


@triton.jit
def _offset_to_channels(tensor, strides: tl.constexpr, group, row, column, channel, config: tl.constexpr):
    channels = (channel + tl.arange(0, config.vector)[None, :]).to(tl.int64)
    return _offset_to_pixel(tensor, strides, group, row, column, config) + channels * strides.plane


@triton.jit
def _load_plane(pointers, strides: tl.constexpr, plane, mask):
    return tl.load(pointers + tl.cast(plane, tl.int64) * strides.plane, mask, 0.0).to(tl.float32)


@triton.jit
def _load_channels(pointers, strides: tl.constexpr, mask, config: tl.constexpr):
    values = ()
    for index in tl.static_range(tl.constexpr(config.loads)):
        values = values + (_load_plane(pointers, strides, index * config.vector, mask),)
    return values


@triton.jit
def _store_channels(pointers, strides: tl.constexpr, values, mask, config: tl.constexpr):
    for index in tl.static_range(len(values)):
        tl.store(pointers + tl.cast(index * config.vector, tl.int64) * strides.plane, values[index], mask)


@triton.jit
def _load_tap(x, strides: tl.constexpr, row, column, tap_row, tap_column, mask, config: tl.constexpr):
    """Load the channels that the output pixel (row, column) reads through one tap. `x` points to its center."""
    rows, columns = _get_tap_offsets(tap_row, tap_column, config)
    mask &= _is_inside(row * config.stride + rows, column * config.stride + columns, config.height, config.width)
    return _load_channels(_shift_pixel(x, strides, rows, columns), strides, mask, config)


@triton.jit
def _load_blend(pointers, strides: tl.constexpr, mask, config: tl.constexpr):
    planes = ()
    for plane in tl.static_range(tl.constexpr(config.rank)):
        planes = planes + (_load_plane(pointers, strides, plane, mask),)
    return planes


@triton.jit
def _load_basis(basis, tap, config: tl.constexpr):
    """Load the scalars of one tap: a coefficient for each plane of the blend, then the bias."""
    values = ()
    for plane in tl.static_range(tl.constexpr(config.rank + 1)):
        values = values + (tl.load(basis + tap * (config.rank + 1) + plane),)
    return values


@triton.jit
def _blend_weight(blend, basis, tap, config: tl.constexpr):
    coefficients = _load_basis(basis, tap, config)
    weight = coefficients[len(blend)]
    for plane in tl.static_range(len(blend)):
        weight += blend[plane] * coefficients[plane]
    return weight


@triton.jit
def _create_zeros(count: tl.constexpr, vector: tl.constexpr, config: tl.constexpr):
    zeros = ()
    for _ in tl.static_range(count):
        zeros = zeros + (tl.full((config.threads, vector), 0, tl.float32),)
    return zeros


@triton.jit
def _add_products(totals, factor, values):
    sums = ()
    for index in tl.static_range(len(totals)):
        sums = sums + (totals[index] + factor * values[index],)
    return sums


@triton.jit
def _sum_products(first, second):
    """Return the dot product [threads,1] over each thread's channels."""
    total = first[0] * second[0]
    for index in tl.static_range(1, len(first)):
        total += first[index] * second[index]
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _sum_lanes(values, config: tl.constexpr):
    """Give each thread the sum of `values` [threads,1] over the threads that share its pixel and group."""
    if config.lanes > 1:
        sites: tl.constexpr = config.threads // config.lanes
        tile = tl.reshape(values, (sites, config.lanes) if config.vector > 1 else (config.lanes, sites))
        total = tl.sum(tile, 1 if config.vector > 1 else 0, keep_dims=True)
        values = tl.reshape(tl.broadcast_to(total, tile.shape), (config.threads, 1))
    return values
