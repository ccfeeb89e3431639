"""Plain values: types, extents, layouts, device facts and errors. Nothing here needs a device."""
