"""Write the example readings and twins under calibration/, from the virtual bench sim:optical."""

from pathlib import Path

import numpy as np

import hwnoise as hw

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "calibration"
DARK_VOLTS = 0.016
HEADER_COMMENT = (
    "# From the virtual bench sim:optical, which simulates its instruments. This is not a measurement.\n"
)


def main() -> None:
    drive = np.random.default_rng(1).permutation(np.linspace(-1, 1, 15).repeat(300))
    with hw.open_device("sim:optical", seed=1) as bench:
        response = bench.neurons.respond(drive)
        scales = bench.neurons.drive_scale, bench.neurons.response_scale
        times = np.arange(len(drive)) * bench.neurons.layout.slot_time * 1e6
        bench_fit = hw.calibrate(bench)
    volts = [
        scale.offset + scale.gain * values for scale, values in zip(scales, (drive, response), strict=True)
    ]
    rows = "".join(f"{time:.0f},{a:.2f},{b:.5f}\n" for time, a, b in zip(times, *volts, strict=True))
    readings = OUTPUT_DIRECTORY / "virtual_readings.csv"
    readings.write_text(f"{HEADER_COMMENT}time (us),drive (V),response (V)\n{rows}", encoding="utf-8")
    for name, fit in (("readings", hw.calibrate_file(readings, dark=DARK_VOLTS)), ("bench", bench_fit)):
        (OUTPUT_DIRECTORY / f"virtual_{name}_twin.toml").write_text(
            HEADER_COMMENT + fit.build_twin().to_toml(), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
