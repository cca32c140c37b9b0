import json
import socket

import pytest

import hwnoise as hw
from hwnoise.workflows.precompilation import precompile_kernels


def test_demo_runs_with_loopback_connections_only(cli, tmp_path, monkeypatch):
    connect = socket.socket.connect

    def connect_to_loopback(self, address):
        assert address[0] == "127.0.0.1"
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hwnoise-demo").mkdir()
    process = cli("demo", "--seed", 1, "--json")
    summary, directory = json.loads(process.stdout), tmp_path / "hwnoise-demo-2"

    assert "1/6" in process.stderr
    assert [summary[name]["origin"] for name in ("calibration", "esn", "weights")] == ["virtual bench"] * 3
    assert summary["calibration"]["d_a"]["value"] == pytest.approx(1e-4, rel=0.1)
    assert summary["calibration"]["d_m"]["value"] == pytest.approx(1e-3, rel=0.1)
    assert all(abs(summary[name]["difference"]["value"]) < 0.1 for name in ("esn", "weights", "loop"))
    assert summary["loop_calibration"]["delay"]["value"] == pytest.approx(51e-6, rel=1e-3)
    assert hw.load_run(directory / "runs" / "lenet.h5").accuracy.shape == (4, 50, 5)
    assert all(hw.load_run(path).complete for path in directory.glob("runs/*.h5"))
    assert len(list(directory.glob("*.png"))) == 6
    assert hw.open_device(directory / "twin.toml").origin == "emulator"
    assert "already exists" in cli("demo", "--out", directory).stderr


def test_precompilation_succeeds_beside_a_module_that_shadows_numpy(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    with precompile_kernels() as process:
        pass
    assert process.returncode == 0


def test_precompilation_ends_with_an_interrupted_demo():
    with pytest.raises(KeyboardInterrupt), precompile_kernels() as process:
        raise KeyboardInterrupt
    assert process.wait(timeout=10) != 0
