"""The names of the virtual benches. Importing this module imports none of them."""

VIRTUAL_BENCHES = {
    "sim:optical": "hwnoise.virtual.designs:OPTICAL",
    "sim:memristor": "hwnoise.virtual.designs:MEMRISTOR",
    "sim:camera": "hwnoise.virtual.camera:open_camera",
    "sim:delay_loop": "hwnoise.virtual.reservoir_benches:DELAY_LOOP",
    "sim:electrodes": "hwnoise.virtual.reservoir_benches:ELECTRODES",
    "sim:serial": "hwnoise.virtual.designs:SERIAL",
    "sim:crossbar": "hwnoise.virtual.crossbar:open_virtual_crossbar",
}
"""For each name, "module:attribute". The attribute is a `Design`, whose instruments are served on loopback
ports, a `BenchServer`, or a function `(name, keys, settings) -> Device`."""
