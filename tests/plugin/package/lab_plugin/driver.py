from hwnoise.drivers.registry import Driver
from hwnoise.drivers.roles import Meter, Source


class SquareLaw(Source, Meter):
    """An in-memory instrument whose reading is the square of its level."""

    level, enabled = 0.0, False

    def close(self):
        pass

    def is_on(self):
        return self.enabled

    def abort_sweep(self):
        return self.level

    def _send_level(self, level):
        self.level = level

    def _send_output(self, on):
        self.enabled = on

    def read_samples(self, count):
        return self.read_points(count, lambda: self.level**2, 1.0)


DRIVER = Driver(source=SquareLaw)
